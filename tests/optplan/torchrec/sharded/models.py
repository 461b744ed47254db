"""Models for `shard`, and a loop that trains them sharded or not."""

from functools import cache

import torch
import torch.distributed as dist
import torchrec
from torch import nn
from torch.distributed.tensor import DTensor
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, EmbeddingConfig, KeyedJaggedTensor, PoolingType

from optplan import Constraints, Topology, optimize
from optplan.runtime.training.parameters import TableParameter
from optplan.torchrec.sharded.found import find_collections
from tests.optplan.torchrec.training import random_features

RATE = 0.1
BATCH_SIZE = 8
DLRM_SHAPES = {"wide": (300, 16), "busy": (201, 16), "plain": (100, 16), "tiny": (4, 16)}
QUICK = {"batch_size": BATCH_SIZE, "solver": "greedy", "work_limit": 0.05}


def here():
    return Topology(dist.get_world_size() if dist.is_initialized() else 1, device="cpu")


def bags(names="abc", device="cpu", **config):
    torch.manual_seed(0)
    configs = [EmbeddingBagConfig(10, 4, name, **config) for name in names]
    return EmbeddingBagCollection(configs, device=torch.device(device))


def first_rows(names="abc"):
    return KeyedJaggedTensor(list(names), torch.zeros(len(names)).long(), lengths=torch.ones(len(names)).int())


class Dlrm(nn.Module):
    """TorchRec's DLRM with its loss."""

    def __init__(self, device="cpu"):
        from torchrec.models.dlrm import DLRM  # which in TorchRec 1.7 needs iopath

        super().__init__()
        configs = [EmbeddingBagConfig(*shape, name, feature_names=[name]) for name, shape in DLRM_SHAPES.items()]
        tables = EmbeddingBagCollection(configs, device=torch.device(device))
        self.dlrm = DLRM(tables, 4, [8, 16], [8, 1], dense_device=torch.device(device))

    @staticmethod
    def batch(step, rank):
        return random_features({name: rows for name, (rows, _) in DLRM_SHAPES.items()}, BATCH_SIZE, 10 * step + rank)

    def forward(self, features):
        dense = features.lengths().view(4, -1).T.float()
        return nn.functional.binary_cross_entropy_with_logits(self.dlrm(dense, features)[:, 0], dense[:, 0] % 2)


class Several(nn.Module):
    """Pooled, weighted and sequence tables, which share names and features. One collection has two paths."""

    def __init__(self, device="cpu"):
        super().__init__()
        device = torch.device(device)
        plain = [
            EmbeddingBagConfig(50, 8, "user", feature_names=["b", "a"]),
            EmbeddingBagConfig(60, 64, "item", feature_names=["a"], pooling=PoolingType.MEAN),
        ]
        sequences = [
            EmbeddingConfig(40, 8, "item", feature_names=["c"]),
            EmbeddingConfig(45, 8, "tag", feature_names=["c", "b"]),
        ]
        self.bags = self.alias = EmbeddingBagCollection(plain, device=device)
        self.weighted = EmbeddingBagCollection([EmbeddingBagConfig(70, 12, "c")], True, device)
        self.sequences = torchrec.EmbeddingCollection(sequences, device, need_indices=True)
        self.top = nn.Linear(8, 1, device=device)

    @staticmethod
    def batch(step, rank):
        return random_features(dict.fromkeys("cab", 40), BATCH_SIZE, 10 * step + rank, weighted=True)

    def for_bags(self, features):
        return features

    def forward(self, features):
        vectors = self.bags(self.for_bags(features)).to_dict() | self.weighted(features).to_dict()
        vectors |= {f"~{key}": each.values() for key, each in self.sequences(features).items()}
        total = sum((vectors[key] + index).sin().mean() for index, key in enumerate(sorted(vectors)))
        return total * self.top(vectors["b"]).cos().mean()


class WeightsApart(Several):
    """`DistributedModelParallel` would apply a batch's weights even in a collection that is not weighted."""

    def for_bags(self, features):
        return KeyedJaggedTensor(features.keys(), features.values(), lengths=features.lengths())


@cache
def whole_tables(kind):
    """A table-wise plan for a kind of model. Given a topology, `shard` spends most of a test's time on planning."""
    tables = [found.table for collection in find_collections(seeded(kind)) for found in collection.tables]
    constraints = {"*": Constraints(sharding_types="table_wise")}
    return optimize(here(), tables, optimizer="sgd", constraints=constraints, **QUICK)


def seeded(kind, device="cpu"):
    torch.manual_seed(0)
    return kind(device)


def step_dense(model):
    for weight in model.parameters():
        if weight.grad is not None:
            weight.data -= RATE * weight.grad
    model.zero_grad()


def train(model, kind, steps, prefetch=None):
    losses, batches = [], [kind.batch(step, dist.get_rank()) for step in steps]
    for batch, upcoming in zip(batches, [*batches[1:], None], strict=False):
        loss = model(batch)
        if prefetch and upcoming is not None:
            prefetch(upcoming)
        loss.backward()
        step_dense(model)
        losses.append(loss.item())
    return losses


def train_unsharded(kind, steps_by_rank):
    """This rank's losses, and the model. Each step's gradient is divided by all ranks."""
    model, losses = seeded(kind), []
    for step in range(max(steps_by_rank)):
        each = {rank: model(kind.batch(step, rank)) for rank, steps in enumerate(steps_by_rank) if step < steps}
        (sum(each.values()) / len(steps_by_rank)).backward()
        step_dense(model)
        losses += [each[dist.get_rank()].item()] if dist.get_rank() in each else []
    return losses, model


def whole_weights(model):
    def whole(weight):
        if isinstance(weight, TableParameter):
            return weight.owner.full_weight(weight.table.name)
        return weight.full_tensor().detach() if isinstance(weight, DTensor) else weight.detach().clone()

    return {name: whole(weight) for name, weight in model.named_parameters()}


def assert_trains_as_unsharded(model, unsharded, loss_of, steps, make_optimizer, run=None):
    """`loss_of(model, step, rank)` runs a forward. `run` is what wraps the sharded model."""
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    ours, theirs = make_optimizer(model.parameters()), make_optimizer(unsharded.parameters())
    for step in range(steps):
        loss = loss_of(model if run is None else run, step, rank)
        expected = [loss_of(unsharded, step, each) for each in range(size)]
        torch.testing.assert_close(loss, expected[rank])
        for total, optimizer in ((loss, ours), (sum(expected) / size, theirs)):
            total.backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(whole_weights(model), whole_weights(unsharded), rtol=0, atol=2e-5)
