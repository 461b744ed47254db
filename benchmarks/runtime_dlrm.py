"""Whole training steps of TorchRec's DLRM, for `runtime.py`: through `shard`, under TorchRec, and with no tables."""

import os
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, KeyedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.models.dlrm import DLRM
from torchrec.optim import RowWiseAdagrad, apply_optimizer_in_backward
from torchrec.optim.optimizers import in_backward_optimizer_filter

from optplan.models.inputs.job import Job
from optplan.torchrec import profile_batches, shard

Step = Callable[[KeyedJaggedTensor], None]

DENSE_FEATURES = 13
BOTTOM_LAYERS = [512, 256]
TOP_LAYERS = [512, 512, 256, 1]
OPTIMIZERS = {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad, "rowwise_adagrad": RowWiseAdagrad}


class NoTables(nn.Module):
    """Returns the same vectors for every batch, and takes their gradient."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self.keys, self.widths = [table.name for table in job.tables], [table.dim for table in job.tables]
        self.values = torch.randn(job.batch_size, sum(self.widths)) * 0.01

    def forward(self, _: KeyedJaggedTensor) -> KeyedTensor:
        return KeyedTensor(self.keys, self.widths, self.values.detach().requires_grad_())


def dlrm_steps(job: Job, batches: Sequence[KeyedJaggedTensor]) -> list[Step]:
    """Each side has its own planner, which knows the traffic. TorchRec gets fused kernels."""
    os.environ["LOCAL_WORLD_SIZE"] = str(job.topology.world_size)
    ours, theirs, dense = (dlrm(job) for _ in range(3))
    ours = shard(ours, job.topology, batch_size=job.batch_size, profile=profile_batches(ours, batches), work_limit=0.5)
    constraints = {
        table.name: ParameterConstraints(compute_kernels=["fused"], pooling_factors=list(table.pooling_factors))
        for table in job.tables
    }
    planner = EmbeddingShardingPlanner(
        Topology(job.topology.world_size, "cpu"), job.batch_size, constraints=constraints
    )
    theirs = DistributedModelParallel(
        theirs, plan=planner.collective_plan(theirs, get_default_sharders(), dist.group.WORLD)
    )
    dense.sparse_arch.embedding_bag_collection = NoTables(job)
    options = {"gradient_as_bucket_view": True, "static_graph": True}  # which DistributedModelParallel sets too
    models = DistributedDataParallel(ours, **options), theirs, DistributedDataParallel(dense, **options)
    return [step_of(model, job.batch_size) for model in models]


def dlrm(job: Job) -> nn.Module:
    configs = [EmbeddingBagConfig(table.rows, table.dim, table.name) for table in job.tables]
    bags = EmbeddingBagCollection(configs, device=torch.device("meta"))
    apply_optimizer_in_backward(OPTIMIZERS[job.optimizer], bags.parameters(), {"lr": 0.01})
    torch.manual_seed(0)
    return DLRM(bags, DENSE_FEATURES, [*BOTTOM_LAYERS, job.tables[0].dim], TOP_LAYERS)


def step_of(model: nn.Module, batch_size: int) -> Step:
    optimizer = torch.optim.SGD([weight for _, weight in in_backward_optimizer_filter(model.named_parameters())], 0.01)
    dense, labels = torch.rand(batch_size, DENSE_FEATURES), torch.randint(2, (batch_size, 1)).float()

    def step(features: KeyedJaggedTensor) -> None:
        nn.functional.binary_cross_entropy_with_logits(model(dense, features), labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step
