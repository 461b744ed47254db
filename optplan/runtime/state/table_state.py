"""Reads and writes the weights and optimizer state that a rank holds, a few rows at a time."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from optplan.display.text import rank_ranges
from optplan.models.common.enums import DataType, Optimizer, ShardingType
from optplan.models.common.errors import InvalidInput
from optplan.models.inputs.table import Table
from optplan.plan import Plan
from optplan.result.priced_plan import PricedPlan
from optplan.runtime.comm.ranks import Ranks
from optplan.runtime.comm.replicas import Replicas
from optplan.runtime.lookups.base import Context, LocalShard, Lookup, row_chunks
from optplan.runtime.lookups.initial_weights import initial_rows
from optplan.runtime.lookups.optimizers import STATE_NAMES


class Patch(NamedTuple):
    """The weights, and perhaps each optimizer state, of a rectangle that starts at this row and column of a table."""

    row: int
    column: int
    values: list[Tensor]


class HeldShard(NamedTuple):
    """A shard in its lookup. Rows and columns here are those of the whole table."""

    lookup: Lookup
    place: int

    @property
    def shard(self) -> LocalShard:
        return self.lookup.shards[self.place]

    @property
    def rows(self) -> range:
        return range(self.shard.first_row, self.shard.first_row + self.shard.rows)

    def chunks(self) -> Iterator[range]:
        return (range(*bounds) for bounds in row_chunks(self.rows.start, self.rows.stop, self.shard.width))

    def read(self, rows: range, columns: range) -> Patch | None:
        """The part of a rectangle that is in this shard."""
        rows, columns = overlap(rows, self.rows), overlap(columns, self.shard.columns)
        if not rows or not columns:
            return None
        weights, *states = self.lookup.read(self.place, rows.start - self.rows.start, rows.stop - self.rows.start)
        within = slice(columns.start - self.shard.first_column, columns.stop - self.shard.first_column)
        states = states if self.shard.is_rowwise else [state[:, within] for state in states]
        return Patch(rows.start, columns.start, [weights[:, within], *states])

    def write(self, rows: range, patches: Sequence[Patch]) -> None:
        """Sets some rows from patches that lie within them. Whatever these lack starts anew.

        Row-wise state is a mean over columns, so that of several patches is averaged by their widths.
        """
        shard, context = self.shard, self.lookup.context
        if sum(patch.values[0].numel() for patch in patches) < len(rows) * shard.width:
            numbers = torch.arange(rows.start, rows.stop, device=context.device)
            weights = initial_rows(shard.table, numbers, shard.columns, context.seed)
        else:
            weights = torch.empty(len(rows), shard.width, device=context.device)
        states = [weights.new_zeros(len(rows), width) for width in shard.state_widths(shard.width)]
        for row, column, (patch_weights, *patch_states) in patches:
            height, width = patch_weights.shape
            down = slice(row - rows.start, row - rows.start + height)
            across = slice(column - shard.first_column, column - shard.first_column + width)
            weights[down, across] = patch_weights
            for state, given in zip(states, patch_states, strict=False):
                if shard.is_rowwise:
                    state[down].add_(given.to(context.device), alpha=width / shard.width)
                else:
                    state[down, across] = given
        self.write_values(rows, [weights, *states])

    def write_values(self, rows: range, values: Sequence[Tensor]) -> None:
        """Sets whole rows of the shard. Weights alone leave the state as it is."""
        self.lookup.write(self.place, rows.start - self.rows.start, values)


def held_shards(lookups: Iterable[Lookup]) -> dict[str, list[HeldShard]]:
    """A rank's shards of each table."""
    held = defaultdict(list)
    for lookup in lookups:
        for place, shard in enumerate(lookup.shards):
            held[shard.table.name].append(HeldShard(lookup, place))
    return held


def read_all(shards: Iterable[HeldShard], rows: range, columns: range) -> list[Patch]:
    return [patch for shard in shards if (patch := shard.read(rows, columns))]


def overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def optimizer_of(plan: PricedPlan, table: str) -> Optimizer:
    """The optimizer whose state a table has. SGD has none, and neither has a table for inference."""
    return Optimizer.SGD if plan.job.inference else plan.job.optimizer_of(table)


def state_names(plan: PricedPlan, table: str) -> tuple[str, ...]:
    return STATE_NAMES[optimizer_of(plan, table)]


def weight_type(table: Table) -> torch.dtype:
    """The type in which a table's weights are read."""
    return torch.float16 if table.dtype is DataType.FP16 else torch.float32


def check_weights(plan: Plan, weights: Mapping[str, Any], ranks: Ranks) -> set[str]:
    """The tables for which any rank has weights. A rank that lacked them would start its shards at random."""
    with ranks.together():
        _check_shapes(plan, weights)
    names_by_rank = ranks.gather(set(weights))
    given = set().union(*names_by_rank)
    for name in sorted(given):
        if lacking := [rank for rank in _needing_weights(plan, name) if name not in names_by_rank[rank]]:
            raise InvalidInput(
                f"table {name!r} has weights on some ranks but none on rank {rank_ranges(lacking)}; "
                "give them to every rank that holds a part of it"
            )
    return given


def _needing_weights(plan: Plan, name: str) -> list[int]:
    """In training, the other copies of a table start from the first."""
    shards = plan[name].shards
    holders = np.unique(shards.ranks[shards.rows > 0])
    if plan.job.inference:
        return np.add.outer(np.arange(plan.replicas) * plan.job.replica.world_size, holders).ravel().tolist()
    return [0] if plan[name].sharding_type is ShardingType.DATA_PARALLEL else holders.tolist()


def _check_shapes(plan: Plan, weights: Mapping[str, Any]) -> None:
    if not isinstance(weights, Mapping):
        raise InvalidInput(f"weights must map a table's name to its weights, not be a {type(weights).__name__}")
    for name, given in weights.items():
        table = plan.job.table(name)
        if not isinstance(given, Tensor | np.ndarray) or tuple(given.shape) != (table.rows, table.dim):
            found = f"of shape {list(given.shape)}" if hasattr(given, "shape") else f"a {type(given).__name__}"
            raise InvalidInput(
                f"the weights of table {name!r} must be a {table.rows} x {table.dim} tensor, not {found}"
            )


def initialize(held: Mapping[str, list[HeldShard]], weights: Mapping[str, Tensor | np.ndarray]) -> None:
    for name, shards in held.items():
        for shard in shards:
            if name not in weights:
                shard.lookup.initialize(shard.place)
                continue
            columns = shard.shard.columns
            for rows in shard.chunks():
                given = weights[name][rows.start : rows.stop, columns.start : columns.stop]
                values = given.detach() if isinstance(given, Tensor) else torch.from_numpy(given.astype(np.float32))
                shard.lookup.write(shard.place, rows.start - shard.rows.start, [values])


def start_from_first_copy(
    plan: Plan, held: Mapping[str, list[HeldShard]], names: Iterable[str], replicas: Replicas
) -> None:
    """Gives every copy of these tables the weights of the first, as DistributedDataParallel would."""
    for name in () if plan.job.inference else sorted(names):
        is_everywhere = plan[name].sharding_type is ShardingType.DATA_PARALLEL
        copies = replicas.everyone if is_everywhere else replicas.across
        with replicas.everyone.together() if replicas.across.size > 1 else nullcontext():
            for shard in held.get(name, ()) if copies.size > 1 else ():
                for rows in shard.chunks():
                    with copies.together():  # a table may be on a disk, and that may be full
                        weights = read_all([shard], rows, shard.shard.columns)[0].values[0].contiguous()
                    copies.broadcast(weights, 0)
                    with copies.together():
                        shard.write_values(rows, [weights])


def average_over(whole: Tensor, copies: Ranks) -> None:
    """Replaces a table that `gather_table` gave by its mean over the replicas."""
    for start, stop in row_chunks(0, *whole.shape):
        chunk = whole[start:stop].float()
        dist.all_reduce(chunk, group=copies.group)
        whole[start:stop] = chunk / copies.size


def gather_table(
    plan: Plan, name: str, part: int, held: list[HeldShard], replicas: Replicas, context: Context
) -> Tensor:
    """Its own replica's whole table on every rank: the weights for `part` 0, and otherwise an optimizer state."""
    ranks = replicas.within
    table, placement, starts = plan.job.table(name), plan[name], plan[name].shards.column_starts
    by_block = part > 0 and optimizer_of(plan, name) is Optimizer.ROWWISE_ADAGRAD
    dtype = torch.float32 if part else weight_type(table)
    whole = torch.empty(table.rows, len(starts) if by_block else table.dim, dtype=dtype, device=context.device)
    is_replicated = placement.sharding_type is ShardingType.DATA_PARALLEL
    error = None
    for rank, (row, column), (height, width) in [placement.shards[ranks.rank]] if is_replicated else placement.shards:
        across = slice(starts.index(column), starts.index(column) + 1) if by_block else slice(column, column + width)
        for start, stop in row_chunks(row, row + height, width):
            chunk = whole[start:stop, across].contiguous()
            try:
                if rank == ranks.rank:
                    chunk.copy_(read_all(held, range(start, stop), range(column, column + width))[0].values[part])
            except Exception as failure:  # such as a damaged file; the others are waiting for the broadcasts
                error = error or failure
            if not is_replicated:
                ranks.broadcast(chunk, rank)
            whole[start:stop, across] = chunk
    if error := replicas.everyone.first_error(error):
        raise error
    return whole
