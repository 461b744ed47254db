"""The default cost model: what GPUs, their links and FBGEMM's kernels take, as fitted to published timings.

docs/reference/costs.md gives each constant's source and error, and `benchmarks/fit_hardware.py` fits them.
"""

from collections.abc import Mapping

import numpy as np

from optplan.models.common.arrays import Floats
from optplan.models.common.enums import ComputeKernel, ShardingType
from optplan.models.costs import collectives, wire
from optplan.models.costs.cache import expected_distinct_rows, has_miss_curve, missed_rows
from optplan.models.costs.cost_model import CostModel, Setup
from optplan.models.costs.id_map import map_seconds
from optplan.models.costs.memory import fetched_bytes_per_row, optimizer_bytes_per_row, weight_bytes_per_row
from optplan.models.costs.prefetch import fetch_seconds
from optplan.models.costs.runtimes import runtime_of
from optplan.models.costs.shard_batch import ShardBatch
from optplan.models.costs.torchrec_model import DENSE_OPTIMIZER_PASSES, GRADIENT_COPY_PASSES
from optplan.models.inputs.job import Job
from optplan.models.step.perf_models import ShardTimes

TBE_FORWARD_US, TBE_BACKWARD_US = 14.0, 106.0
SORT_US = 70.0  # of the latter

# Each of these is the bytes that fast memory could move, at its peak, in the time of one unit of work.
CHECK_PER_BAG, CHECK_PER_ID = 517.0, 17.0
LOOKUP_PER_COLUMN, LOOKUP_PER_WARP, LOOKUP_PER_OUTPUT_BYTE = 1.46, 146.0, 1.47
SORT_PER_ID = 257.0
GRADIENT_PER_WARP, WEIGHT_GRADIENT_PER_COLUMN = 733.0, 6.6
UPDATE_PER_BYTE = 2.22
_CROSSINGS = 2  # a row and its state are read and written
CACHE_UPKEEP_PER_ID = 9630.0

_NARROWEST_READ, _WARP_COLUMNS = 32, 128
_NARROWEST_MANAGED_ROW = 512  # bytes; no timing shows that a narrower row crosses the host link any sooner


class HardwareModel(CostModel):
    tries_distinct_rows = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._runtime = runtime_of(job)
        self.merges_collectives = self._runtime.merges_collectives

    def shard_times(self, batch: ShardBatch) -> ShardTimes:
        topology = self.job.replica
        link_forward, link_backward = _host_link_seconds(batch)
        # Without a profile the misses are a guess. They are then paid in the step, so that no cache looks free.
        misses, is_prefetched = _miss_seconds(batch), has_miss_curve(batch)
        caching = _upkeep_seconds(batch) + np.where(is_prefetched, 0.0, misses)
        per_byte = sum(collective.per_byte for collective in self._collectives(batch).values())
        sent = wire.output_bytes(batch)
        pass_over_sums = sent * batch.sends_sums / topology.fast_bandwidth
        return self._times(
            batch,
            None,
            input_dist=self._runtime.input_bytes(batch) * collectives.all_to_all(topology).per_byte,
            prefetch=np.where(is_prefetched, misses, 0.0),
            fwd_compute=lookup_seconds(batch) + link_forward + caching + map_seconds(batch),
            fwd_comms=sent * per_byte + pass_over_sums * self._runtime.adds_sums_itself,
            bwd_comms=(sent + wire.all_reduced_bytes(batch)) * per_byte + pass_over_sums * GRADIENT_COPY_PASSES,
            bwd_compute=gradient_seconds(batch) + _update_seconds(batch) + link_backward,
        )

    def fixed_times(self, batch: ShardBatch) -> Mapping[Setup, ShardTimes]:
        is_sharded = batch.sharding_type is not ShardingType.DATA_PARALLEL
        setups = {
            setup: self._times(batch, 1, fwd_comms=latency * is_sharded, bwd_comms=latency)
            for setup, (latency, _) in self._collectives(batch).items()
        }
        tbe = self._times(batch, 1, fwd_compute=TBE_FORWARD_US / 1e6, bwd_compute=TBE_BACKWARD_US / 1e6)
        setups[self._runtime.lookup(batch)] = tbe
        if is_sharded:
            ids, calls = self._runtime.id_exchanges(batch)
            setups[ids] = self._times(batch, 1, input_dist=calls * collectives.all_to_all(self.job.replica).latency)
        return setups

    def _collectives(self, batch: ShardBatch) -> Mapping[Setup, collectives.Seconds]:
        if batch.sharding_type is not ShardingType.DATA_PARALLEL:
            return self._runtime.exchanges(batch)
        topology = self.job.replica
        all_reduce = collectives.all_reduce(topology, topology.world_size, topology.ranks_per_pod)
        return {(*self._runtime.scope(batch), "all-reduce"): all_reduce}

    def _times(self, batch: ShardBatch, shape: int | None, **seconds: Floats | float) -> ShardTimes:
        if self.job.inference:
            seconds |= {"bwd_comms": 0, "bwd_compute": 0}
        return batch.times(shape, **{component: 1000 * each for component, each in seconds.items()})


def lookup_seconds(batch: ShardBatch) -> Floats:
    """The time to check the ids, read their rows from fast memory and write the outputs."""
    width = batch.padded_width
    columns = np.maximum(width, _NARROWEST_READ)
    if batch.kernel is ComputeKernel.QUANT:  # its kernel reads packed rows
        columns = np.maximum(width * batch.tables.element_bytes / 4, _NARROWEST_READ)
    per_id = CHECK_PER_ID + LOOKUP_PER_COLUMN * columns + LOOKUP_PER_WARP * np.maximum(columns / _WARP_COLUMNS, 1)
    outputs = LOOKUP_PER_OUTPUT_BYTE * batch.vectors * width * wire.FP32_BYTES
    checks = CHECK_PER_BAG * batch.tables.bags * batch.senders * batch.tables.pooled
    return (batch.ids * per_id + outputs + checks) / batch.job.replica.fast_bandwidth


def gradient_seconds(batch: ShardBatch) -> Floats:
    """The time to sort the ids and add up each row's gradient. Every column shard repeats the sort."""
    width = batch.padded_width
    per_id = SORT_PER_ID + GRADIENT_PER_WARP * np.maximum(width / _WARP_COLUMNS, 1)
    per_id += WEIGHT_GRADIENT_PER_COLUMN * np.maximum(width, _NARROWEST_READ) * batch.tables.weighted
    return batch.ids * per_id / batch.job.replica.fast_bandwidth


def _update_seconds(batch: ShardBatch) -> Floats:
    """A fused kernel updates the rows that were used. A data-parallel table updates every row, at half the speed."""
    if batch.kernel is ComputeKernel.DENSE:
        moved = 2 * DENSE_OPTIMIZER_PASSES * batch.shards.rows * weight_bytes_per_row(batch)
    else:
        row_bytes = weight_bytes_per_row(batch) + optimizer_bytes_per_row(batch)
        moved = UPDATE_PER_BYTE * expected_distinct_rows(batch) * row_bytes
    return moved / batch.job.replica.fast_bandwidth


def _host_link_seconds(batch: ShardBatch) -> tuple[Floats | float, Floats | float]:
    """What managed memory adds to forward and to backward. FBGEMM caches weights, but never their optimizer state."""
    if not batch.kernel.is_managed:
        return 0.0, 0.0
    link, cached = batch.job.replica.host_link_bandwidth, weight_bytes_per_row(batch) * batch.kernel.is_cached
    padding = np.maximum(_NARROWEST_MANAGED_ROW - weight_bytes_per_row(batch), 0) * (not batch.kernel.is_cached)
    read = batch.ids * (weight_bytes_per_row(batch) + padding - cached)
    updated = _CROSSINGS * expected_distinct_rows(batch) * (fetched_bytes_per_row(batch) + padding - cached)
    return read / link, updated / link


def _upkeep_seconds(batch: ShardBatch) -> Floats:
    """A cache sorts the ids, and finds and ages their slots. That takes the device's time, even if it is prefetched."""
    return CACHE_UPKEEP_PER_ID * batch.ids * batch.kernel.is_cached / batch.job.replica.fast_bandwidth


def _miss_seconds(batch: ShardBatch) -> Floats | float:
    """Without a profile, ids are uniform, so a cache misses in proportion to the rows that it lacks."""
    if not batch.kernel.is_cached:
        return 0.0
    distinct = expected_distinct_rows(batch)
    misses = np.where(has_miss_curve(batch), missed_rows(batch), distinct * (1 - batch.shards.cache_load_factor))
    row_bytes = weight_bytes_per_row(batch) if batch.kernel.is_managed else fetched_bytes_per_row(batch)
    return fetch_seconds(batch, distinct, misses * row_bytes)
