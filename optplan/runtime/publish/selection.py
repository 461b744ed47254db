"""Chooses the rows that a rank gives to a version, and sorts them into buckets that no plan changes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch

from optplan.models.common.arrays import Ints
from optplan.models.common.enums import ShardingType
from optplan.models.inputs.table import Table
from optplan.plan import Plan
from optplan.runtime.comm.hashing import KEYS, keys_of_ids
from optplan.runtime.publish.changes import in_order
from optplan.runtime.publish.exchange import Arrays, swap
from optplan.runtime.publish.rows import NO_IDS
from optplan.runtime.state.raw.table import directory_of
from optplan.runtime.state.table_state import HeldShard, held_shards
from optplan.runtime.step.runner import StepRunner

FILE_VALUES = 2**22  # about the most weights in a bucket, and in a file


class Selection(NamedTuple):
    """Some ids of one shard, bucket after bucket. Buckets are numbered through all tables.

    Attributes:
        table: Its place in the plan's job.
        starts: Where each of `buckets` starts among the ids, and where the last ends.
    """

    table: int
    shard: HeldShard
    ids: Ints | range
    buckets: Ints
    starts: Ints

    def read(self, buckets: range) -> Arrays:
        """The ids in these buckets that have rows, with their weights, and those that have none."""
        first, last = self.starts[self.buckets.searchsorted([buckets.start, buckets.stop])].tolist()
        ids = rows = self.ids[first:last]
        evicted = NO_IDS
        if self.shard.shard.table.is_raw:
            slots = directory_of(self.shard).find(ids := np.asarray(ids))
            ids, evicted, rows = ids[slots >= 0], ids[slots < 0], slots[slots >= 0] + self.shard.rows.start
        weights = self.shard.read(rows if isinstance(rows, range) else torch.from_numpy(rows))[0]
        listed = np.arange(ids.start, ids.stop) if isinstance(ids, range) else ids
        return {"ids": listed, "evicted": evicted, "weights": weights.cpu().numpy()}


def select(runner: StepRunner, changed: Mapping[str, Ints] | None) -> list[Selection]:
    """The rows of these ids, or all. Every rank must call it. Only the first replica gives any."""
    plan, everyone = runner.routing.plan, runner.replicas.everyone
    if changed is not None:
        changed = _of_all_holders(runner, changed)
    held, selections, first_bucket = held_shards(runner.lookups.values()), [], 0
    with everyone.together():
        for place, table in enumerate(plan.job.tables):
            gives = held[table.name] and everyone.rank in _givers(plan, place)[:, 0]
            for shard in held[table.name] if gives else ():
                ids = (
                    _all_ids(shard) if changed is None else _within(changed.get(table.name, NO_IDS), shard.rows, table)
                )
                if len(ids):
                    ids, buckets, starts = _in_buckets(table, ids)
                    selections.append(Selection(place, shard, ids, buckets + first_bucket, starts))
            first_bucket += -(-table.rows // _bucket_rows(table))
    return selections


def _of_all_holders(runner: StepRunner, changed: Mapping[str, Ints]) -> dict[str, Ints]:
    """A row is published whole if it has changed in any of its column shards, or in any rank's data-parallel copy."""
    plan, everyone = runner.routing.plan, runner.replicas.everyone
    outgoing: dict[int, Arrays] = defaultdict(dict)
    for place, table in enumerate(plan.job.tables if everyone.rank == runner.ranks.rank else ()):
        if table.name in changed:
            for rank, rows in _holders_of_same_rows(plan, place, everyone.rank):
                ids = _within(changed[table.name], rows, table)
                outgoing[rank][f"{place}.{rows.start}"] = ids
    lists = defaultdict(list)
    for arrays in swap(outgoing, everyone, runner.context.device):
        for key, ids in arrays.items():
            lists[plan.job.tables[int(key.partition(".")[0])].name].append(ids)
    return {name: in_order(each) if len(each) > 1 else each[0] for name, each in lists.items()}


def _holders_of_same_rows(plan: Plan, place: int, rank: int) -> Iterator[tuple[int, range]]:
    shards = plan[plan.job.tables[place].name].shards.array
    own, spans = shards[shards[:, 0] == rank], defaultdict(list)
    for giver, row, _, rows, _ in _givers(plan, place).tolist():
        if ((own[:, 1] < row + rows) & (row < own[:, 1] + own[:, 3])).any():
            spans[giver, row].append(rows)
    return ((giver, range(row, row + max(heights))) for (giver, row), heights in spans.items())


def _givers(plan: Plan, place: int) -> Ints:
    """The shards that a table is read from. Ranks take turns with data-parallel tables."""
    placement = plan[plan.job.tables[place].name]
    shards = placement.shards.array[placement.shards.rows > 0]
    return shards[[place % len(shards)]] if placement.sharding_type is ShardingType.DATA_PARALLEL else shards


def _within(ids: Ints, rows: range, table: Table) -> Ints:
    return ids if table.is_raw else ids[slice(*ids.searchsorted([rows.start, rows.stop]))]


def _all_ids(shard: HeldShard) -> Ints | range:
    if shard.shard.table.is_raw:
        ids, is_used = directory_of(shard).ids_at(np.arange(len(shard.rows)))
        return ids[is_used]
    return shard.rows


def _in_buckets(table: Table, ids: Ints | range) -> tuple[Ints | range, Ints, Ints]:
    """A bucket is a range of rows, or of the hashes of raw ids."""
    step = _bucket_rows(table)
    if isinstance(ids, range):
        buckets = np.arange(ids[0] // step, ids[-1] // step + 1)
        return ids, buckets, np.append((buckets * step - ids.start).clip(0), len(ids))
    if table.is_raw:
        numbers = keys_of_ids(torch.from_numpy(ids)).numpy() // (KEYS // -(-table.rows // step))
        numbers = numbers.clip(max=(table.rows - 1) // step)
        order = numbers.argsort()
        ids, numbers = ids[order], numbers[order]
    else:
        numbers = ids // step
    starts = np.flatnonzero(np.diff(numbers, prepend=-1))
    return ids, numbers[starts], np.append(starts, len(ids))


def _bucket_rows(table: Table) -> int:
    return max(1, FILE_VALUES // max(table.dim, 16))  # a narrow row's ids take more memory than its weights
