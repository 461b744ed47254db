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
from optplan.models.common.enums import ComputeKernel, DataType, Optimizer, ShardingType
from optplan.models.common.errors import InvalidInput
from optplan.models.inputs.table import Table
from optplan.plan import Plan
from optplan.result.priced_plan import PricedPlan
from optplan.runtime.comm.ranks import Ranks
from optplan.runtime.comm.replicas import Replicas
from optplan.runtime.lookups.base import Context, LocalShard, Lookup, row_chunks
from optplan.runtime.lookups.optimizers import STATE_NAMES
from optplan.runtime.state.blocks import LocalTable, Rows, chunks
from optplan.runtime.state.tiles import Tile, copy_tiles, tiles_of


class HeldShard(NamedTuple):
    """A `Shard` in its lookup."""

    lookup: Lookup
    place: int

    @property
    def shard(self) -> LocalShard:
        return self.lookup.shards[self.place]

    @property
    def rows(self) -> range:
        return range(self.shard.first_row, self.shard.first_row + self.shard.rows)

    @property
    def columns(self) -> range:
        return self.shard.columns

    def chunks(self) -> Iterator[range]:
        return chunks(self.rows, self.shard.width)

    def read(self, rows: Rows) -> list[Tensor]:
        if isinstance(rows, range):
            return self.lookup.read(self.place, rows.start - self.rows.start, rows.stop - self.rows.start)
        return self.lookup.gather(self.place, rows.to(self.lookup.context.device) - self.rows.start)

    def write(self, rows: Rows, values: Sequence[Tensor]) -> None:
        if self.lookup.note_rows:
            listed = torch.arange(rows.start, rows.stop) if isinstance(rows, range) else rows
            self.lookup.note_rows(self.place, listed.to(self.lookup.context.device) - self.rows.start)
        if isinstance(rows, range):
            self.lookup.write(self.place, rows.start - self.rows.start, values)
            return
        whole = self.read(rows)
        for old, new in zip(whole, values, strict=False):
            old.copy_(new)
        self.lookup.scatter(self.place, rows.to(self.lookup.context.device) - self.rows.start, whole)


def held_shards(lookups: Iterable[Lookup]) -> dict[str, list[HeldShard]]:
    """A rank's shards of each table."""
    held = defaultdict(list)
    for lookup in lookups:
        for place, shard in enumerate(lookup.shards):
            held[shard.table.name].append(HeldShard(lookup, place))
    return held


def local_tables(plan: PricedPlan, lookups: Iterable[Lookup], context: Context) -> dict[str, LocalTable]:
    held, tables = held_shards(lookups), {}
    for table in plan.job.tables:
        name, placement = table.name, plan[table.name]
        states = dict.fromkeys(state_names(plan, name), optimizer_of(plan, name) is Optimizer.ROWWISE_ADAGRAD)
        folder = context.storage_dir if placement.compute_kernel is ComputeKernel.KEY_VALUE and held[name] else None
        layout = (table.rows, table.dim), weight_type(table), placement.shards.column_starts
        tables[name] = LocalTable(name, *layout, states, held[name], folder)
    return tables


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
        if table.is_raw:
            raise InvalidInput(f"table {name!r} has raw ids, which its weights would lack; give both to write_rows")
        if not isinstance(given, Tensor | np.ndarray) or tuple(given.shape) != (table.rows, table.dim):
            found = f"of shape {list(given.shape)}" if hasattr(given, "shape") else f"a {type(given).__name__}"
            raise InvalidInput(
                f"the weights of table {name!r} must be a {table.rows} x {table.dim} tensor, not {found}"
            )


def initialize(held: Mapping[str, list[HeldShard]], weights: Mapping[str, Tensor | np.ndarray]) -> None:
    for name, shards in held.items():
        for shard in shards:
            if name in weights:
                copy_tiles([Tile(shard.rows, shard.columns, shard, 0, shard.rows.start)], tiles_of(weights[name]))
            else:
                shard.lookup.initialize(shard.place)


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
                        weights = shard.read(rows)[0].contiguous()
                    copies.broadcast(weights, 0)
                    with copies.together():
                        shard.write(rows, [weights])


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
                    [shard] = (each for each in held if each.columns.start == column)
                    chunk.copy_(shard.read(range(start, stop))[part])
            except Exception as failure:  # such as a damaged file; the others are waiting for the broadcasts
                error = error or failure
            if not is_replicated:
                ranks.broadcast(chunk, rank)
            whole[start:stop, across] = chunk
    if error := replicas.everyone.first_error(error):
        raise error
    return whole
