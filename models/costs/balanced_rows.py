"""Row splits that give every rank the same work, for tables whose profiles say that some rows are busier."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from optplan.models.common.arrays import Floats, Ints
from optplan.models.common.enums import Memory, ShardingType
from optplan.models.costs.memory import ShardMemory
from optplan.models.costs.shard_batch import (
    EXCHANGES,
    KERNELS,
    SHARDING_TYPES,
    ShardBatch,
    ShardColumns,
    TableColumns,
    batches,
)
from optplan.models.inputs.job import Job
from optplan.models.sharding.candidates import home_memory
from optplan.models.sharding.splits import Split, even_rows, tries_uneven_shapes
from optplan.models.step.perf_models import ShardTimes

_SKEWED = 1.03  # times the mean number of ids, on the busiest rank of an even split
_MOST_SHARDS, _MOST_TABLES = 2048, 64  # only the tables with most to gain get such splits
_FULL = 0.99  # of a rank's room
_TRIALS, _ROUNDS = 11, 3


class Prices(Protocol):
    """What this needs of a cost model."""

    job: Job

    @property
    def table_columns(self) -> TableColumns: ...
    def shard_times(self, batch: ShardBatch) -> ShardTimes: ...
    def memory(self, batch: ShardBatch) -> ShardMemory: ...
    def room(self, memory: Memory) -> Ints: ...


def skewed_tables(job: Job, tables: TableColumns) -> list[int]:
    """The tables whose even splits are most unbalanced."""
    traffic, ranks = job.traffic, job.replica.world_size
    if not tries_uneven_shapes(job) or traffic is None or ranks > _MOST_SHARDS:
        return []
    excess = np.zeros(len(job.tables))
    for table in np.flatnonzero(traffic.has_shares).tolist():
        rows = even_rows(job.tables[table].rows, ranks)
        share = traffic.id_share(np.full(ranks, table), np.cumsum(rows) - rows, rows).max() * ranks
        excess[table] = (share - 1) * tables.ids[table] * (share > _SKEWED and rows.all())
    greatest = np.unique(excess[excess > 0])[::-1][
        : min(_MOST_SHARDS // ranks, _MOST_TABLES)
    ]  # equal tables fare alike
    return np.flatnonzero(np.isin(excess, greatest)).tolist()


def balanced_splits(prices: Prices, table: int, offered: Sequence[Split]) -> tuple[Split, ...]:
    """Splits for each exchange, with the table's first kernel that has no cache."""
    by_rows = [
        split for split in offered if split.sharding_type is ShardingType.ROW_WISE and not split.kernel.is_cached
    ]
    examples = {split.exchange: split for split in by_rows if split.kernel is by_rows[0].kernel}
    splits = (
        split._replace(row_weights=tuple(rows.tolist()))
        for split in examples.values()
        for rows in _balanced_rows(prices, table, split)
    )
    return tuple(dict.fromkeys(splits))


def _balanced_rows(prices: Prices, table: int, split: Split) -> Ints:
    """The quiet rows are many, so balance takes memory. The splits go from hardly more than an even one's to all."""
    job, tables = prices.job, prices.table_columns
    profile, memory = job.profile_of(job.tables[table].name), home_memory(job, split.kernel)
    assert profile is not None
    edges = np.union1d(profile.row_edges, profile.curve_edges)
    totals, shard_size = _running_totals(prices, table, split, edges, memory)
    ranks = job.constraints_of(job.tables[table].name).ranks or range(job.replica.world_size)
    room = np.maximum(prices.room(memory)[list(ranks)] - shard_size, 1)
    even, areas = totals[-1, -1] / room.sum(), tables.rows * tables.element_bytes * tables.dim
    most, beside_others = min(_FULL, even * len(room)), _FULL - even * (areas.sum() / areas[table] - 1)
    parts = np.append(np.geomspace(even, most, 4)[1:], min(beside_others, most))
    return _cut(edges, totals, np.outer(room, parts[(even < parts) & (parts <= _FULL)]))


def _running_totals(prices: Prices, table: int, split: Split, edges: Ints, memory: Memory) -> tuple[Floats, float]:
    """The forward time, the backward time and the bytes of the rows before each edge, and a shard's other bytes."""
    # The last shard has one row, and stands for what any shard costs.
    first_row, rows = np.append(edges[:-1], edges[-1] - 1), np.append(np.diff(edges), 1)
    codes = table, SHARDING_TYPES.index(split.sharding_type), KERNELS.index(split.kernel)
    rest = split.width, 0.0, True, EXCHANGES.index(split.exchange), prices.job.replica.ranks_per_pod
    shards = ShardColumns(*map(np.array, np.broadcast_arrays(*codes, first_row, rows, *rest)))
    ((index, batch),) = batches(prices.job, shards, prices.table_columns)
    times, stored = prices.shard_times(batch), prices.memory(batch)
    forward = times.input_dist + times.fwd_compute + times.fwd_comms + times.bwd_comms
    amounts = np.array([forward, times.bwd_compute, stored.used[memory]])
    # Every range counts for something, or a total could not be turned back into a row.
    of_rows = np.maximum(amounts[:, :-1] - amounts[:, -1:], 0) + 1e-9 * amounts.max(axis=1, keepdims=True) + 1e-30
    everywhere = np.broadcast_to(stored.shared, len(index))[:-1].sum()
    return np.cumsum(np.pad(of_rows, ((0, 0), (1, 0))), axis=1), float(amounts[-1, -1] + everywhere)


def _cut(edges: Ints, totals: Floats, rooms: Floats) -> Ints:
    """The rows of each rank, for each column of `rooms` that holds them all.

    Each rank in turn takes rows up to its room and up to a limit on each of the two times, which end in barriers of
    their own. A grid of limits narrows around the pair that costs least and leaves no row over.
    """
    grid = np.reshape(np.meshgrid(*[np.linspace(-1, 1, _TRIALS)] * 2), (2, 1, -1))
    reach, each = np.log(len(rooms)) / 2 + 1e-6, np.arange(rooms.shape[1])
    limits = totals[:2, -1:] / np.sqrt(len(rooms)) * np.ones(len(each))
    for _ in range(_ROUNDS):
        trials = limits[:, :, None] * np.exp(reach * grid)
        cuts = np.zeros((len(rooms) + 1, *trials.shape[1:]))
        for rank, room in enumerate(rooms):
            ends = [
                np.interp(np.interp(cuts[rank], edges, total) + most, total, edges)
                for total, most in zip(totals, (*trials, room[:, None]), strict=True)
            ]
            cuts[rank + 1] = np.maximum(np.floor(np.min(ends, axis=0)), cuts[rank])
        best = np.where(cuts[-1] == edges[-1], trials.sum(axis=0), np.inf).argmin(axis=1)
        limits, reach = trials[:, each, best], reach * 3 / (_TRIALS - 1)
    cuts = cuts[:, each, best].astype(np.int64)
    return np.diff(cuts[:, cuts[-1] == edges[-1]].T)
