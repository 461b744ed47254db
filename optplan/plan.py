"""The result of planning."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple

from optplan.models.checker import check
from optplan.models.enums import Memory
from optplan.models.job import Job
from optplan.models.placement import Placement
from optplan.models.pricing import Phase, Price
from optplan.models.table import Table
from optplan.models.topology import Topology
from optplan.models.validation import suggestion

OPTIMAL_GAP = 1e-4


class Status(StrEnum):
    OPTIMAL = "optimal"
    FEASIBLE = "feasible"


class Progress(NamedTuple):
    """The best plan and bound at one moment of a solve. The critical path is `None` until there is a plan."""

    seconds: float
    critical_path_ms: float | None
    lower_bound_ms: float


@dataclass(frozen=True)
class SolveReport:
    """How a plan was found. `termination` is "proof", "time_limit", "work_limit", "finished" or "interrupted"."""

    solver: str
    time_limit: float
    seed: int
    seconds: float
    termination: str
    history: tuple[Progress, ...] = field(default=(), repr=False)


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """Where every table goes, what that costs in the model, and how far from the best possible plan it can be.

    Plans come from `optimize`, `Plan.load` and `Plan.from_placements`. `placements` is in the order of `job.tables`.
    """

    job: Job
    placements: tuple[Placement, ...]
    price: Price
    lower_bound_ms: float = 0.0
    report: SolveReport | None = None

    @classmethod
    def from_placements(
        cls, topology: Topology, tables: Iterable[Table], placements: Iterable[Placement], **job_options: Any
    ) -> "Plan":
        """Checks and prices a plan made elsewhere. It takes the keywords of `optimize` that describe the job."""
        job = Job(topology, tables, **job_options)
        placements = list(placements)
        price = check(job, placements)
        return cls(job, tuple(sorted(placements, key=lambda placement: job.table_index[placement.table])), price)

    @property
    def phases(self) -> tuple[Phase, ...]:
        return self.price.phases

    @cached_property
    def critical_path_ms(self) -> float:
        """The modelled time of a step: the sum of the phases."""
        return self.price.critical_path_ms

    @property
    def gap(self) -> float:
        """The critical path over the lower bound, less one. It is infinite for a plan without a bound."""
        if self.critical_path_ms <= self.lower_bound_ms:
            return 0.0
        return self.critical_path_ms / self.lower_bound_ms - 1 if self.lower_bound_ms else float("inf")

    @property
    def status(self) -> Status:
        return Status.OPTIMAL if self.gap <= OPTIMAL_GAP else Status.FEASIBLE

    @property
    def hbm_bytes(self) -> tuple[int, ...]:
        return self.price.used[Memory.HBM]

    @property
    def ddr_bytes(self) -> tuple[int, ...]:
        return self.price.used[Memory.DDR]

    @property
    def ssd_bytes(self) -> tuple[int, ...]:
        return self.price.used[Memory.SSD]

    @property
    def state_bytes(self) -> tuple[int, ...]:
        """The weights and optimizer state on each rank, without buffers and caches."""
        return self.price.state_bytes

    def __getitem__(self, table: str) -> Placement:
        if table not in self.job.table_index:
            raise KeyError(f"no table is named {table!r}; {suggestion(table, self.job.table_index)}")
        return self.placements[self.job.table_index[table]]

    def __contains__(self, table: object) -> bool:
        return table in self.job.table_index
