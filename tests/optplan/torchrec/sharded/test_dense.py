"""The dense part of a model from `shard` lands on the device, and stays the same on all ranks."""

from functools import partial

import pytest

pytest.importorskip("torchrec")

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms import Join
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fp_embeddingbag import FeatureProcessedEmbeddingBagCollectionSharder
from torchrec.modules.feature_processor_ import PositionWeightedModule, PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.optim import apply_optimizer_in_backward

from optplan import Constraints, InvalidInput
from optplan.torchrec import shard
from tests.optplan.runtime.pretend_device import is_on_gpu, pretend_device
from tests.optplan.runtime.traffic import distributed_calls
from tests.optplan.torchrec.sharded.models import (
    QUICK,
    RATE,
    Dlrm,
    assert_trains_as_unsharded,
    bags,
    first_rows,
    here,
    seeded,
    whole_tables,
    whole_weights,
)
from tests.optplan.torchrec.training import random_features

SGD = partial(torch.optim.SGD, lr=RATE)


def loss_of(model, step, rank):
    return model(Dlrm.batch(step, rank))


def fully_sharded(module):
    return fully_shard(module, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


WRAPPERS = {  # each with whether it leaves shard some gradients to average
    "none": (lambda model: model, True),
    "DDP": (DistributedDataParallel, False),
    "DDP around more": (lambda model: DistributedDataParallel(nn.Sequential(model)), False),
    "FSDP2": (fully_sharded, False),
    "FSDP2 around more": (lambda model: fully_sharded(nn.Sequential(model)), False),
    "FSDP2 on a part": (lambda model: (fully_sharded(model.dlrm.over_arch), model)[1], True),
}


def train_wrapped(name, learning_rate):
    wrap, averages = WRAPPERS[name]
    torch.manual_seed(dist.get_rank())  # so that only rank 0 starts as the unsharded model does
    model = Dlrm()
    model.dlrm.sparse_arch = seeded(Dlrm).dlrm.sparse_arch
    wrapped = wrap(shard(model, whole_tables(Dlrm), learning_rate=learning_rate))
    assert_trains_as_unsharded(model, seeded(Dlrm), loss_of, 3, SGD, wrapped)

    _holds_the_tables = SGD(model.parameters())
    with distributed_calls() as calls:
        loss_of(wrapped, 0, 0).backward()
    assert calls.count("all_reduce") == averages
    model.sharded_tables.close()


@pytest.mark.parametrize("learning_rate", [None, RATE])
@pytest.mark.parametrize("name", WRAPPERS)
def test_the_dense_part_trains_as_unsharded_under_any_wrapper_or_none(on_ranks, name, learning_rate):
    on_ranks(2, train_wrapped, name, learning_rate)


class Branching(nn.Module):
    """One layer is used by rank 1 alone, one by no rank, one is stepped in backward, and one is thawed late."""

    def __init__(self, _):
        super().__init__()
        self.bags = bags().requires_grad_(False)
        self.sometimes, self.never, self.eager, self.late = (nn.Linear(12, 12) for _ in range(4))
        apply_optimizer_in_backward(torch.optim.SGD, self.eager.parameters(), {"lr": RATE})
        self.late.requires_grad_(False)

    def loss(self, step, rank):
        self.late.requires_grad_(step > 0)
        vectors = self.late(
            self.eager(self.bags(random_features(dict.fromkeys("abc", 10), 4, step + 9 * rank)).values())
        )
        return (self.sometimes(vectors) if rank else vectors).square().mean()


def train_branching():
    model = shard(seeded(Branching), here(), **QUICK)
    assert_trains_as_unsharded(model, seeded(Branching), Branching.loss, 3, partial(SGD, weight_decay=0.5))


def test_layers_that_not_every_step_or_rank_uses_stay_equal(on_ranks):
    on_ranks(2, train_branching)


def drifts():
    model = seeded(Dlrm)
    model.extra = nn.Linear(1, 1 + dist.get_rank(), bias=False)
    with pytest.raises(InvalidInput, match=r"'extra\.weight' is missing, or has another shape"):
        shard(model, here(), **QUICK)

    model = shard(seeded(Dlrm), whole_tables(Dlrm), learning_rate=RATE)
    nn.init.constant_(model.dlrm.over_arch.model[1].bias, dist.get_rank())
    with pytest.raises(InvalidInput, match=r"over_arch\.model\.1\.bias' differs between the ranks"):
        loss_of(model, 0, 0).backward()
    with pytest.raises(InvalidInput, match=r"within a Join.* DistributedDataParallel"), Join([model.sharded_tables]):
        loss_of(model, 0, 0).backward()


def test_what_would_let_the_dense_parts_drift_is_an_error(on_ranks):
    on_ranks(2, drifts)


class PositionWeighted(nn.Module):
    def __init__(self, device, is_one_module=True):
        super().__init__()
        device, configs = torch.device(device), [EmbeddingBagConfig(10, 8, name) for name in "ab"]
        processors = PositionWeightedModuleCollection({"a": 5, "b": 5}, device)
        if not is_one_module:
            processors = {name: PositionWeightedModule(5, device) for name in "ab"}
        self.processed = FeatureProcessedEmbeddingBagCollection(
            EmbeddingBagCollection(configs, True, device), processors
        )

    def loss(self, step, rank):
        return self.processed(random_features(dict.fromkeys("ab", 10), 6, step + 9 * rank)).values().sin().sum()


def train_position_weights(is_one_module):
    kind = partial(PositionWeighted, is_one_module=is_one_module)
    constraints = {"a": Constraints(sharding_types="row_wise"), "b": Constraints(sharding_types="table_wise")}
    sharders = [FeatureProcessedEmbeddingBagCollectionSharder(EmbeddingBagCollectionSharder({"learning_rate": RATE}))]
    model = shard(seeded(kind), here(), constraints=constraints, sharders=sharders if is_one_module else None, **QUICK)

    assert_trains_as_unsharded(model, seeded(kind), PositionWeighted.loss, 3, SGD)
    assert len(model.fused_optimizer.params) == 2 * is_one_module
    assert all(weight[0] != 1 for weight in model.processed._feature_processors.parameters())


@pytest.mark.parametrize("is_one_module", [True, False])
def test_position_weights_train_as_unsharded(on_ranks, is_one_module):
    on_ranks(2, train_position_weights, is_one_module)


def test_a_dense_part_on_the_meta_device_is_started():
    model = seeded(Dlrm, "meta")
    model.scale, model.weighted = nn.Parameter(torch.ones(1, device="meta")), PositionWeighted("meta")

    with pytest.warns(UserWarning, match="^Dlrm: on the meta device without a reset_parameters"):
        shard(model, here(), **QUICK)

    assert model(Dlrm.batch(0, 0)).isfinite() and model.weighted.loss(0, 0).isfinite()
    assert all(weight.any() for name, weight in whole_weights(model).items() if name != "scale")


def test_a_dense_part_on_the_host_moves_to_the_device():
    model = nn.ModuleDict({"bags": bags(), "top": nn.BatchNorm1d(12).eval()})

    with pretend_device():
        shard(model, here(), learning_rate=RATE, **QUICK)
        model["top"](model["bags"](first_rows()).values()).sum().backward()

    assert is_on_gpu(model["top"].weight) and is_on_gpu(model["top"].running_mean)
