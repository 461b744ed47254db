"""How long a shard takes: as calibrated, or else by the formulas of TorchRec 1.8.0's default estimator."""

from dataclasses import replace

import numpy as np

from optplan.models.common.arrays import Floats
from optplan.models.common.enums import ComputeKernel, Device, ShardingType
from optplan.models.common.errors import InvalidInput
from optplan.models.costs.cache import has_miss_curve
from optplan.models.costs.calibrated_model import calibrated_times, collective_units, holder_units, shared_units
from optplan.models.costs.prefetch import prefetch_seconds
from optplan.models.costs.shard_batch import ID_BYTES, ShardBatch
from optplan.models.inputs.calibration import Calibration
from optplan.models.inputs.job import Job
from optplan.models.step.perf_models import COMPONENTS, PerfModel, ShardTimes

_BACKWARD_OVER_FORWARD = 2.0
_WEIGHT_GRADIENT_OVER_FORWARD = 1.1
_GRADIENT_COPY_PASSES = 2.455
_DENSE_OPTIMIZER_PASSES = 9.22
_MANAGED_MEMORY_SLOWDOWN = 10
_NARROWEST_READ = 32


def shard_times(batch: ShardBatch) -> ShardTimes:
    """What each shard costs the rank that holds it."""
    calibration = batch.job.topology.calibration
    return _stock_times(batch) if calibration is None else _measured_times(batch, calibration)


def shared_phase_times(batch: ShardBatch) -> dict[str, Floats]:
    """What each shard adds to each phase on every rank, wherever it is. TorchRec charges nothing."""
    job = batch.job
    if (calibration := job.topology.calibration) is None:
        return {}
    times = calibrated_times(calibration, job, batch.module, batch.sharding_type, shared_units(batch))
    return phase_times(job.perf_model, times)


def fixed_times(job: Job, module: str, sharding_type: ShardingType) -> ShardTimes:
    """What every rank pays once if any table of this module has this sharding type. TorchRec charges nothing."""
    if (calibration := job.topology.calibration) is not None:
        return calibrated_times(calibration, job, module, sharding_type, collective_units())
    return ShardTimes(module, sharding_type, **{component: np.zeros(1) for component in COMPONENTS})


def phase_times(model: PerfModel, times: ShardTimes) -> dict[str, Floats]:
    """Applies a perf model, which may be a user's, and leaves out the phases that it adds nothing to."""
    phases = {}
    for name, given in model.phases(times).items():
        try:
            values = np.broadcast_to(np.asarray(given, dtype=np.float64), times.fwd_compute.shape)
        except (TypeError, ValueError):
            raise InvalidInput(f"perf model {model.name}: phase {name!r} needs one number for each shard") from None
        if not (np.isfinite(values) & (values >= 0)).all():
            raise InvalidInput(f"perf model {model.name}: phase {name!r} has a negative or non-finite time")
        if values.any():
            phases[str(name)] = values
    return phases


def kernel_bandwidth(batch: ShardBatch) -> float | Floats:
    """Bytes per second. Where a profile prices its misses as `prefetch`, a cached kernel finds every row cached."""
    topology = batch.job.topology
    fast = topology.hbm_bandwidth if topology.device is Device.CUDA else topology.ddr_bandwidth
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


def _measured_times(batch: ShardBatch, calibration: Calibration) -> ShardTimes:
    units = holder_units(batch, calibration.cache, calibration.widest_in_loop)
    times = calibrated_times(calibration, batch.job, batch.module, batch.sharding_type, units)
    if not batch.kernel.is_offloaded:
        return times
    # A calibration times rows in fast memory, so the stock model says what offloading them adds.
    offloaded, resident = _stock_times(batch), _stock_times(replace(batch, kernel=ComputeKernel.FUSED))
    return replace(
        times,
        prefetch=offloaded.prefetch,
        fwd_compute=times.fwd_compute + np.maximum(offloaded.fwd_compute - resident.fwd_compute, 0),
        bwd_compute=times.bwd_compute + np.maximum(offloaded.bwd_compute - resident.bwd_compute, 0),
    )


def _stock_times(batch: ShardBatch) -> ShardTimes:
    forward = _forward_bytes(batch) / kernel_bandwidth(batch)
    backward = forward * (_BACKWARD_OVER_FORWARD + _WEIGHT_GRADIENT_OVER_FORWARD * batch.tables.weighted)
    forward_comms, backward_comms = _comms_seconds(batch)
    nothing = np.zeros_like(forward)
    times = ShardTimes(
        batch.module,
        batch.sharding_type,
        input_dist=nothing,
        prefetch=1000 * prefetch_seconds(batch),
        fwd_compute=1000 * forward,
        fwd_comms=1000 * forward_comms,
        bwd_comms=1000 * backward_comms,
        bwd_compute=1000 * backward,
    )
    return replace(times, bwd_comms=nothing, bwd_compute=nothing) if batch.job.inference else times


def _output_bytes(batch: ShardBatch) -> Floats:
    return batch.outputs * batch.shards.width * batch.output_element_bytes


def _forward_bytes(batch: ShardBatch) -> Floats:
    ids, width = batch.ids, batch.shards.width
    id_bytes = np.ceil(ids * ID_BYTES) * (1 + batch.tables.weighted)
    if batch.sharding_type.splits_rows or batch.sharding_type is ShardingType.DATA_PARALLEL:
        return id_bytes + ids * width * batch.tables.element_bytes + _output_bytes(batch)
    row_bytes = np.maximum(width, _NARROWEST_READ) * batch.tables.element_bytes
    idle_threads_penalty = np.select([width >= 128, width >= 64], [1.0, 1.15], 1.75)
    return (id_bytes + ids * row_bytes + _output_bytes(batch)) * idle_threads_penalty


def _comms_seconds(batch: ShardBatch) -> tuple[Floats, Floats]:
    topology = batch.job.topology
    if batch.sharding_type is ShardingType.DATA_PARALLEL:
        return np.zeros(len(batch.shards.rows)), _all_reduce_seconds(batch)
    payload = _output_bytes(batch)
    peers = topology.ranks_per_pod if batch.sharding_type.fills_host else topology.world_size
    within_host = peers <= topology.local_world_size
    exchange = payload / (topology.intra_host_bandwidth if within_host else topology.inter_host_bandwidth)
    if not batch.sharding_type.splits_rows:
        return exchange, exchange
    if (pods := topology.world_size // peers) > 1:
        exchange = exchange + payload * pods / topology.world_size / topology.inter_host_bandwidth
    return exchange, exchange + payload * _GRADIENT_COPY_PASSES / kernel_bandwidth(batch)


def _all_reduce_seconds(batch: ShardBatch) -> Floats:
    """Averaging a replica's gradient, and applying the optimizer to all of it."""
    topology = batch.job.topology
    hosts = topology.world_size // topology.local_world_size
    passes = {1: 1.0, 2: 1.5}.get(hosts, 3.0)
    size = batch.shards.rows * batch.tables.element_bytes * batch.shards.width
    exchange = size * passes / (topology.inter_host_bandwidth * topology.local_world_size)
    return exchange + size * _DENSE_OPTIMIZER_PASSES / kernel_bandwidth(batch)
