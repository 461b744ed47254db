"""The data of a plan, and the figures that follow from it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import TypeVar

from optplan.models.common.enums import Memory, Runtime
from optplan.models.common.errors import InvalidInput
from optplan.models.common.validation import suggestion
from optplan.models.costs.cost_model import CostModel
from optplan.models.costs.network import network_bytes
from optplan.models.costs.pricing import Price
from optplan.models.inputs.job import Job
from optplan.models.sharding.placement import Placement
from optplan.models.step.phases import Phase
from optplan.result.fingerprint import fingerprint
from optplan.result.key_order import KeyOrder, seats_of
from optplan.solvers.control.settings import OPTIMAL_GAP, Progress


class Status(StrEnum):
    OPTIMAL = "optimal"
    FEASIBLE = "feasible"


@dataclass(frozen=True)
class Option:
    """A keyword of `optimize` that would shorten the critical path to at most `ms`, which is modelled."""

    keyword: str
    ms: float


@dataclass(frozen=True)
class SolveReport:
    """How a plan was found. `termination` is "proof", "gap_limit", "time_limit", "work_limit", "finished" or
    "interrupted".

    Under `keep_layout`, `any_layout_ms` is the critical path that the same request got without it. `options` are
    the changes to the request that would save more.
    """

    solver: str
    time_limit: float
    seed: int
    seconds: float
    termination: str
    history: tuple[Progress, ...] = field(default=(), repr=False)
    any_layout_ms: float | None = None
    options: tuple[Option, ...] = ()


@dataclass(frozen=True, eq=False, repr=False)
class PricedPlan:
    """A job, its placements and their price. Users get it as `optplan.Plan`, which can also print, save and explain."""

    job: Job
    placements: tuple[Placement, ...]
    price: Price
    lower_bound_ms: float = 0.0
    report: SolveReport | None = None
    replayed: bool = False  # whether it came from a store without solving
    costs: CostModel | None = None  # what priced it, where its job does not say all of that; files do not hold it
    key_order: KeyOrder | None = None  # of the TorchRec plan that the model was trained under, for `shard` to keep

    @cached_property
    def fingerprint(self) -> str:
        """Identifies the inputs, not the placements. It is the same in every process and release."""
        return fingerprint(self.job)

    @property
    def phases(self) -> tuple[Phase, ...]:
        return self.price.phases

    @cached_property
    def critical_path_ms(self) -> float:
        """The modelled time of a step: the sum of the phases."""
        return self.price.critical_path_ms

    @property
    def cost_model(self) -> str:
        """The name of the model that priced the plan."""
        return self.job.priced_by

    @property
    def replicas(self) -> int:
        """The number of whole copies of the tables. Each is on a run of consecutive ranks, laid out like the first."""
        return self.job.replica_count

    @property
    def samples_per_second(self) -> float:
        """The modelled throughput of all ranks together, with the job's `dense_ms` counted."""
        milliseconds = self.critical_path_ms + self.job.dense_ms
        return 1000 * self.job.batch_size * self.job.topology.world_size / milliseconds if milliseconds else math.inf

    @cached_property
    def network_bytes(self) -> tuple[int, ...]:
        """What each rank sends to other hosts in a step of optplan's runtime: ids, outputs and all gradients."""
        return tuple(map(round, network_bytes(self.job, self.placements)))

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

    def __iter__(self) -> Iterator[str]:
        return iter(self.job.table_index)

    def __len__(self) -> int:
        return len(self.placements)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, PricedPlan):
            return NotImplemented
        return (self.fingerprint, self.replicas, self.placements) == (
            other.fingerprint,
            other.replicas,
            other.placements,
        )

    def __hash__(self) -> int:
        return hash(self.fingerprint)


AnyPlan = TypeVar("AnyPlan", bound=PricedPlan)


def key_order_of(previous: PricedPlan) -> KeyOrder | None:
    """The order of keys that a model has learned under this plan, or `None` for the one in which it declares them.

    A plan from before jobs had a runtime ran on TorchRec if the drop-in made it, which constrains every table.
    """
    job = previous.job
    constraints = (job.constraints_of(table.name) for table in job.tables)
    is_drop_ins = previous.price.runtime is None and all(c.sharding_types and c.compute_kernels for c in constraints)
    return seats_of(job, previous.placements) if job.runtime is Runtime.TORCHREC or is_drop_ins else previous.key_order


def require_plan(field: str, given: AnyPlan) -> AnyPlan:
    if not isinstance(given, PricedPlan):
        raise InvalidInput(f"{field} must be a Plan, not {type(given).__name__}; Plan.load reads one from a file")
    return given
