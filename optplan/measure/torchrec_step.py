"""A plan's training step on TorchRec's runtime, as a TorchRec job would run it."""

import os
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torchrec import KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fbgemm_qcomm_codec import CommType, QCommsConfig, get_qcomm_codecs_registry
from torchrec.distributed.types import ShardingPlan
from torchrec.streamable import Pipelineable

from optplan.measure.clock import Task
from optplan.measure.workload import Workload
from optplan.models.common.enums import Exchange, ShardingType, Wire
from optplan.models.common.errors import InvalidInput
from optplan.models.inputs.job import Job
from optplan.plan import Plan
from optplan.runtime.inputs.batch import Batch
from optplan.torchrec import JobModel, to_sharding_plan
from optplan.torchrec.convert.job_model import torchrec_names

_LEARNING_RATE = 0.01


def sharders_for(job: Job, deduplicates: bool = False) -> list[Any]:
    """TorchRec's sharders, with quantised collectives for a narrow `wire`. They may de-duplicate sequences' ids."""
    precision = CommType[(job.wire or Wire.FP32).name]
    codecs = get_qcomm_codecs_registry(QCommsConfig(precision, precision), device=torch.device(job.topology.device))
    return [
        EmbeddingBagCollectionSharder(qcomm_codecs_registry=codecs),
        EmbeddingCollectionSharder(qcomm_codecs_registry=codecs, use_index_dedup=deduplicates),
    ]


def sharding_plan_for(plan: Plan, model: JobModel, sharders: list[Any]) -> ShardingPlan:
    """Raises `InvalidInput` for a plan that TorchRec would not run as it stands."""
    if plan.replicas > 1:
        raise InvalidInput("a plan with replicas is timed only on optplan's runtime")
    for table in plan.job.tables:
        if plan[table.name].exchange is Exchange.DISTINCT_ROWS and not table.is_sequence:
            raise InvalidInput(f"table {table.name!r} is pooled, and TorchRec exchanges no distinct rows for those")
    return to_sharding_plan(plan, model, sharders)


def torchrec_step(plan: Plan, workload: Workload, deduplicates: bool = False) -> Task:
    """Shards the tables with `DistributedModelParallel`. A pipelined job runs under `TrainPipelineSparseDist`."""
    job, model, sharders = plan.job, _Model(workload), sharders_for(plan.job, deduplicates)
    os.environ["LOCAL_WORLD_SIZE"] = str(job.topology.local_world_size)
    os.environ["TORCHREC_RESOLVED_POD_SIZE"] = str(job.topology.pod_size)
    classes = {path.split(".")[-2]: w._optimizer_classes[0] for path, w in model.named_parameters()}  # type: ignore[attr-defined]
    sharding = sharding_plan_for(plan, model, sharders)
    sharded = DistributedModelParallel(model, device=workload.device, plan=sharding, sharders=sharders)

    # TorchRec leaves data-parallel tables to the user's optimizer, which must have a group even if there are none.
    names = torchrec_names(job)
    replicated = {names[name] for name in plan if plan[name].sharding_type is ShardingType.DATA_PARALLEL}
    weights = [weight for name, weight in sharded.named_parameters() if name.split(".")[-2] in replicated]
    kinds = {classes[name] for name in replicated} or {torch.optim.SGD}
    if len(kinds) > 1:
        raise InvalidInput("data-parallel tables with different optimizers are timed only on optplan's runtime")
    optimizer = kinds.pop()([{"params": weights}], lr=_LEARNING_RATE)
    batches = map(_Features.of, workload.batches)
    if job.pipelined:
        pipeline = TrainPipelineSparseDist(sharded, optimizer, workload.device)
        return lambda: pipeline.progress(batches)

    def step() -> None:
        sharded(next(batches))[0].backward()
        if weights:
            optimizer.step()
            optimizer.zero_grad()

    return step


def keyed(batch: Batch, weighted: bool = True) -> KeyedJaggedTensor:
    """A new one for each step, as from a data loader. TorchRec expands features of unequal sizes to the largest."""
    features, sizes, variable = list(batch.features), batch.batch_sizes or (), {}
    if len(set(sizes)) > 1:
        samples = torch.arange(max(sizes), device=batch.ids.device)
        inverse = torch.stack([samples % max(size, 1) for size in sizes])
        variable = {"stride_per_key_per_rank": [[size] for size in sizes], "inverse_indices": (features, inverse)}
    return KeyedJaggedTensor(features, batch.ids, batch.weights if weighted else None, batch.lengths, **variable)


@dataclass
class _Features(Pipelineable):
    """A batch for each kind of collection. TorchRec pipelines only those that get an attribute of the input."""

    plain: KeyedJaggedTensor
    weighted: KeyedJaggedTensor

    @classmethod
    def of(cls, batch: Batch) -> "_Features":
        plain = keyed(batch, weighted=False)
        return cls(plain, plain if batch.weights is None else keyed(batch))

    def to(self, device: torch.device, non_blocking: bool) -> "_Features":
        return self  # it was drawn there

    def record_stream(self, stream: torch.Stream) -> None:
        self.plain.record_stream(stream)
        self.weighted.record_stream(stream)


class _Model(JobModel):
    """The job's collections, and a loss whose backward is the workload's."""

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload.job, _LEARNING_RATE)
        self.loss = _Loss(workload)

    def forward(self, features: _Features) -> tuple[Tensor, None]:  # type: ignore[override]
        outputs = [
            collection(features.weighted if self._weighted[key] else features.plain)
            for key, collection in self.collections.items()
        ]
        return self.loss(outputs), None


class _Loss(torch.nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self._workload = workload

    def forward(self, outputs: list[Any]) -> Tensor:
        vectors: list[Tensor] = []
        for output in outputs:
            is_pooled = hasattr(output, "to_dict")
            vectors += output.to_dict().values() if is_pooled else (each.values() for _, each in output.items())
        return _RestOfModel.apply(self._workload, *vectors)


class _RestOfModel(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, workload: Workload, *vectors: Tensor) -> Tensor:
        context.workload, context.shapes = workload, [each.shape for each in vectors]
        return vectors[0].new_zeros(1)

    @staticmethod
    def backward(context: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        return None, *context.workload.rest_of_model(context.shapes)
