"""The rectangles of a table that change rank between two placements, and their bytes."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from optplan.models.common.arrays import Ints
from optplan.models.common.enums import Optimizer, ShardingType
from optplan.models.costs.memory import SCALE_AND_BIAS_BYTES, STATE_BYTES, STATES_PER_WEIGHT
from optplan.models.inputs.job import Job
from optplan.models.sharding.placement import Placement


class Transfer(NamedTuple):
    """A rectangle of a table to send between ranks. `offset` and `size` are (rows, columns) in the whole table.

    It lies within one shard of the old plan, and within one of the new.
    """

    table: str
    source: int
    destination: int
    offset: tuple[int, int]
    size: tuple[int, int]


def transfers(old_job: Job, old: Placement, new_job: Job, new: Placement) -> Iterator[Transfer]:
    for source, destination, row, column, rows, width in _moves(old_job, old, new_job, new).tolist():
        yield Transfer(new.table, source, destination, (row, column), (rows, width))


def moved_bytes(old_job: Job, old: Placement, new_job: Job, new: Placement) -> int:
    """The bytes of all the rectangles that `transfers` lists."""
    rows, widths = _moves(old_job, old, new_job, new)[:, 4:].T
    return int(rows @ bytes_per_row(old_job, new_job, old.table, widths))


def bytes_per_row(old_job: Job, new_job: Job, table: str, widths: Ints) -> np.ndarray:
    """The bytes that move with a row of each width, without padding. State counts only if the new job can use it."""
    dtype = old_job.table(table).dtype
    per_weight, per_row = dtype.bits / 8, SCALE_AND_BIAS_BYTES * dtype.is_integer
    optimizer = new_job.optimizer_of(table)
    if old_job.optimizer_of(table) is optimizer and not (old_job.inference or new_job.inference):
        per_weight += STATE_BYTES * STATES_PER_WEIGHT[optimizer]
        per_row += STATE_BYTES * (optimizer is Optimizer.ROWWISE_ADAGRAD)
    return np.ceil(widths * per_weight + per_row)


def _moves(old_job: Job, old: Placement, new_job: Job, new: Placement) -> Ints:
    """One row for each transfer: source, destination, first row, first column, rows and width."""
    pieces = np.concatenate([np.empty((0, 6), np.int64), *_overlaps(_column_blocks(old), _column_blocks(new))])
    if new.sharding_type is ShardingType.DATA_PARALLEL:
        copies = len(new.shards)
        pieces = np.repeat(pieces, copies, axis=0)
        pieces[:, 1] = np.arange(len(pieces)) % copies
    replica = np.repeat(np.arange(new_job.replica_count), len(pieces))
    pieces = np.tile(pieces, (new_job.replica_count, 1))
    pieces[:, 1] += replica * new_job.replica.world_size
    # A rank takes from the old copy that it was part of, and new ranks share the old copies.
    nearest, old_size = pieces[:, 1] % old_job.topology.world_size, old_job.replica.world_size
    was_everywhere = old.sharding_type is ShardingType.DATA_PARALLEL
    pieces[:, 0] = nearest if was_everywhere else pieces[:, 0] + nearest // old_size * old_size
    return pieces[pieces[:, 0] != pieces[:, 1]]


def _column_blocks(placement: Placement) -> list[Ints]:
    """The blocks of columns of one copy of the table."""
    return placement.shards[: 1 if placement.sharding_type is ShardingType.DATA_PARALLEL else None].column_blocks()


def _overlaps(old: list[Ints], new: list[Ints]) -> Iterator[Ints]:
    """Walks both splits from left to right, so that the work grows with the shards and not with their pairs."""
    while old and new:
        source, destination = old[0], new[0]
        old_end, new_end = (block[0, 2] + block[0, 4] for block in (source, destination))
        column = max(source[0, 2], destination[0, 2])
        end_row = min(block[-1, 1] + block[-1, 3] for block in (source, destination))
        rows = np.union1d(source[:, 1], destination[:, 1])
        rows = rows[rows < end_row]
        ranks = [block[np.searchsorted(block[:, 1], rows, side="right") - 1, 0] for block in (source, destination)]
        heights = np.diff(rows, append=end_row)
        yield np.column_stack(np.broadcast_arrays(*ranks, rows, column, heights, min(old_end, new_end) - column))
        old, new = old[int(old_end <= new_end) :], new[int(new_end <= old_end) :]
