"""The result of planning."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import TYPE_CHECKING, Any

from optplan.files.atomic import atomic_writer
from optplan.files.placements import GivenPlacement, as_placements
from optplan.fingerprint import fingerprint, require_same_inputs
from optplan.models.checker import check
from optplan.models.enums import Memory
from optplan.models.errors import InvalidInput
from optplan.models.job import Job, sorted_tables
from optplan.models.perf_models import PerfModel
from optplan.models.placement import Placement
from optplan.models.pricing import Phase, Price
from optplan.models.table import Table
from optplan.models.text_files import FilePath
from optplan.models.topology import Topology
from optplan.models.validation import freeze, suggestion
from optplan.plan_summary import describe_size, format_gap, format_ms, plan_summary
from optplan.serialization import decode_perf_model, encode
from optplan.solvers.settings import OPTIMAL_GAP, Progress
from optplan.text import as_html, as_text

if TYPE_CHECKING:
    from optplan.explain import Explanation


class Status(StrEnum):
    OPTIMAL = "optimal"
    FEASIBLE = "feasible"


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
    Two plans are equal if they have the same inputs and placements, however they were found.
    """

    job: Job
    placements: tuple[Placement, ...]
    price: Price
    lower_bound_ms: float = 0.0
    report: SolveReport | None = None
    replayed: bool = False  # whether it came from a store without solving

    @classmethod
    def from_placements(
        cls,
        topology: Topology,
        tables: Iterable[Table],
        placements: Iterable[GivenPlacement] | Mapping[str, Any],
        **job_options: Any,
    ) -> "Plan":
        """Checks and prices a plan made elsewhere. It takes the keywords of `optimize` that describe the job.

        A placement is a `Placement`, or a dict as in a plan file. They come in a list, or in a mapping by table name.
        """
        job = Job(topology, tables, **job_options)
        placements = as_placements(placements)
        price = check(job, placements)
        return cls(job, tuple(sorted(placements, key=lambda placement: job.table_index[placement.table])), price)

    @classmethod
    def load(cls, path: FilePath) -> "Plan":
        """Reads a file that `save` wrote. One that was edited or damaged raises `InvalidInput`."""
        from optplan.files.plan_file import read_plan

        return read_plan(path)

    def save(self, path: FilePath) -> None:
        """Writes the plan and its inputs as JSON. A failure leaves any earlier file as it was."""
        from optplan.files.plan_file import write_plan

        with atomic_writer(path) as file:
            write_plan(self, file)

    def validate(self, topology: Topology, tables: Iterable[Table], **job_options: Any) -> None:
        """Raises `PlanMismatch`, with the differences, unless these are the plan's inputs.

        Other keywords of `optimize` that describe the job, such as `batch_size`, are compared only if given.
        """
        tables = sorted_tables(tables)
        if "profile" not in job_options:
            tables = [_as_profiled(table, self.job) for table in tables]
        options: dict[str, Any] = {"inference": True} | job_options  # which lets the tables have any dtype
        today = Job(topology, tables, **options)
        require_same_inputs(self.job, today, ["topology", "tables", *job_options])

    def explain(self, table: str, *, perf_model: PerfModel | None = None) -> "Explanation":
        """What the table's other choices would cost if every other table stayed put.

        A loaded plan that was made with your own perf model needs it again, as `perf_model`.
        """
        from optplan.explain import explain

        return explain(self, table, perf_model=perf_model)

    def describe(self, full: bool = False) -> str:
        """What `print` shows. With `full`, it lists every rank and table, however many there are."""
        return as_text(plan_summary(self, full))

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
        if not isinstance(other, Plan):
            return NotImplemented
        return self.fingerprint == other.fingerprint and self.placements == other.placements

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle, like a file, holds only the name of a user's perf model, whose class other ranks may lack."""
        job = copy.copy(self.job)
        freeze(job, perf_model=decode_perf_model(encode(job.perf_model)))
        return Plan, (job, self.placements, self.price, self.lower_bound_ms, self.report, self.replayed)

    def __str__(self) -> str:
        return self.describe()

    def __repr__(self) -> str:
        figures = f"{format_ms(self.critical_path_ms)} ms, gap {format_gap(self.gap)}, {self.status}"
        return f"<Plan: {describe_size(self.job)}, {figures}>"

    def _repr_html_(self) -> str:
        return as_html(plan_summary(self))


def require_plan(field: str, given: object) -> Plan:
    if not isinstance(given, Plan):
        raise InvalidInput(f"{field} must be a Plan, not {type(given).__name__}; Plan.load reads one from a file")
    return given


def _as_profiled(table: Table, job: Job) -> Table:
    """With the pooling factors that the job's profile measured, unless the table has changed too much for them."""
    if profile := job.profile_of(table.name):
        with suppress(InvalidInput):
            return profile.applied_to(table)
    return table
