"""How long it takes to bring a step's rows into a cache."""

import numpy as np

from optplan.models.common.arrays import Floats
from optplan.models.common.enums import ComputeKernel, Device
from optplan.models.costs.cache import WAYS, distinct_rows, has_miss_curve, missed_rows
from optplan.models.costs.memory import CACHE_TAG_BYTES, fetched_bytes_per_row
from optplan.models.costs.shard_batch import ID_BYTES, ShardBatch

_TRANSFERS_PER_MISS = 2  # training changes every row that it fetches, so each miss also writes one back
_PASSES_OVER_IDS = 3  # read them, number the distinct ones, and write where each row is


def prefetch_seconds(batch: ShardBatch) -> Floats:
    """The time to search the cache and move the rows that miss. It is zero without a cache or a miss curve."""
    profiled = has_miss_curve(batch)
    if not profiled.any():
        return np.zeros(len(profiled))
    return fetch_seconds(batch, distinct_rows(batch), missed_rows(batch) * fetched_bytes_per_row(batch)) * profiled


def fetch_seconds(batch: ShardBatch, distinct: Floats, missed_bytes: Floats) -> Floats:
    """The time to look for the distinct rows in the cache, and to swap these bytes."""
    topology = batch.job.replica
    on_gpu = topology.device is Device.CUDA
    if batch.kernel is ComputeKernel.KEY_VALUE:  # its index is on the host
        search, link = topology.ddr_bandwidth, topology.ssd_bandwidth
        link = min(link, topology.host_link_bandwidth) if on_gpu else link
    else:
        search, link = topology.hbm_bandwidth, topology.host_link_bandwidth
    searched = batch.ids * ID_BYTES * _PASSES_OVER_IDS + distinct * WAYS[batch.kernel] * CACHE_TAG_BYTES
    return searched / search + missed_bytes * _TRANSFERS_PER_MISS / link


def moved_bytes(batch: ShardBatch) -> Floats:
    return missed_rows(batch) * fetched_bytes_per_row(batch) * _TRANSFERS_PER_MISS
