"""The default cost model: what GPUs, their links and FBGEMM's kernels take, as fitted to published timings.

docs/cost-model.md gives each constant's source and error, and `benchmarks/fit_hardware.py` fits them.
"""

from collections.abc import Mapping

import numpy as np

from optplan.models.common.arrays import Floats
from optplan.models.common.enums import ComputeKernel, ShardingType
from optplan.models.costs import collectives, wire
from optplan.models.costs.cache import expected_distinct_rows, has_miss_curve, missed_rows
from optplan.models.costs.cost_model import CostModel, Setup
from optplan.models.costs.memory import fetched_bytes_per_row, optimizer_bytes_per_row, weight_bytes_per_row
from optplan.models.costs.prefetch import fetch_seconds
from optplan.models.costs.shard_batch import ShardBatch
from optplan.models.costs.torchrec_model import DENSE_OPTIMIZER_PASSES, GRADIENT_COPY_PASSES
from optplan.models.step.perf_models import ShardTimes

TBE_FORWARD_US, TBE_BACKWARD_US = 14.0, 106.0

# Each of these is the bytes that fast memory could move, at its peak, in the time of one unit of work.
CHECK_PER_BAG, CHECK_PER_ID = 516.0, 17.0
LOOKUP_PER_COLUMN, LOOKUP_PER_WARP, LOOKUP_PER_OUTPUT_BYTE = 1.45, 146.0, 1.58
SORT_PER_ID = 255.0
GRADIENT_PER_WARP, WEIGHT_GRADIENT_PER_COLUMN = 728.0, 6.6
UPDATE_PER_BYTE = 2.0  # a row and its state are read and written

_NARROWEST_READ, _WARP_COLUMNS = 32, 128
_ID_EXCHANGES = 2  # one for the sizes, and one for the ids


class HardwareModel(CostModel):
    tries_distinct_rows = True

    def shard_times(self, batch: ShardBatch) -> ShardTimes:
        link_forward, link_backward = _host_link_seconds(batch)
        # Without a profile the misses are a guess. They are then paid in the step, so that no cache looks free.
        misses, is_prefetched = _miss_seconds(batch), has_miss_curve(batch)
        return self._times(
            batch,
            None,
            input_dist=wire.input_bytes(batch) * collectives.all_to_all(self.job.replica).per_byte,
            prefetch=np.where(is_prefetched, misses, 0.0),
            fwd_compute=lookup_seconds(batch) + link_forward + np.where(is_prefetched, 0.0, misses),
            fwd_comms=wire.output_bytes(batch) * self._collective(batch).per_byte,
            bwd_comms=self._backward_comms(batch),
            bwd_compute=gradient_seconds(batch) + _update_seconds(batch) + link_backward,
        )

    def fixed_times(self, batch: ShardBatch) -> Mapping[Setup, ShardTimes]:
        latency, is_sharded = self._collective(batch).latency, batch.sharding_type is not ShardingType.DATA_PARALLEL
        tbe = self._times(batch, 1, fwd_compute=TBE_FORWARD_US / 1e6, bwd_compute=TBE_BACKWARD_US / 1e6)
        setups: dict[Setup, ShardTimes] = {
            (*batch.collective, "sums" if batch.sends_sums else "vectors"): self._times(
                batch, 1, fwd_comms=latency * is_sharded, bwd_comms=latency
            ),
            (*batch.collective, batch.kernel): tbe,
        }
        if is_sharded:
            ids = _ID_EXCHANGES * collectives.all_to_all(self.job.replica).latency
            setups["ids",] = self._times(batch, 1, input_dist=ids)
        return setups

    def _collective(self, batch: ShardBatch) -> collectives.Seconds:
        topology = self.job.replica
        if batch.sharding_type is ShardingType.DATA_PARALLEL:
            return collectives.all_reduce(topology, topology.world_size, topology.ranks_per_pod)
        return collectives.reduce_scatter(topology) if batch.sends_sums else collectives.all_to_all(topology)

    def _backward_comms(self, batch: ShardBatch) -> Floats:
        sent = wire.output_bytes(batch) + wire.all_reduced_bytes(batch)
        copied = wire.output_bytes(batch) * GRADIENT_COPY_PASSES * batch.sends_sums
        return sent * self._collective(batch).per_byte + copied / self.job.replica.fast_bandwidth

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
    checks = CHECK_PER_BAG * batch.tables.bags * batch.senders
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
    read = batch.ids * (weight_bytes_per_row(batch) - cached)
    updated = UPDATE_PER_BYTE * expected_distinct_rows(batch) * (fetched_bytes_per_row(batch) - cached)
    return read / link, updated / link


def _miss_seconds(batch: ShardBatch) -> Floats | float:
    """Without a profile, ids are uniform, so a cache misses in proportion to the rows that it lacks."""
    if not batch.kernel.is_cached:
        return 0.0
    distinct = expected_distinct_rows(batch)
    misses = np.where(has_miss_curve(batch), missed_rows(batch), distinct * (1 - batch.shards.cache_load_factor))
    row_bytes = weight_bytes_per_row(batch) if batch.kernel.is_managed else fetched_bytes_per_row(batch)
    return fetch_seconds(batch, distinct, misses * row_bytes)
