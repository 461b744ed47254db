"""A small TorchRec job under any plan, with the saving and loading code that such a job has of its own."""

import os
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchrec
from torch import nn
from torchrec.distributed import DistributedModelParallel, ShardingEnv
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper, RowWiseAdagrad
from torchrec.optim.optimizers import in_backward_optimizer_filter

from optplan import Placement, Plan, ShardingType, Table, Topology
from optplan.models.sharding.splits import make_shards
from optplan.torchrec import CheckpointWarning, to_sharding_plan
from tests.optplan.torchrec.training import _whole, random_features

BATCH_SIZE = 16
LEARNING_RATE = 0.05
EPS = 1e-4  # so that rounding in a tiny gradient does not become a whole step
SHAPES = {"wide": (300, 256), "busy": (201, 128), "plain": (100, 32), "tiny": (4, 16)}
OPTIMIZERS = {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad, "rowwise_adagrad": RowWiseAdagrad}


class Model(nn.Module):
    def __init__(self, shapes=SHAPES, device="meta", **config):
        super().__init__()
        configs = [torchrec.EmbeddingBagConfig(*s, name, feature_names=[name], **config) for name, s in shapes.items()]
        self.bags = torchrec.EmbeddingBagCollection(configs, device=torch.device(device))
        self.top = nn.Linear(sum(dim for _, dim in shapes.values()), 2, bias=False)

    def forward(self, features):
        pooled = self.bags(features)  # whose order TorchRec takes from the plan
        return (self.top(torch.cat([pooled[name] for name in features.keys()], dim=1)) - 1).square().mean()  # noqa: SIM118


def settings(optimizer):
    return {"lr": LEARNING_RATE} | ({} if optimizer == "sgd" else {"eps": EPS})


def meta_model(optimizer, shapes=SHAPES, **config):
    model = Model(shapes, **config)
    torchrec.optim.apply_optimizer_in_backward(OPTIMIZERS[optimizer], model.bags.parameters(), settings(optimizer))
    return model


def sharders(**fused_params):
    return [EmbeddingBagCollectionSharder(fused_params=fused_params), EmbeddingCollectionSharder()]


def plan_of(choices, shapes=SHAPES, local_world_size=2, **job_options):
    """`choices` has each table's sharding type, and the first rank of each of its pieces."""
    world_size = dist.get_world_size()
    topology = Topology(world_size, local_world_size=min(local_world_size, world_size), device="cpu", warn=False)
    tables, placements = [Table(name, *shape) for name, shape in shapes.items()], []
    for table in tables:
        kind, *ranks = choices[table.name]
        shards = make_shards(table, ShardingType(kind), topology, ranks or [0])
        placements.append(Placement(table.name, kind, "dense" if kind == "data_parallel" else "fused", shards))
    return Plan.from_placements(topology, tables, placements, batch_size=BATCH_SIZE, **job_options)


class Job:
    """Its dense optimizer is of the tables' kind, unless it is given another."""

    def __init__(self, optimizer, plan, seed=0, shapes=SHAPES, dense=None, model=None, output_dtensor=False, **config):
        os.environ["LOCAL_WORLD_SIZE"] = str(min(2, dist.get_world_size()))
        torch.manual_seed(seed + dist.get_rank())
        model, self.shapes = model or meta_model(optimizer, shapes, **config), shapes
        if isinstance(plan, dict):
            plan = to_sharding_plan(plan_of(plan, shapes), model, sharders())
        env = ShardingEnv(dist.get_world_size(), dist.get_rank(), dist.group.WORLD, output_dtensor)
        self.model = DistributedModelParallel(model, env, plan=plan, sharders=sharders())
        parameters = dict(in_backward_optimizer_filter(self.model.named_parameters()))
        self.dense = KeyedOptimizerWrapper(
            parameters, dense or (lambda p: OPTIMIZERS[optimizer](p, **settings(optimizer)))
        )
        self.has_state = optimizer != "sgd" or dense is not None
        self.optimizer = CombinedOptimizer([self.model.fused_optimizer, self.dense])

    def train(self, steps):
        losses = []
        for step in steps:
            loss = self.model(batch(step, self.shapes))
            loss.backward()
            self.dense.step()
            self.dense.zero_grad()
            losses.append(loss.item())
        return losses

    def state(self):
        """torch cannot load an optimizer's state that has no tensor, on a rank that lacks some table."""
        return {"model": self.model.state_dict()} | (
            {"optimizer": self.optimizer.state_dict()} if self.has_state else {}
        )

    def save(self, path):
        dcp.save(self.state(), checkpoint_id=path)

    def load(self, path):
        state = self.state()
        dcp.load(state, checkpoint_id=path)
        self.model.load_state_dict(state["model"])
        if self.has_state:
            self.optimizer.load_state_dict(state["optimizer"])

    def weights(self):
        return {key: _whole(value).float() for key, value in sorted(self.model.state_dict().items())}


def batch(step, shapes=SHAPES):
    rows = {name: rows for name, (rows, _) in shapes.items()}
    return random_features(rows, BATCH_SIZE, seed=10 * step + dist.get_rank())


def with_warnings(function, *args, **options):
    """The function's result, and the text of its `CheckpointWarning`s."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = function(*args, **options)
    return result, " ".join(str(each.message) for each in caught if each.category is CheckpointWarning)


def contents(path):
    """A checkpoint's values by their flat keys, as torch reads them."""
    entries = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
    values = {key: torch.empty(entry.size, dtype=entry.properties.dtype) for key, entry in entries.items()}
    with warnings.catch_warnings(action="ignore"):
        dcp.load(values, checkpoint_id=path, no_dist=True)
    return values


def peak_growth(function, *args, **options):
    """The most resident memory, in MiB, that a call needs beyond what the process had."""

    def figure(name):
        return int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0]) / 1024

    Path("/proc/self/clear_refs").write_text("5")
    before = figure("VmRSS")
    function(*args, **options)
    return figure("VmHWM") - before
