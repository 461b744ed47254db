"""How many bytes each candidate moves from an earlier plan. These are the bytes that `diff` counts."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from optplan.models.common.arrays import Floats, Ints, expand
from optplan.models.common.enums import ShardingType
from optplan.models.costs.transfers import bytes_per_row
from optplan.models.encoding.encoding import Encoding
from optplan.models.encoding.split_loads import uneven_split
from optplan.models.inputs.job import Job
from optplan.models.problem.moves import Moves, Stays
from optplan.models.sharding.placement import Placement
from optplan.models.sharding.splits import COLUMN_STEP, Split, span_of


class _Pieces(NamedTuple):
    """The pieces of some splits of a table. Splits that cut its rows alike share one of the `row_cuts`."""

    split: Ints
    number: Ints  # within its split
    left: Ints
    right: Ints
    row_cut: Ints
    row_cuts: list[Split]
    span: Ints  # for each of the row cuts
    copies: Ints  # for each split

    @classmethod
    def of(cls, job: Job, dim: int, splits: tuple[Split, ...]) -> "_Pieces":
        keys = [(span_of(s.sharding_type, job.replica), s.sharding_type.splits_rows, s.row_weights) for s in splits]
        cuts = dict(zip(keys, splits, strict=True))
        width = np.array([split.width for split in splits])
        split, number = expand(dim // width)
        larger, row_cut = (dim % width // COLUMN_STEP)[split], np.array(list(map(list(cuts).index, keys)))[split]
        left, right = (n * width[split] + COLUMN_STEP * np.minimum(n, larger) for n in (number, number + 1))
        copies = [job.replica.world_size if s.sharding_type is ShardingType.DATA_PARALLEL else 1 for s in splits]
        span = np.array([span for span, _, _ in cuts])
        return cls(split, number, left, right, row_cut, list(cuts.values()), span, np.array(copies))


def move_costs(encoding: Encoding, old_job: Job, old_placements: Iterable[Placement], budget: int | None) -> Moves:
    """Counts the bytes that each candidate moves. Each of the encoding's items must have a kind of its own."""
    job, problem = encoding.job, encoding.problem
    previous = {placement.table: placement for placement in old_placements}
    total = np.zeros(len(problem.candidates.kind))
    parts, pieces_of = [Stays.none()], cache(partial(_Pieces.of, job))
    for item, tables in enumerate(encoding.items):
        kind = problem.item_kind[item]
        candidates = np.arange(problem.first_candidate[kind], problem.first_candidate[kind + 1])
        for member, table in enumerate(tables):
            if (name := job.tables[table].name) in previous:
                splits = tuple(encoding.splits[table][pick] for pick in encoding.picks[kind][:, member].tolist())
                pieces = pieces_of(job.tables[table].dim, splits)
                moved, stays = _table_costs(job, table, pieces, old_job, previous[name])
                total[candidates] += moved
                parts.append(replace(stays, candidate=candidates[stays.candidate]))
    stays = parts[0].joined(*parts[1:])
    return Moves(total, stays.take(np.argsort(stays.candidate, kind="stable")), budget)


def forced_bytes(job: Job, old_job: Job, old_placements: Iterable[Placement]) -> float:
    """The bytes that every plan moves, whatever its shapes: those on ranks that are gone, or that they may not use."""
    if job.replicas != 1 or old_job.replica_count > 1:  # another copy may hold them
        return 0.0
    forced = 0.0
    for old in old_placements:
        if old.table in job.table_index and old.sharding_type is not ShardingType.DATA_PARALLEL:
            table, allowed = job.table(old.table), job.constraints_of(old.table).ranks
            rank, first_row, first_column, rows, width = old.shards.array.T
            leaves = ~np.isin(rank, allowed) if allowed else rank >= job.topology.world_size
            rows, width = np.clip(table.rows - first_row, 0, rows), np.clip(table.dim - first_column, 0, width)
            forced += (rows * leaves * (width > 0)) @ bytes_per_row(old_job, job, old.table, width)
    return float(forced)


def _table_costs(job: Job, index: int, pieces: _Pieces, old_job: Job, old: Placement) -> tuple[Floats, Stays]:
    """The bytes that each split of a table would move, and those that stay put.

    What a piece shares with an old block of columns is some columns times some rows. The rows depend only on how it
    cuts rows and where it starts, and are mostly the same from one start to the next.
    """
    table, world_size = job.tables[index], job.replica.world_size
    if old.sharding_type is ShardingType.DATA_PARALLEL and old_job.topology.world_size >= job.topology.world_size:
        return np.zeros(len(pieces.copies)), Stays.none()
    rank, first_row, first_column, rows, width = old.shards.array.T
    opens_block = np.append(True, first_column[1:] != first_column[:-1])
    block, left, right = np.cumsum(opens_block) - 1, first_column[opens_block], (first_column + width)[opens_block]
    columns = np.minimum(pieces.right[:, None], right) - np.maximum(pieces.left[:, None], left)
    row_bytes = bytes_per_row(old_job, job, table.name, columns) * (columns > 0)  # pieces x blocks
    copied_rows = min(table.rows, old_job.table(table.name).rows) * pieces.copies * job.replica_count
    total = np.bincount(pieces.split, row_bytes.sum(axis=1)).astype(np.float64) * copied_rows

    rank = rank + old_job.replica.world_size * np.arange(old_job.replica_count)[:, None]
    still_exists, rank = rank < job.topology.world_size, rank % world_size
    low, high = np.array([_rows_on(job, index, split, rank) for split in pieces.row_cuts]).swapaxes(0, 1)
    shared = (np.minimum(high, np.minimum(first_row + rows, table.rows)) - np.maximum(low, first_row)) * still_exists
    cut, copy, shard = np.nonzero(shared > 0)
    start = rank[copy, shard] - rank[copy, shard] % pieces.span[cut]
    keys, position = np.unique((cut * len(left) + block[shard]) * world_size + start, return_inverse=True)
    if not len(keys):
        return total, Stays.none()
    kept_rows = np.bincount(position, shared[cut, copy, shard])
    cut, block, start = np.unravel_index(keys, (len(pieces.span), len(left), world_size))
    stop = start + pieces.span[cut]
    continues = (start[1:] == stop[:-1]) & (kept_rows[1:] == kept_rows[:-1])
    continues &= (cut[1:] == cut[:-1]) & (block[1:] == block[:-1])
    first, stop = np.flatnonzero(np.append(True, ~continues)), stop[np.append(~continues, True)]
    kept = row_bytes[:, block[first]] * kept_rows[first] * (pieces.row_cut[:, None] == cut[first])
    piece, run = np.nonzero(kept)
    return total, Stays(pieces.split[piece], pieces.number[piece], start[first[run]], stop[run], kept[piece, run])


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
