"""TorchRec's pipelines run a model from `shard`, through epochs and evaluation."""

from contextlib import suppress
from dataclasses import dataclass
from unittest import mock

import pytest

pytest.importorskip("torchrec")

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import TrainPipelineBase, TrainPipelineSparseDist
from torchrec.distributed.train_pipeline.train_pipelines import TrainPipelineSemiSync
from torchrec.streamable import Pipelineable

from optplan import InvalidInput
from optplan.runtime.inputs.input_dist import InputDist
from optplan.torchrec import shard
from tests.optplan.torchrec.sharded.models import RATE, bags, seeded, whole_tables, whole_weights
from tests.optplan.torchrec.training import random_features

CPU = torch.device("cpu")
EPOCHS = [(True, range(4)), (False, range(4, 7)), (True, range(7, 8)), (True, range(8, 11))]


@dataclass
class Batch(Pipelineable):
    plain: KeyedJaggedTensor
    scored: KeyedJaggedTensor

    @classmethod
    def of(cls, step, rank):
        seed = 10 * step + rank
        return cls(random_features(dict.fromkeys("abc", 10), 4, seed), random_features({"a": 20}, 4, seed, True))

    def to(self, device, non_blocking):
        return Batch(self.plain.to(device), self.scored.to(device))

    def record_stream(self, stream):
        raise AssertionError("the CPU has no streams")


class Model(nn.Module):
    """Two collections get one batch, and a third gets another."""

    def __init__(self, _):
        super().__init__()
        self.first, self.second = bags("ab"), bags("c")
        self.weighted = EmbeddingBagCollection([EmbeddingBagConfig(20, 4, "scored", feature_names=["a"])], True)
        self.top = nn.Linear(16, 1)

    def forward(self, batch):
        pooled = self.first(batch.plain), self.weighted(batch.scored), self.second(batch.plain)
        loss = self.top(torch.cat([each.values() for each in pooled], 1)).sin().mean()
        return loss, loss.detach()


def plain_losses():
    model, losses, size = seeded(Model), [], dist.get_world_size()
    optimizer = torch.optim.Adagrad(model.parameters(), lr=RATE, eps=1e-3)
    for is_training, steps in EPOCHS:
        for step in steps:
            each = [model(Batch.of(step, rank))[0] for rank in range(size)]
            losses.append(each[dist.get_rank()].item())
            if is_training:
                optimizer.zero_grad()
                (sum(each) / size).backward()
                optimizer.step()
    return losses, model


WRAPPERS = {
    "none": lambda model: model,
    "DDP": DistributedDataParallel,
    "FSDP2": lambda model: fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),))),
}


def through_epochs(wrapper, learning_rate):
    model = shard(seeded(Model), whole_tables(Model), optimizer="adagrad", learning_rate=learning_rate, eps=1e-3)
    wrapped, losses = WRAPPERS[wrapper](model), []
    pipeline = TrainPipelineSparseDist(wrapped, torch.optim.Adagrad(model.parameters(), lr=RATE, eps=1e-3), CPU)
    with mock.patch.object(InputDist, "distribute", autospec=True, side_effect=InputDist.distribute) as spy:
        for is_training, steps in EPOCHS:
            batches = (Batch.of(step, dist.get_rank()) for step in steps)
            wrapped.train(is_training)
            with torch.set_grad_enabled(is_training), suppress(StopIteration):
                while True:
                    losses.append(pipeline.progress(batches).item())
            if steps.start == 0:
                spy.reset_mock()

    expected, unsharded = plain_losses()
    assert losses == pytest.approx(expected, abs=1e-5)
    assert [call.args[2] for call in spy.call_args_list] == [True] * 2 * 7, "two prefetches a step, and no other"
    with torch.no_grad():
        torch.testing.assert_close(wrapped(Batch.of(20, 0)), unsharded(Batch.of(20, 0)))
        torch.testing.assert_close(pipeline.detach()(Batch.of(21, 0)), unsharded(Batch.of(21, 0)))
    torch.testing.assert_close(whole_weights(model), whole_weights(unsharded), rtol=0, atol=1e-5)
    model.sharded_tables.close()


@pytest.mark.parametrize(("wrapper", "learning_rate"), [("none", RATE), ("DDP", None), ("DDP", RATE), ("FSDP2", None)])
def test_the_pipeline_gives_the_plain_losses_and_prefetches_every_batch(on_ranks, wrapper, learning_rate):
    on_ranks(2, through_epochs, wrapper, learning_rate)


def test_pipelines_on_one_rank():
    def first_loss(kind):
        model = shard(seeded(Model), whole_tables(Model))
        pipeline = kind(model, torch.optim.SGD(model.parameters(), lr=RATE), CPU)
        return pipeline.progress(Batch.of(step, 0) for step in range(3))

    for kind in (TrainPipelineBase, TrainPipelineSparseDist):
        torch.testing.assert_close(first_loss(kind), seeded(Model)(Batch.of(0, 0))[1])
    with pytest.raises(InvalidInput, match="use TrainPipelineSparseDist"):
        first_loss(TrainPipelineSemiSync)
