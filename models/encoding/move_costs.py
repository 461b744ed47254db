"""How many bytes each candidate moves from an earlier plan. These are the bytes that `diff` counts."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from optplan.models.common.arrays import Floats, Ints, expand
from optplan.models.common.enums import ShardingType
from optplan.models.costs.transfers import bytes_per_row
from optplan.models.encoding.encoding import Encoding
from optplan.models.encoding.split_loads import uneven_split
from optplan.models.inputs.job import Job
from optplan.models.problem.moves import Moves, Stays
from optplan.models.sharding.candidates import Split
from optplan.models.sharding.placement import Placement
from optplan.models.sharding.splits import span_of


def move_costs(encoding: Encoding, old_job: Job, old_placements: Iterable[Placement], budget: int | None) -> Moves:
    """Counts the bytes that each candidate moves. Each of the encoding's items must have a kind of its own."""
    job, problem = encoding.job, encoding.problem
    previous = {placement.table: placement for placement in old_placements}
    total = np.zeros(len(problem.candidates.kind))
    parts = [Stays.none()]
    for item, tables in enumerate(encoding.items):
        kind = problem.item_kind[item]
        candidates = np.arange(problem.first_candidate[kind], problem.first_candidate[kind + 1])
        for member, table in enumerate(tables):
            if (name := job.tables[table].name) in previous:
                splits = [encoding.splits[table][pick] for pick in encoding.picks[kind][:, member]]
                moved, stays = _table_costs(job, table, splits, old_job, previous[name])
                total[candidates] += moved
                parts.append(replace(stays, candidate=candidates[stays.candidate]))
    stays = parts[0].joined(*parts[1:])
    return Moves(total, stays.take(np.argsort(stays.candidate, kind="stable")), budget)


def _table_costs(job: Job, index: int, splits: list[Split], old_job: Job, old: Placement) -> tuple[Floats, Stays]:
    """The bytes that each split of a table would move, and those that stay put. Arrays are pieces x old shards."""
    table, world_size = job.tables[index], job.replica.world_size
    was_replicated = old.sharding_type is ShardingType.DATA_PARALLEL
    if was_replicated and old_job.topology.world_size >= job.topology.world_size:
        return np.zeros(len(splits)), Stays.none()
    rank, first_row, first_column, rows, width = np.tile(old.shards.array, (old_job.replica_count, 1)).T
    rank = rank + np.arange(len(rank)) // len(old.shards) * old_job.replica.world_size
    still_exists, rank = rank < job.topology.world_size, rank % world_size
    end_row = np.minimum(first_row + rows, table.rows)
    widths = np.array([split.width for split in splits])
    owner, piece = expand(table.dim // widths)
    left = (piece * widths[owner])[:, None]
    columns = np.minimum(left + widths[owner, None], first_column + width) - np.maximum(left, first_column)
    row_bytes = bytes_per_row(old_job, job, table.name, columns) * (columns > 0)

    one_copy = slice(1 if was_replicated else len(old.shards))
    copies = [world_size if split.sharding_type is ShardingType.DATA_PARALLEL else 1 for split in splits]
    total = (
        np.bincount(owner, row_bytes[:, one_copy] @ (end_row - first_row).clip(0)[one_copy])
        * copies
        * job.replica_count
    )

    span = np.array([span_of(split.sharding_type, job.replica) for split in splits])
    low, high = np.array([_rows_on(job, index, split, rank) for split in splits]).transpose(1, 0, 2)
    shared_rows = (np.minimum(high, end_row) - np.maximum(low, first_row)).clip(0) * still_exists
    kept = row_bytes * shared_rows[owner]
    row, shard = np.nonzero(kept)
    start = rank[shard] - rank[shard] % span[owner[row]]
    keys, position = np.unique(row * world_size + start, return_inverse=True)
    row, start = np.divmod(keys, world_size)
    return total.astype(np.float64), Stays(
        owner[row], piece[row], start, np.bincount(position, kept[kept > 0], len(keys)).astype(float)
    )


def _rows_on(job: Job, index: int, split: Split, ranks: Ints) -> tuple[Ints, Ints]:
    """The rows that a piece of this split would have on each of these ranks, if it covered them."""
    rows = job.tables[index].rows
    if not split.sharding_type.splits_rows:
        return 0 * ranks, 0 * ranks + rows
    span = span_of(split.sharding_type, job.replica)
    if split.row_weights is None:
        block = -(-rows // span)
        return ranks % span * block, (ranks % span + 1) * block
    edges = np.cumsum(np.bincount(*uneven_split(job, index, split.row_weights), span)).astype(np.int64)
    return np.append(0, edges)[ranks % span], edges[ranks % span]
