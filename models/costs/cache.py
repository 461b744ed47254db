"""The size and the traffic of a cached shard. The runtime builds `key_value` caches of exactly these sizes."""

import numpy as np

from optplan.models.common.arrays import Flags, Floats
from optplan.models.common.enums import ComputeKernel
from optplan.models.costs.shard_batch import ShardBatch

WAYS = {ComputeKernel.FUSED_UVM_CACHING: 32, ComputeKernel.KEY_VALUE: 16}
BATCHES_IN_FLIGHT = 2  # this step's, and the prefetched one

_DISTINCT_ROWS_MARGIN = 1.25


def has_miss_curve(batch: ShardBatch) -> Flags:
    if batch.job.traffic is None or not batch.kernel.is_cached:
        return np.zeros(len(batch.shards.rows), bool)
    return batch.job.traffic.has_curves[batch.shards.table]


def cache_slots(batch: ShardBatch) -> Floats:
    return slots_for(batch.kernel, batch.shards.rows * batch.shards.cache_load_factor)


def slots_for(kernel: ComputeKernel, cached_rows: Floats | float) -> Floats:
    """Rounds a cache up to whole sets. A `key_value` cache that is smaller than a set is one short set."""
    ways, wanted = WAYS[kernel], np.ceil(cached_rows)
    is_short = (wanted < ways) & (kernel is ComputeKernel.KEY_VALUE)
    return np.where(is_short, wanted, np.ceil(wanted / ways) * ways)


def scratch_rows(batch: ShardBatch) -> Floats:
    """The rows of a scratch pad, which has room for every distinct row in flight to be a conflict miss."""
    distinct = np.where(has_miss_curve(batch), distinct_rows(batch) * _DISTINCT_ROWS_MARGIN, np.inf)
    uncached = np.maximum(batch.shards.rows - cache_slots(batch), 0)
    return np.minimum(BATCHES_IN_FLIGHT * np.ceil(np.minimum(batch.ids, distinct)), uncached)


def distinct_rows(batch: ShardBatch) -> Floats:
    """The rows that each shard uses in a step, or zero without a miss curve."""
    shards, traffic = batch.shards, batch.job.traffic
    if traffic is None:
        return np.zeros(len(shards.rows))
    return np.minimum(traffic.distinct_rows(shards.table, shards.first_row, shards.rows), batch.ids)


def expected_distinct_rows(batch: ShardBatch) -> Floats:
    """The distinct rows of a step: as profiled, or else as if ids were uniform."""
    rows, profiled = np.maximum(batch.shards.rows, 1), distinct_rows(batch)
    return np.where(profiled > 0, profiled, -rows * np.expm1(-batch.requested / rows))


def missed_rows(batch: ShardBatch) -> Floats:
    """The rows that each shard's cache fetches in a step, or zero without a miss curve."""
    shards, traffic = batch.shards, batch.job.traffic
    if traffic is None:
        return np.zeros(len(shards.rows))
    cache = cache_slots(batch), WAYS[batch.kernel]
    has_pad = batch.kernel is ComputeKernel.KEY_VALUE
    misses = traffic.misses(shards.table, shards.first_row, shards.rows, *cache, has_scratch_pad=has_pad)
    return np.minimum(misses, distinct_rows(batch))
