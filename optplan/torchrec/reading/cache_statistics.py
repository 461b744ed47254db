"""Reads the `CacheStatistics` in tables' `CacheParams` as a profile, so that their caches can be sized."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from optplan.models.common.enums import ComputeKernel
from optplan.models.inputs.constraints import DEFAULT_CACHE_LOAD_FACTOR
from optplan.models.inputs.job import table_ids
from optplan.models.inputs.profile import MissCurve, Profile, TableProfile
from optplan.models.sharding.candidates import CACHE_LOAD_FACTORS
from optplan.torchrec.reading.model_tables import ModelTable

# TorchRec's proposer may pick any size, so these steps are finer than ours. It refuses a cache of every row.
_LOAD_FACTORS = tuple(sorted({*CACHE_LOAD_FACTORS, 0.125, 0.25, 0.35, 0.47, 0.65, 0.85, 0.92, 0.99}))


def load_factors(table: ModelTable, has_miss_curve: bool) -> tuple[float, ...]:
    """The sizes of cache to try. Beside statistics a given size is the least, as it is to TorchRec's proposer."""
    given = table.cache_load_factor
    if table.cache_statistics:
        return (given, *(factor for factor in _LOAD_FACTORS if factor > given)) if given else _LOAD_FACTORS
    return _LOAD_FACTORS if has_miss_curve and not given else (given or DEFAULT_CACHE_LOAD_FACTOR,)


def with_statistics(profile: Profile | None, tables: Sequence[ModelTable], world_size: int) -> Profile | None:
    """Adds the tables that have statistics to a profile, unless it has measured their misses."""
    known = dict(profile.by_name) if profile else {}
    for table in tables:
        if table.cache_statistics and not (table.name in known and known[table.name].miss_curves):
            known[table.name] = _profile_of(table, world_size)
    return Profile(known.values()) if known else profile


def with_promotion(table: ModelTable) -> ModelTable:
    """Lets a cached table move to HBM whatever its constraints say, as `EmbeddingOffloadScaleupProposer` does."""
    if not table.cache_statistics or ComputeKernel.FUSED in table.kernels:
        return table
    promoted = [copy.copy(each) for each in table.options if each.compute_kernel == ComputeKernel.FUSED_UVM_CACHING]
    for option in promoted:
        option.compute_kernel = ComputeKernel.FUSED.value
    return replace(
        table, options=sorted([*table.options, *promoted], key=lambda o: (o.sharding_type, o.compute_kernel))
    )


def _profile_of(table: ModelTable, world_size: int) -> TableProfile:
    """TorchRec's miss rate is a share of a step's distinct ids, and ours is a share of all of them."""
    statistics, described = table.cache_statistics, table.table
    distinct = float(statistics.expected_lookups)
    given = table_ids(described, table.options[0].batch_size) * world_size
    ids = max(given, distinct)
    factors = np.multiply(described.pooling_factors, ids / given if given else 1).tolist()
    sizes = np.unique(np.ceil(np.multiply((0, *load_factors(table, True)), described.rows)).clip(1, described.rows))
    rates = [float(statistics.expected_miss_rate(size / described.rows)) for size in sizes.tolist()]
    falling = np.minimum.accumulate(np.clip(rates, 0, 1)) * (distinct / ids if ids else 0)
    curve = MissCurve([0, *map(int, sizes)], [1.0, *falling.tolist()])
    pooling_factors = dict(zip(described.feature_names, factors, strict=True))
    return TableProfile(table.name, described.rows, pooling_factors=pooling_factors, miss_curves=[curve])
