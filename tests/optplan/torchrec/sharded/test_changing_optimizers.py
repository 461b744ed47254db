"""Optimizers that are replaced, cleared or resumed give the numbers of the unsharded model, or of the unbroken run."""

import functools

import pytest

pytest.importorskip("torchrec")

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms import Join
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.optim import SGD, Adam
from torch.optim.lr_scheduler import LambdaLR
from torch.testing import assert_close
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper, WarmupOptimizer, WarmupPolicy, WarmupStage
from torchrec.optim.optimizers import in_backward_optimizer_filter

from optplan import Constraints, InvalidInput, OptplanError, Table, Topology, optimize
from optplan.runtime import Batch, ShardedEmbeddings
from optplan.torchrec import load_checkpoint, save_checkpoint, shard

ROWS = 4


class Model(nn.Module):
    """Each step looks up every row, so Adam moves the same rows as unsharded."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.bags = EmbeddingBagCollection([EmbeddingBagConfig(ROWS, 4, "a", feature_names=["a"])])
        self.top = nn.Linear(4, 1)

    def forward(self, step):
        features = KeyedJaggedTensor(["a"], torch.arange(ROWS).roll(step), lengths=torch.tensor([1, 3]))
        return (self.top(self.bags(features).values()) - step).square().mean()


@functools.cache
def plan(ranks=1, kind="table_wise"):
    tables, constraints = [Table("a", rows=ROWS, dim=4)], {"a": Constraints(sharding_types=[kind])}
    return optimize(Topology(ranks, device="cpu"), tables, optimizer="adam", constraints=constraints, work_limit=0.1)


def train(model, optimizer, scheduler=None):
    for step in range(3):
        model(step).backward()
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()
    return optimizer


def assert_same(model, other):
    assert_close(*({key: value.clone() for key, value in each.state_dict().items()} for each in (model, other)))


def adam(model):
    return Adam(model.parameters(), lr=0.05)


def keyed(model):
    return KeyedOptimizerWrapper(dict(in_backward_optimizer_filter(model.named_parameters())), Adam)


def replaced(model):
    train(model, adam(model))
    return adam(model)


def after_sgd(model):
    train(model, SGD(model.parameters(), lr=0.1))
    return adam(model)


def cleared(model):
    optimizer = train(model, adam(model))
    optimizer.state.clear()
    return optimizer


def handed_over(model):
    old, new = train(model, adam(model)), adam(model)
    new.load_state_dict(old.state_dict())
    return new


def saved_before_its_first_step(model):
    state, optimizer = replaced(model).state_dict(), adam(model)
    optimizer.load_state_dict(state)
    return optimizer


def asked_for_its_state(model):
    get_state_dict(model, optimizer := replaced(model))
    return optimizer


def initialized(model):
    (optimizer := keyed(model)).init_state()
    return optimizer


@pytest.mark.parametrize("kind", ["table_wise", "data_parallel"])
@pytest.mark.parametrize(
    "begin", [replaced, after_sgd, cleared, handed_over, saved_before_its_first_step, asked_for_its_state, initialized]
)
def test_an_optimizer_has_the_state_that_it_would_have_unsharded(begin, kind):
    models = Model(), shard(Model(), plan(1, kind))
    for model in models:
        train(model, begin(model))
    assert_same(*models)


def test_two_optimizers_cannot_take_turns():
    model = shard(Model(), plan())
    first, _ = train(model, adam(model)), train(model, adam(model))
    with pytest.raises(InvalidInput, match="two optimizers take turns to step the sharded table 'a'"):
        train(model, first)


def two_optimizers_within_joins(own_plan):
    """The first and the third epoch each have a new optimizer, and no batch for rank 1."""
    results = []
    for joins in (True, False):
        embeddings = ShardedEmbeddings(own_plan)
        for epoch in range(4):
            if is_first := epoch % 2 == 0:
                optimizer = adam(embeddings)
            is_idle = is_first and dist.get_rank() == 1
            with Join([embeddings], enable=joins):
                for step in range(0 if is_idle and joins else 2):
                    output = embeddings(Batch.from_bags({"a": [] if is_idle else [[0, 1], [2, 3]]}))["a"]
                    (output - step - epoch).square().sum().backward()
                    optimizer.step()
                    optimizer.zero_grad()
        results.append(embeddings.full_optimizer_state("a"))
        assert embeddings.table_parameters["a"].steps == 4
        embeddings.close()
    assert_close(*results)


def test_a_rank_that_has_joined_follows_a_new_optimizer(on_ranks):
    on_ranks(2, two_optimizers_within_joins, plan(2, "row_wise"))


def combined(rate):
    model = shard(Model(), plan(), learning_rate=rate)
    return model, CombinedOptimizer([model.fused_optimizer, ("dense", keyed(model))])


@pytest.mark.parametrize("rate", [None, 0.1])
@pytest.mark.parametrize("is_extra", [False, True])
def test_torchrecs_warm_up_resumes_with_a_fresh_adam_within(tmp_path, rate, is_extra):
    models = []
    for is_resumed in (False, True):
        model, optimizer = combined(rate)
        optimizer = WarmupOptimizer(optimizer, [WarmupStage(WarmupPolicy.LINEAR, 8, 0.1)], lr=0.05)
        options = {"extra": {"optimizer": optimizer}} if is_extra else {"dense_optimizer": optimizer}
        if not is_resumed:
            train(model, optimizer)
        (load_checkpoint if is_resumed else save_checkpoint)(tmp_path, model, **options)
        train(model, optimizer)
        models.append(model)
    assert_same(*models)


def test_a_scheduler_that_is_made_after_a_load_starts_from_the_first_rates(tmp_path):
    (model, optimizer), (resumed, fresh) = combined(0.1), combined(0.1)
    scheduler = LambdaLR(optimizer, lambda step: 1 / (1 + step))
    save_checkpoint(tmp_path, model, dense_optimizer=train(model, optimizer, scheduler))
    train(model, optimizer, scheduler)

    load_checkpoint(tmp_path, resumed, dense_optimizer=fresh)
    train(resumed, fresh, LambdaLR(fresh, lambda step: 1 / (1 + step), last_epoch=2))

    assert_same(model, resumed)


def test_code_that_picks_modules_by_type_finds_the_tables():
    model = shard(Model(), plan())
    [table] = [module for module in model.modules() if isinstance(module, nn.EmbeddingBag)]
    assert (table.num_embeddings, table.mode, table.padding_idx) == (ROWS, "sum", None)
    with pytest.raises(OptplanError, match="table 'a' is sharded"):
        table.reset_parameters()
    with pytest.raises(OptplanError, match="put other hooks on the tables' outputs"):
        table.weight.register_hook(print)
