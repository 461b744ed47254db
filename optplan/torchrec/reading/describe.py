"""A TorchRec model and its planner's arguments as a `Job`, and whether our own cost model covers them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torchrec import EmbeddingBagCollection, EmbeddingCollection
from torchrec.distributed.planner import Topology as TorchRecTopology
from torchrec.distributed.planner import constants
from torchrec.distributed.planner.types import BasicCommsBandwidths
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

from optplan.models.common.enums import Exchange, Memory, Runtime, ShardingType
from optplan.models.inputs.constraints import Constraints
from optplan.models.inputs.job import Job
from optplan.models.inputs.profile import Profile, TableProfile
from optplan.models.inputs.topology import Topology
from optplan.torchrec.reading.model_tables import ModelTable, nearest_kernel
from optplan.torchrec.reading.sharders import deduplicates

_MODELLED_MODULES = (EmbeddingBagCollection, EmbeddingCollection, FeatureProcessedEmbeddingBagCollection)
_MODELLED_KERNELS = {"dense", "fused", "fused_uvm", "fused_uvm_caching"}


def describe_job(
    tables: Sequence[ModelTable],
    topology: Topology,
    profile: Profile | None = None,
    ranks: Mapping[str, range] | None = None,
    **job_options: Any,
) -> Job:
    """Returns the job of ours that is nearest to these tables. It is the same job only where `is_modelled`."""
    with_curves = {table.name for table in (profile.tables if profile else ()) if table.miss_curves}
    return Job(
        topology,
        [table.table for table in tables],
        batch_size=tables[0].options[0].batch_size,
        optimizer=Counter(sorted(table.optimizer.nearest for table in tables)).most_common(1)[0][0],
        constraints={t.name: _constraints(t, t.name in with_curves, (ranks or {}).get(t.name)) for t in tables},
        inference=any(table.is_quantised for table in tables),
        profile=profile,
        runtime=Runtime.TORCHREC,
        **job_options,
    )


def is_modelled(tables: Sequence[ModelTable], job: Job) -> bool:
    """Whether the job's own candidates are those that TorchRec can run, and need no less memory than it estimates."""
    optimizers = {table.optimizer for table in tables}
    return (
        not any(
            isinstance(getattr(job.replica, memory), tuple) for memory in Memory
        )  # we would size row shards to match
        and all(_is_modelled_table(table, job.profile_of(table.name)) for table in tables)
        and len(optimizers) == 1
        and optimizers.pop().is_ours
    )


def own_formulas(topology: TorchRecTopology) -> str | None:
    """Names what in a topology only TorchRec's formulas read, if there is any."""
    if topology.compute_device not in ("cuda", "cpu"):
        return f"the {topology.compute_device} device"
    if type(topology.comms_bandwidths) is not BasicCommsBandwidths:
        return "the topology's own comms_bandwidths"
    multipliers = topology.bwd_compute_multiplier, topology.weighted_feature_bwd_compute_multiplier
    defaults = constants.BWD_COMPUTE_MULTIPLIER, constants.WEIGHTED_FEATURE_BWD_COMPUTE_MULTIPLIER
    return None if multipliers == defaults else "the topology's compute multipliers"


def _constraints(table: ModelTable, has_miss_curve: bool, ranks: range | None) -> Constraints:
    """They list all that the sharder offers, so only the user's own constraints say what was asked for."""
    given = table.constraints
    cuts = bool(given.min_partition) or any(ShardingType(kind).splits_columns for kind in given.sharding_types or ())
    offloads = any(nearest_kernel(kernel).is_offloaded for kernel in given.compute_kernels or ())
    exchanges = tuple(Exchange) if deduplicates(table) else Exchange.OUTPUTS if has_miss_curve else None
    return Constraints(
        sharding_types={option.sharding_type for option in table.options},
        compute_kernels=map(nearest_kernel, table.kernels),
        min_partition=table.column_width or table.constraints.min_partition or None,
        cache_load_factor=None if table.cache_statistics else table.cache_load_factor,
        ranks=ranks,
        exchanges=exchanges,
        prefer_whole_columns=bool(table.optimizer.per_row) and not cuts,
        prefer_fast_memory=not offloads,
    )


def _is_modelled_table(table: ModelTable, profile: TableProfile | None) -> bool:
    # Where a table may not be fused, we would try a cache of every row, which TorchRec refuses.
    may_fill_cache = (
        profile and profile.miss_curves and table.kernels & {"fused", "fused_uvm_caching"} == {"fused_uvm_caching"}
    )
    return (
        type(table.module) in _MODELLED_MODULES
        and table.has_every_pair
        and table.column_width in (None, table.table.dim)
        and table.kernels <= _MODELLED_KERNELS
        and table.options[0].tensor.dtype in (torch.float32, torch.float16)
        and not (table.cache_statistics or table.has_buckets or deduplicates(table) or may_fill_cache)
    )
