"""A TorchRec job keeps its own saving and loading code under `shard`, and the four calls read each other."""

import pytest

pytest.importorskip("torchrec")

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

from optplan import InvalidInput
from optplan.runtime import ShardedEmbeddings
from optplan.torchrec import load_checkpoint, save_checkpoint, shard
from tests.optplan.runtime.reference import all_state
from tests.optplan.torchrec.checkpoints.jobs import OPTIMIZERS, SHAPES, Job, Model, meta_model, plan_of, settings

THEIRS = {"wide": ("column_wise", 1, 0), "busy": ("row_wise",), "plain": ("table_wise", 1), "tiny": ("table_wise", 0)}
OURS = {"wide": ("column_wise", 0, 0), "busy": ("table_wise", 1), "plain": ("row_wise",), "tiny": ("data_parallel",)}


class ShardedJob(Job):
    """Backward steps its tables, or else the optimizer that TorchRec's wrapper holds."""

    def __init__(self, optimizer, is_in_backward=True):
        model = meta_model(optimizer) if is_in_backward else Model()
        self.model, self.shapes, self.has_state = shard(model, plan_of(OURS, optimizer=optimizer)), SHAPES, True
        parameters = dict(in_backward_optimizer_filter(self.model.named_parameters()))
        self.dense = KeyedOptimizerWrapper(parameters, lambda p: OPTIMIZERS[optimizer](p, **settings(optimizer)))
        self.optimizer = CombinedOptimizer([self.model.fused_optimizer, self.dense])


def there_and_back(optimizer, path):
    theirs, ours, back = Job(optimizer, THEIRS), ShardedJob(optimizer), Job(optimizer, THEIRS, seed=5)
    theirs.train(range(2))
    theirs.save(path / "theirs")
    expected = theirs.train(range(2, 6))
    ours.load(path / "theirs")
    losses = ours.train(range(2, 4))
    ours.save(path / "ours")
    back.load(path / "ours")
    assert losses + back.train(range(4, 6)) == pytest.approx(expected, rel=1e-5)

    first, second = (ShardedJob(optimizer, is_in_backward=False) for _ in range(2))
    first.train(range(2))
    first.save(path / "wrapped")
    second.load(path / "wrapped")
    assert second.train(range(2, 5)) == first.train(range(2, 5))


@pytest.mark.parametrize("optimizer", ["adagrad", "rowwise_adagrad"])
def test_the_same_code_goes_from_distributed_model_parallel_and_back(on_ranks, tmp_path, optimizer):
    on_ranks(2, there_and_back, optimizer, tmp_path)


def cross_the_calls(path):
    theirs, ours, back = Job("adagrad", THEIRS), ShardedJob("adagrad"), Job("adagrad", THEIRS, seed=5)
    theirs.train(range(2))
    save_checkpoint(path / "theirs", theirs.model, "net", dense_optimizer=theirs.dense, extra={"rank": dist.get_rank()})
    tables, extra = ShardedEmbeddings(plan_of(THEIRS, optimizer="adagrad")), {}
    tables.load(path / "theirs", extra)
    assert extra == {"rank": dist.get_rank()}
    tables.save(path / "tables", {"top": theirs.model.module.top.state_dict()})

    with pytest.raises(InvalidInput, match=r"lacks 'top.weight'"):
        load_checkpoint(path / "tables", ours.model)
    load_checkpoint(path / "tables", DistributedDataParallel(ours.model), extra={"top": ours.model.top})
    load_checkpoint(path / "tables", back.model, extra={"top": back.model.module.top})
    torch.testing.assert_close(all_state(ours.model.sharded_tables.runtime), all_state(tables), atol=0, rtol=0)
    torch.testing.assert_close(back.weights(), theirs.weights(), atol=0, rtol=0)
    assert ours.train([2]) == pytest.approx(theirs.train([2]), rel=1e-5)

    live = ShardedJob("adagrad")
    same = Job("adagrad", OURS, seed=3)
    live.model.load_state_dict(same.model.state_dict())
    assert live.train([0]) == pytest.approx(same.train([0]), rel=1e-5)


def test_each_call_reads_what_the_other_wrote(on_ranks, tmp_path):
    on_ranks(2, cross_the_calls, tmp_path)
