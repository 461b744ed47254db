"""The geometry of each sharding type."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from optplan.models.common.arrays import Ints
from optplan.models.common.enums import ComputeKernel, Exchange, Runtime, ShardingType
from optplan.models.inputs.job import Job
from optplan.models.inputs.table import Table
from optplan.models.inputs.topology import Topology
from optplan.models.sharding.placement import Placement, Shards

COLUMN_STEP = 4  # FBGEMM takes only widths that are multiples of this


class Split(NamedTuple):
    """One candidate of a table, with `dim // width` pieces. Columns that are left over widen the first by one step.

    An uneven row-wise split has `row_weights`: the share of each rank that it may use.
    """

    sharding_type: ShardingType
    kernel: ComputeKernel
    width: int
    cache_load_factor: float = 0.0
    row_weights: tuple[int, ...] | None = None
    exchange: Exchange = Exchange.OUTPUTS


def tries_uneven_shapes(job: Job) -> bool:
    """Whether balanced rows and unequal widths are candidates. TorchRec neither runs them nor has figures for them."""
    return job.runtime is Runtime.OPTPLAN and job.priced_by != "torchrec"


def span_of(sharding_type: ShardingType, topology: Topology) -> int:
    """The ranks that one piece (a block of columns) occupies."""
    if sharding_type.fills_world:
        return topology.world_size
    return topology.ranks_per_pod if sharding_type.fills_host else 1


def pod_shards(topology: Topology, sharding_type: ShardingType, ranks: Ints) -> int:
    """The fewest shards that a row split on these ranks has in any pod where it has some."""
    if sharding_type is not ShardingType.ROW_WISE or len(ranks) == topology.world_size:
        return topology.ranks_per_pod
    return int(np.unique(ranks // topology.ranks_per_pod, return_counts=True)[1].min())


def even_rows(rows: int, parts: int) -> Ints:
    """TorchRec's row split: equal blocks rounded up, so that the last ones may be short or empty."""
    block = -(-rows // parts)
    return np.clip(rows - block * np.arange(parts), 0, block)


def proportional_rows(rows: int, weights: ArrayLike) -> Ints:
    """Rounds by largest remainders, so that a run of ranks with equal weights has shards of at most two sizes."""
    remainder, whole = np.modf(rows * np.divide(weights, np.sum(weights, dtype=np.float64)))
    whole[np.argsort(-remainder, kind="stable")[: rows - int(whole.sum())]] += 1
    return whole.astype(np.int64)


def column_widths(dim: int, pieces: int) -> Ints:
    """Widths that are as equal as they can be, the wider first."""
    if pieces == 1 or dim % COLUMN_STEP:
        return np.full(pieces, dim // pieces)
    steps, wider = divmod(dim // COLUMN_STEP, pieces)
    return COLUMN_STEP * (steps + (np.arange(pieces) < wider))


def narrower_width(dim: int, widths: Iterable[int]) -> int | None:
    """The `Split.width` that cuts `dim` into these widths, if one does."""
    width = min(distinct := set(widths))
    return width if distinct == set(column_widths(dim, max(dim // width, 1)).tolist()) else None


def make_shards(
    table: Table, sharding_type: ShardingType, topology: Topology, first_ranks: Sequence[int] | Ints = (0,)
) -> Shards:
    """Splits a table into pieces, one for each of `first_ranks`, which is where that piece starts."""
    span = span_of(sharding_type, topology)
    widths = column_widths(table.dim, len(first_ranks))[:, None]
    shards = np.empty((len(first_ranks), span, 5), np.int64)
    shards[..., 0] = np.add.outer(first_ranks, np.arange(span))
    shards[..., 1], shards[..., 3] = 0, table.rows
    shards[..., 2], shards[..., 4] = np.cumsum(widths, axis=0) - widths, widths
    if sharding_type.splits_rows:
        rows = even_rows(table.rows, span)
        shards[..., 1], shards[..., 3] = np.cumsum(rows) - rows, rows
    return Shards(shards.reshape(-1, 5))


def row_shards(table: Table, ranks: Sequence[int] | Ints, rows: Sequence[int] | Ints) -> Shards:
    """A row-wise split with `rows[i]` rows on `ranks[i]`."""
    zeros = np.zeros(len(ranks), np.int64)
    return Shards(np.column_stack([ranks, np.cumsum(rows) - rows, zeros, rows, zeros + table.dim]))


def is_uneven(job: Job, placement: Placement) -> bool:
    """Whether this is a row-wise split other than TorchRec's: sized to memory, or over only some ranks."""
    if placement.sharding_type is not ShardingType.ROW_WISE:
        return False
    even = even_rows(job.table(placement.table).rows, job.replica.world_size)
    return not np.array_equal(placement.shards.rows, even)
