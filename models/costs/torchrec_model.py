"""The cost model of TorchRec 1.8.0's default estimator."""

import numpy as np

from optplan.models.common.arrays import Floats
from optplan.models.common.enums import ComputeKernel, ShardingType
from optplan.models.costs import wire
from optplan.models.costs.cache import has_miss_curve
from optplan.models.costs.cost_model import CostModel
from optplan.models.costs.memory import DENSE_GRADIENT_BYTES, ShardMemory, dense_gradient_bytes, shard_memory
from optplan.models.costs.prefetch import prefetch_seconds
from optplan.models.costs.shard_batch import ID_BYTES, ShardBatch
from optplan.models.step.perf_models import ShardTimes

_BACKWARD_OVER_FORWARD = 2.0
_WEIGHT_GRADIENT_OVER_FORWARD = 1.1
GRADIENT_COPY_PASSES = 2.455
DENSE_OPTIMIZER_PASSES = 9.22
_MANAGED_MEMORY_SLOWDOWN = 10
_NARROWEST_READ = 32


class TorchRecModel(CostModel):
    """It keeps TorchRec's own figures of time and memory, for comparison, whichever runtime the job has."""

    is_torchrecs = True

    def shard_times(self, batch: ShardBatch) -> ShardTimes:
        forward = _forward_bytes(batch) / _kernel_bandwidth(batch)
        forward_comms, backward_comms = _comms_seconds(batch)
        seconds = {"prefetch": prefetch_seconds(batch), "fwd_compute": forward, "fwd_comms": forward_comms}
        if not self.job.inference:
            passes = _BACKWARD_OVER_FORWARD + _WEIGHT_GRADIENT_OVER_FORWARD * batch.tables.weighted
            seconds |= {"bwd_comms": backward_comms, "bwd_compute": forward * passes}
        return batch.times(None, **{component: 1000 * each for component, each in seconds.items()})

    def memory(self, batch: ShardBatch) -> ShardMemory:
        buffers = np.ceil(batch.ids * ID_BYTES) + np.ceil(_column_bytes(batch) * batch.padded_width)
        gradient = np.minimum(dense_gradient_bytes(batch), DENSE_GRADIENT_BYTES)
        return shard_memory(batch, (buffers + gradient) * (batch.kernel is not ComputeKernel.QUANT))


def _kernel_bandwidth(batch: ShardBatch) -> float | Floats:
    """The bytes that a kernel reads in a second. Where `prefetch` pays for the misses, it finds every row cached."""
    topology = batch.job.replica
    fast = topology.fast_bandwidth
    match batch.kernel:
        case ComputeKernel.DENSE:
            return fast / 2
        case ComputeKernel.FUSED_UVM:
            return topology.host_link_bandwidth / _MANAGED_MEMORY_SLOWDOWN
        case ComputeKernel.FUSED_UVM_CACHING:
            cached = batch.shards.cache_load_factor
            stock = (cached * fast + (1 - cached) * topology.host_link_bandwidth) / _MANAGED_MEMORY_SLOWDOWN
            return np.where(has_miss_curve(batch), fast, stock)
        case ComputeKernel.KEY_VALUE:
            return np.where(has_miss_curve(batch), fast, topology.ssd_bandwidth)
    return fast


def _output_bytes(batch: ShardBatch) -> Floats:
    return _column_bytes(batch) * batch.shards.width


def _column_bytes(batch: ShardBatch) -> Floats:
    """The bytes of one column of a shard's outputs. TorchRec counts no empty bag, and uses the table's own type."""
    vectors = np.where(batch.tables.pooled, batch.tables.outputs * batch.senders, batch.ids)
    return vectors * np.maximum(batch.tables.element_bytes, 1.0)


def _forward_bytes(batch: ShardBatch) -> Floats:
    ids, width = batch.ids, batch.shards.width
    id_bytes = np.ceil(ids * ID_BYTES) * (1 + batch.tables.weighted)
    if batch.sharding_type.splits_rows or batch.sharding_type is ShardingType.DATA_PARALLEL:
        return id_bytes + ids * width * batch.tables.element_bytes + _output_bytes(batch)
    row_bytes = np.maximum(width, _NARROWEST_READ) * batch.tables.element_bytes
    idle_threads_penalty = np.select([width >= 128, width >= 64], [1.0, 1.15], 1.75)
    return (id_bytes + ids * row_bytes + _output_bytes(batch)) * idle_threads_penalty


def _comms_seconds(batch: ShardBatch) -> tuple[Floats, Floats]:
    topology = batch.job.replica
    if batch.sharding_type is ShardingType.DATA_PARALLEL:
        return np.zeros(len(batch.shards.rows)), _all_reduce_seconds(batch)
    payload = _output_bytes(batch)
    if batch.job.wire is not None:
        payload = payload * wire.vector_bytes(batch.job) / np.maximum(batch.tables.element_bytes, 1.0)
    peers = topology.ranks_per_pod if batch.sharding_type.fills_host else topology.world_size
    within_host = peers <= topology.local_world_size
    exchange = payload / (topology.intra_host_bandwidth if within_host else topology.inter_host_bandwidth)
    if not batch.sharding_type.splits_rows:
        return exchange, exchange
    if (pods := topology.world_size // peers) > 1:
        exchange = exchange + payload * pods / topology.world_size / topology.inter_host_bandwidth
    return exchange, exchange + payload * GRADIENT_COPY_PASSES / _kernel_bandwidth(batch)


def _all_reduce_seconds(batch: ShardBatch) -> Floats:
    """The time to average a data-parallel table's gradient, and to apply the optimizer to all of it."""
    topology = batch.job.replica
    hosts = topology.world_size // topology.local_world_size
    passes = {1: 1.0, 2: 1.5}.get(hosts, 3.0)
    size = batch.shards.rows * batch.tables.element_bytes * batch.shards.width
    exchange = size * passes / (topology.inter_host_bandwidth * topology.local_world_size)
    return exchange + size * DENSE_OPTIMIZER_PASSES / _kernel_bandwidth(batch)
