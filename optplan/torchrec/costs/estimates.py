"""Has an enumerator cost sharding options, without the repeats that make TorchRec's planner slow."""

import copy
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torchrec.distributed.planner import shard_estimators
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.estimator.config import EmbeddingPerfEstimatorConfig
from torchrec.distributed.planner.estimator.estimator import EmbeddingPerfEstimator
from torchrec.distributed.planner.types import Enumerator, Perf, ShardingOption, Storage

from optplan.models.common.arrays import Floats
from optplan.models.common.enums import ComputeKernel, Memory
from optplan.models.common.errors import InvalidInput
from optplan.models.inputs.constraints import DEFAULT_CACHE_LOAD_FACTOR
from optplan.models.inputs.job import Job
from optplan.torchrec.reading.model_tables import ModelTable, is_standard, nearest_kernel

TIMES = ("prefetch", "fwd_compute", "fwd_comms", "bwd_comms", "bwd_compute")  # TorchRec's path has no input dist
_STOCK_ESTIMATORS = (shard_estimators.EmbeddingPerfEstimator, shard_estimators.EmbeddingStorageEstimator)


def has_stock_estimators(enumerator: Enumerator) -> bool:
    """Whether TorchRec's own formulas give the costs. Then an option's shards of one size cost the same."""
    if getattr(enumerator.populate_estimates, "__func__", None) is not EmbeddingEnumerator.populate_estimates:
        return False
    return all(
        type(estimator) in _STOCK_ESTIMATORS
        or (type(estimator) is EmbeddingPerfEstimator and type(estimator.config) is EmbeddingPerfEstimatorConfig)
        for estimator in enumerator._estimators
    )


def cost_key(enumerator: Enumerator, table: ModelTable) -> Hashable:
    """Returns a key that is equal for two tables only if they have the same options, at the same costs."""
    if (
        not (is_standard(enumerator) and has_stock_estimators(enumerator))
        or table.has_buckets
        or table.id_map_bytes
        or table.cache_statistics
    ):
        return table.name
    option = table.options[0]
    given = [(reader._constraints or {}).get(option.name) for reader in (enumerator, *enumerator._estimators)]
    return (
        (option.path, option.tensor.shape, option.tensor.dtype, option.has_feature_processor, *option.input_lengths),
        (table.optimizer, table.column_width, *getattr(option.tensor, "_optimizer_classes", ())),
        tuple((option.sharding_type, option.compute_kernel) for option in table.options),
        tuple(repr(constraints and replace(constraints, feature_names=None)) for constraints in given),
    )


def estimate(enumerator: Enumerator, options: Sequence[ShardingOption]) -> None:
    """Sets every shard's `perf` and `storage`."""
    if not has_stock_estimators(enumerator):
        enumerator.populate_estimates(list(options))
        return
    samples = [copy.copy(option) for option in options]
    for sample in samples:
        sample.shards = list({tuple(shard.size): shard for shard in sample.shards}.values())
    for estimator in enumerator._estimators:
        _quickened(estimator).estimate(samples, sharder_data_map=enumerator._sharder_data_map)
    for option, sample in zip(options, samples, strict=True):
        option.is_weighted = sample.is_weighted
        costed = {tuple(shard.size): shard for shard in sample.shards}
        for shard in option.shards:
            if (twin := costed[tuple(shard.size)]) is not shard:
                shard.perf, shard.storage = Perf(**vars(twin.perf)), Storage(**vars(twin.storage))


def shard_costs(job: Job, table: ModelTable, option: ShardingOption) -> Floats:
    """Returns a row for each shard of an estimated option: its `TIMES`, and then its bytes in each memory."""
    homes, rows = _homes_of_state(job, table, option), []
    for shard in option.shards:
        perf, storage = shard.perf, shard.storage
        if perf is None or storage is None:
            raise InvalidInput(f"table {table.name!r}: the enumerator must estimate both perf and storage")
        state = table.optimizer.uncounted_bytes(option.tensor, *shard.size)
        id_map = {job.topology.fast_memory: int(table.id_map_bytes * shard.size[0])}
        used = [
            getattr(storage, memory) + int(state * homes.get(memory, 0)) + id_map.get(memory, 0) for memory in Memory
        ]
        rows.append([perf.prefetch_compute, perf.fwd_compute, perf.fwd_comms, perf.bwd_comms, perf.bwd_compute, *used])
    # Solvers take pieces to be alike. If a user's estimator tells them apart, each counts as the dearest.
    pieces = len({shard.offset[1] for shard in option.shards})
    return np.tile(np.array(rows, np.float64).reshape(pieces, -1, len(rows[0])).max(axis=0), (pieces, 1))


def _homes_of_state(job: Job, table: ModelTable, option: ShardingOption) -> dict[Memory, float]:
    """The part of a shard's fused optimizer state that is in each memory."""
    match nearest_kernel(option.compute_kernel) if not (job.inference or table.is_virtual) else None:
        case ComputeKernel.FUSED:
            return {job.topology.fast_memory: 1}
        case ComputeKernel.FUSED_UVM:
            return {Memory.DDR: 1}
        case ComputeKernel.FUSED_UVM_CACHING:
            return {
                Memory.DDR: 1,
                Memory.HBM: option.cache_load_factor or table.cache_load_factor or DEFAULT_CACHE_LOAD_FACTOR,
            }
        case ComputeKernel.KEY_VALUE if option.compute_kernel == ComputeKernel.KEY_VALUE:
            return {Memory.SSD: 1}
    return {}


class _QuickConfig(EmbeddingPerfEstimatorConfig):
    """The estimator searches `dir(config)` for overrides 15 times a shard, and the default class has none."""

    def __dir__(self) -> list[str]:
        return list(vars(self))


def _quickened(estimator: Any) -> Any:
    if isinstance(estimator, shard_estimators.EmbeddingStorageEstimator):
        return estimator
    estimator = copy.copy(getattr(estimator, "_estimator", estimator))
    estimator._config = copy.copy(estimator.config)
    estimator._config.__class__ = _QuickConfig
    return estimator
