"""Has an enumerator cost sharding options, without the repeats that make TorchRec's planner slow."""

import copy
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from torchrec.distributed.planner import shard_estimators
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.estimator.config import EmbeddingPerfEstimatorConfig
from torchrec.distributed.planner.estimator.estimator import EmbeddingPerfEstimator
from torchrec.distributed.planner.types import Enumerator, Perf, ShardingOption, Storage

from optplan.torchrec.reading.model_tables import ModelTable, is_standard
from optplan.torchrec.reading.optimizers import optimizer_of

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
    """Equal for two tables only if they have the same options, and the enumerator gives them the same costs."""
    if not (is_standard(enumerator) and has_stock_estimators(enumerator)) or table.has_buckets:
        return table.name
    option = table.options[0]
    given = [(reader._constraints or {}).get(option.name) for reader in (enumerator, *enumerator._estimators)]
    return (
        (option.path, option.tensor.shape, option.tensor.dtype, option.has_feature_processor, *option.input_lengths),
        (optimizer_of(table), *getattr(option.tensor, "_optimizer_classes", ())),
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
