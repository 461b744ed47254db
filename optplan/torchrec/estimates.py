"""Has an enumerator cost sharding options, without the repeats that make TorchRec's planner slow."""

import copy
from collections.abc import Sequence

from torchrec.distributed.planner import shard_estimators
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.estimator.config import EmbeddingPerfEstimatorConfig
from torchrec.distributed.planner.estimator.estimator import EmbeddingPerfEstimator
from torchrec.distributed.planner.types import Enumerator, ShardingOption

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


def estimate(enumerator: Enumerator, options: Sequence[ShardingOption]) -> None:
    """Sets every shard's `perf` and `storage`."""
    if not has_stock_estimators(enumerator):
        enumerator.populate_estimates(list(options))
        return
    samples = [copy.copy(option) for option in options]
    for sample in samples:
        sample.shards = list({tuple(shard.size): shard for shard in sample.shards}.values())
    enumerator.populate_estimates(samples)
    for option, sample in zip(options, samples, strict=True):
        option.is_weighted = sample.is_weighted
        costed = {tuple(shard.size): shard for shard in sample.shards}
        for shard in option.shards:
            twin = costed[tuple(shard.size)]
            shard.perf, shard.storage = copy.copy(twin.perf), copy.copy(twin.storage)
