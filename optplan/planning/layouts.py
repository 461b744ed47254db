"""What a placement decides of a table's keys and shapes in a TorchRec checkpoint, and the splits that keep that.

A table's weights have one key and one shape under every plan, and so has any state with a value for each weight. A plan
decides only whether the fused optimizer has the table, which it has unless that is data-parallel, and how many copies
there are of any state that a shard keeps for each of its rows or for itself.
"""

import warnings
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from optplan.display.text import counted
from optplan.models.common.enums import ComputeKernel, Device, Optimizer, Pooling, Runtime, ShardingType
from optplan.models.common.errors import InvalidInput
from optplan.models.common.validation import flag
from optplan.models.inputs.job import Job
from optplan.models.inputs.table import Table
from optplan.models.sharding.placement import Placement
from optplan.models.sharding.splits import Split, narrower_width, span_of
from optplan.plan import Plan


class ShardState(Enum):
    """What each shard of a table saves for itself: nothing, a value for each of its rows, or a single value too."""

    NONE = auto()
    ROW = auto()
    SHARD = auto()


class Layout(NamedTuple):
    """What a placement decides of a table's checkpoint. A field is `None` where it may be anything."""

    is_data_parallel: bool
    widths: frozenset[int] | None
    shards: int | None

    @classmethod
    def of(cls, placement: Placement, state: ShardState) -> "Layout":
        is_data_parallel = placement.sharding_type is ShardingType.DATA_PARALLEL
        if is_data_parallel or state is ShardState.NONE:
            return cls(is_data_parallel, None, None)
        shards = len(placement.shards) if state is ShardState.SHARD else None
        return cls(False, frozenset(placement.shards.widths.tolist()), shards)

    def __str__(self) -> str:
        if self.widths is None:
            return "data-parallel" if self.is_data_parallel else "not data-parallel"
        widths = " and ".join(map(str, sorted(self.widths)))
        return f"in {counted(self.shards, 'shard') if self.shards else 'shards'} of width {widths}"


def checked_keep_layout(keep_layout: object, previous: object) -> bool:
    if flag("keep_layout", keep_layout) and previous is None:
        raise InvalidInput("keep_layout needs the previous plan, under which the checkpoint was saved")
    return bool(keep_layout)


def _shard_state(job: Job, table: Table) -> ShardState:
    """A quantised shard has a scale and a shift for each of its rows."""
    is_by_row = job.inference or job.optimizer_of(table) is Optimizer.ROWWISE_ADAGRAD
    return ShardState.ROW if is_by_row else ShardState.NONE


@dataclass(frozen=True)
class Keeping:
    """Narrows the candidates to those that keep each table's layout."""

    layouts: Mapping[str, Layout]
    states: Mapping[str, ShardState]

    @classmethod
    def of(cls, job: Job, previous: Plan, states: Mapping[str, ShardState] | None) -> "Keeping":
        """For each table that the previous plan has too. Without `states`, they follow from the job's optimizers."""
        states = states or {table.name: _shard_state(job, table) for table in job.tables}
        pairs = [(previous.job.table(table.name), table) for table in job.tables if table.name in previous]
        if not pairs:
            raise InvalidInput("keep_layout has nothing to keep: the previous plan has none of these tables")
        if resized := [new.name for old, new in pairs if (old.rows, old.dim) != (new.rows, new.dim)]:
            tables = counted(len(resized), "resized table")
            warnings.warn(f"keep_layout cannot keep the shapes of {tables}, such as {resized[0]!r}", stacklevel=2)
        names = [new.name for old, new in pairs if old.dim == new.dim]
        return cls({name: Layout.of(previous[name], states[name]) for name in names}, states)

    def without(self, names: Container[str]) -> "Keeping":
        return Keeping({name: each for name, each in self.layouts.items() if name not in names}, self.states)

    def key(self, job: Job, table: Table) -> Layout | None:
        return self.layouts.get(table.name)

    def narrow(self, job: Job, table: Table, splits: tuple[Split, ...]) -> tuple[Split, ...]:
        return _splits_keeping(job, table, splits, self.layouts[table.name])

    def rules_out(self, job: Job, placement: Placement, left: Callable[[], tuple[Split, ...]]) -> bool:
        name = placement.table
        return name in self.layouts and Layout.of(placement, self.states[name]) != self.layouts[name]


def _splits_keeping(job: Job, table: Table, offered: tuple[Split, ...], layout: Layout) -> tuple[Split, ...]:
    splits = [s for s in offered if (s.sharding_type is ShardingType.DATA_PARALLEL) == layout.is_data_parallel]
    if layout.widths:
        is_nearly_equal = job.runtime is Runtime.OPTPLAN and narrower_width(table.dim, layout.widths)
        if len(layout.widths) > 1 and not is_nearly_equal:
            raise _cannot_keep(table, layout, "optplan cuts only equal widths, or on its own runtime nearly equal ones")
        splits = _of_width(job, table, splits, min(layout.widths))
    if layout.shards:
        splits = [s for s in splits if span_of(s.sharding_type, job.replica) * (table.dim // s.width) == layout.shards]
    if not splits:
        raise _cannot_keep(table, layout, "its constraints or the ranks now rule that out")
    return tuple(dict.fromkeys(splits))


def _of_width(job: Job, table: Table, splits: list[Split], width: int) -> list[Split]:
    """Adds the splits that the candidates leave out only because they are seldom worth trying."""
    allowed, topology, grid = job.constraints_of(table.name), job.replica, ShardingType.GRID_SHARD
    kept = [split for split in splits if split.width == width]
    if width == table.dim or allowed.group or not (allowed.min_partition or 0) <= width <= allowed.widest:
        return kept
    others = [] if kept else [s for s in splits if s.sharding_type.splits_columns and s.width > width]
    is_one_host = topology.ranks_per_pod == topology.world_size
    is_safe = job.runtime is Runtime.OPTPLAN or table.pooling is Pooling.SUM  # TorchRec's grid gets means wrong
    if is_one_host and is_safe and not table.is_sequence and grid in (allowed.sharding_types or [grid]):
        by_rows = (s for s in splits if s.sharding_type is ShardingType.ROW_WISE and s.row_weights is None)
        others += [split._replace(sharding_type=grid) for split in by_rows]  # row-wise has stood in for it
    # TorchRec's key_value kernel must not get two of a table's column shards on one rank.
    unsafe = ComputeKernel.KEY_VALUE if topology.device is Device.CUDA else None
    return kept + [split._replace(width=width) for split in others if split.kernel is not unsafe]


def _cannot_keep(table: Table, layout: Layout, cause: str) -> InvalidInput:
    return InvalidInput(
        f"keep_layout: table {table.name!r} was {layout}, and {cause}. "
        "Plan without keep_layout, and resume with optplan.torchrec.load_checkpoint."
    )
