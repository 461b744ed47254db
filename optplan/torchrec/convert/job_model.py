"""An optplan job as TorchRec's objects: its model, and what its planner is told."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torchrec
from torch import nn
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import ParameterConstraints
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.types import CacheParams, ShardingPlan

from optplan.models.common.enums import Device, Optimizer
from optplan.models.common.errors import InvalidInput
from optplan.models.inputs.constraints import Constraints
from optplan.models.inputs.job import Job
from optplan.models.inputs.table import Table
from optplan.models.inputs.topology import Topology
from optplan.models.sharding.placement import Placement
from optplan.models.sharding.torchrec_shapes import collections_of
from optplan.torchrec.convert.placements import placement_of_sharding
from optplan.torchrec.convert.topologies import to_torchrec_topology

_OPTIMIZER_CLASSES = {
    Optimizer.SGD: torch.optim.SGD,
    Optimizer.ADAGRAD: torch.optim.Adagrad,
    Optimizer.ROWWISE_ADAGRAD: torchrec.optim.RowWiseAdagrad,
    Optimizer.ADAM: torch.optim.Adam,
}


class JobModel(nn.Module):
    """A job's tables as TorchRec collections on the meta device, with their optimizers applied in backward.

    A module becomes several collections where TorchRec cannot hold its tables in one: weighted and unweighted tables,
    and sequence tables of each width.
    """

    def __init__(self, job: Job, learning_rate: float = 0.01) -> None:
        super().__init__()
        if job.inference:
            raise InvalidInput("only a training job can be built as a TorchRec model; this one has inference=True")
        self._job = job
        self._names = torchrec_names(job)
        groups = collections_of(job)
        keys = _attribute_names(tables[0].module for tables in groups)
        self.collections = nn.ModuleDict(dict(zip(keys, map(self._collection, groups), strict=True)))
        self._weighted = {key: tables[0].weighted for key, tables in zip(keys, groups, strict=True)}
        weights = {path.split(".")[-2]: weight for path, weight in self.named_parameters()}
        for table in job.tables:  # what `apply_optimizer_in_backward` sets, less its hooks
            weight = weights[self._names[table.name]]
            weight._optimizer_classes = [_OPTIMIZER_CLASSES[job.optimizer_of(table)]]  # type: ignore[attr-defined]
            weight._optimizer_kwargs = [{"lr": learning_rate}]  # type: ignore[attr-defined]

    def forward(self, features: torchrec.KeyedJaggedTensor) -> dict[str, Any]:
        """Each collection's output: a `KeyedTensor`, or a `JaggedTensor` for each feature of its sequence tables."""
        unweighted = features if features.weights_or_none() is None else _without_weights(features)
        return {
            key: collection(features if self._weighted[key] else unweighted)
            for key, collection in self.collections.items()
        }

    @staticmethod
    def sharders() -> list[Any]:
        return [EmbeddingBagCollectionSharder(), EmbeddingCollectionSharder()]

    def planner_arguments(self) -> dict[str, Any]:
        """The keywords that describe the job to `EmbeddingShardingPlanner` or `OptimalShardingPlanner`."""
        job = self._job
        return {
            "topology": to_torchrec_topology(_less_dense_bytes(job)),
            "batch_size": job.batch_size,
            "storage_reservation": FixedPercentageStorageReservation(job.topology.reserved_fraction),
            "constraints": {
                self._names[table.name]: _parameter_constraints(table, job.constraints_of(table.name))
                for table in job.tables
            },
        }

    def _collection(self, tables: list[Table]) -> nn.Module:
        meta = torch.device("meta")
        if tables[0].is_sequence:
            return torchrec.EmbeddingCollection([torchrec.EmbeddingConfig(**self._config(t)) for t in tables], meta)
        configs = [
            torchrec.EmbeddingBagConfig(pooling=torchrec.PoolingType[table.pooling.name], **self._config(table))
            for table in tables
        ]
        return torchrec.EmbeddingBagCollection(configs, tables[0].weighted, meta)

    def _config(self, table: Table) -> Mapping[str, Any]:
        return {
            "name": self._names[table.name],
            "num_embeddings": table.rows,
            "embedding_dim": table.dim,
            "data_type": torchrec.DataType[table.dtype.name],
            "feature_names": list(table.feature_names),
        }


def torchrec_names(job: Job) -> dict[str, str]:
    """What each table is called in the job's model. It is the table's own name wherever torch allows that."""
    return dict(zip(job.table_index, _attribute_names(job.table_index), strict=True))


def placements_of(sharding_plan: ShardingPlan, job: Job) -> tuple[Placement, ...]:
    """A plan of TorchRec's for the job's model, in the job's order."""
    shardings = {name: sharding for module in sharding_plan.plan.values() for name, sharding in module.items()}
    names = torchrec_names(job)
    return tuple(placement_of_sharding(table, shardings[names[table.name]], None) for table in job.tables)


def _attribute_names(wanted: Iterable[str]) -> list[str]:
    """Distinct names that torch takes for submodules: without dots, and not those of its own attributes."""
    wanted, reserved = list(wanted), set(dir(nn.ModuleDict()))
    names: dict[int, str] = {}
    legal_first = sorted(range(len(wanted)), key=lambda i: "." in wanted[i] or wanted[i] in reserved)
    for index in legal_first:
        name = wanted[index].replace(".", "_")
        while name in reserved:
            name += "_"
        reserved.add(name)
        names[index] = name
    return [names[index] for index in range(len(wanted))]


def _less_dense_bytes(job: Job) -> Topology:
    """The cluster of which `reserved_fraction` leaves what the job may use. TorchRec reserves nothing on a CPU."""
    topology, fast = job.topology, job.topology.fast_memory
    if topology.device is Device.CUDA and not job.dense_bytes:
        return topology
    usable = 1 - topology.reserved_fraction if topology.device is Device.CUDA else 1
    amounts = [int(amount / usable) if amount else 0 for amount in job.capacity(fast).tolist()]
    return Topology(**{**vars(topology), fast.value: amounts}, warn=False)


def _parameter_constraints(table: Table, allowed: Constraints) -> ParameterConstraints:
    return ParameterConstraints(
        sharding_types=allowed.sharding_types and [kind.value for kind in allowed.sharding_types],
        compute_kernels=allowed.compute_kernels and [kernel.value for kernel in allowed.compute_kernels],
        min_partition=allowed.min_partition,
        cache_params=allowed.cache_load_factor and CacheParams(load_factor=allowed.cache_load_factor),
        pooling_factors=list(table.pooling_factors),
        num_poolings=list(table.num_poolings),
        batch_sizes=table.batch_sizes and list(table.batch_sizes),
        is_weighted=table.weighted,
    )


def _without_weights(features: torchrec.KeyedJaggedTensor) -> torchrec.KeyedJaggedTensor:
    variable = features.variable_stride_per_key()
    return torchrec.KeyedJaggedTensor(
        features.keys(),
        features.values(),
        lengths=features.lengths(),
        stride_per_key_per_rank=features.stride_per_key_per_rank() if variable else None,
        inverse_indices=features.inverse_indices_or_none(),
    )
