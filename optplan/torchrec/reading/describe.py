"""A TorchRec model and its planner's arguments as a `Job`, and whether our own cost model covers them."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torchrec import EmbeddingBagCollection, EmbeddingCollection
from torchrec.distributed.planner import Topology as TorchRecTopology
from torchrec.distributed.planner import constants
from torchrec.distributed.planner.types import BasicCommsBandwidths
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

from optplan.models.common.enums import ComputeKernel
from optplan.models.inputs.constraints import Constraints
from optplan.models.inputs.job import Job
from optplan.models.inputs.topology import Topology
from optplan.torchrec.reading.model_tables import ModelTable, nearest_kernel

_MODELLED_MODULES = (EmbeddingBagCollection, EmbeddingCollection, FeatureProcessedEmbeddingBagCollection)
_MODELLED_KERNELS = {"dense", "fused", "fused_uvm", "fused_uvm_caching"}


def describe_job(tables: Sequence[ModelTable], topology: Topology, **job_options: Any) -> Job:
    """Returns the job of ours that is nearest to these tables. It is the same job only where `is_modelled`."""
    return Job(
        topology,
        [table.table for table in tables],
        batch_size=tables[0].options[0].batch_size,
        optimizer=Counter(sorted(table.optimizer.nearest for table in tables)).most_common(1)[0][0],
        constraints={table.name: _constraints(table) for table in tables},
        inference=any(table.table.dtype.is_integer or _is_quantised(table) for table in tables),
        **job_options,
    )


def is_modelled(tables: Sequence[ModelTable], reserved: TorchRecTopology, sharders: Sequence[Any]) -> bool:
    """Whether our model gives every option the times that TorchRec's default estimators do, and no less memory."""
    optimizers = {table.optimizer for table in tables}
    module_types = {type(table.options[0].module[1]) for table in tables}
    return (
        _is_modelled_topology(reserved)
        and all(map(_is_modelled_table, tables))
        and module_types.issubset(_MODELLED_MODULES)
        and not any(sharder.qcomm_codecs_registry for sharder in sharders if sharder.module_type in module_types)
        and len(optimizers) == 1
        and optimizers.pop().is_ours
    )


def _constraints(table: ModelTable) -> Constraints:
    return Constraints(
        sharding_types={option.sharding_type for option in table.options},
        compute_kernels=map(nearest_kernel, table.kernels),
        min_partition=table.column_width or table.constraints.min_partition or None,
        cache_load_factor=table.cache_load_factor,
    )


def _is_quantised(table: ModelTable) -> bool:
    return table.options[0].compute_kernel.startswith(ComputeKernel.QUANT)


def _is_modelled_topology(topology: TorchRecTopology) -> bool:
    return (
        topology.compute_device in ("cuda", "cpu")
        and len({device.storage for device in topology.devices}) == 1  # or we would size row shards to match
        and type(topology.comms_bandwidths) is BasicCommsBandwidths
        and topology.bwd_compute_multiplier == constants.BWD_COMPUTE_MULTIPLIER
        and topology.weighted_feature_bwd_compute_multiplier == constants.WEIGHTED_FEATURE_BWD_COMPUTE_MULTIPLIER
    )


def _is_modelled_table(table: ModelTable) -> bool:
    first, cache = table.options[0], table.options[0].cache_params
    return (
        table.has_every_pair
        and table.column_width in (None, table.table.dim)
        and table.kernels <= _MODELLED_KERNELS
        and first.tensor.dtype in (torch.float32, torch.float16)
        and first.output_dtype is None
        and not (cache and (cache.prefetch_pipeline or cache.stats))
        and not table.fused_params.get("prefetch_pipeline")
        and not table.has_buckets
    )
