"""Who steps the tables of a model from `shard`, and with which optimizer and rate."""

import pytest

pytest.importorskip("torchrec")

import torch
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import Topology as TorchRecTopology
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper, WarmupOptimizer, WarmupPolicy, WarmupStage
from torchrec.optim import apply_optimizer_in_backward as in_backward
from torchrec.optim.optimizers import in_backward_optimizer_filter

from optplan import InvalidInput, Table, optimize
from optplan.runtime import TableSettings
from optplan.torchrec import shard
from tests.optplan.torchrec.sharded.models import QUICK, bags, first_rows, here, whole_weights

pytestmark = pytest.mark.filterwarnings("ignore:This API is deprecated")
TABLES = [Table(name, 10, 4, module="second" if name == "c" else "first") for name in "abc"]
PLAN = optimize(here(), TABLES, optimizer="sgd", **QUICK)


class Two(nn.Module):
    """A gradient of 4 reaches row 0 of the tables `a`, `b` and `c`, and the dense weight."""

    def __init__(self, first=None, second=None):
        super().__init__()
        self.first, self.second, self.dense = bags("ab"), bags("c"), nn.Linear(1, 1, bias=False)
        for collection, mark in ((self.first, first), (self.second, second)):
            if mark:
                in_backward(mark[0], collection.parameters(), mark[1])

    def forward(self, features):
        return 4 * (self.first(features).values().sum() + self.second(features).values().sum() + self.dense.weight)


def sharded(model=None, **options):
    return shard(model or Two(), PLAN, **options)


def changes(model, optimizer=None):
    before = whole_weights(model)
    model(first_rows()).backward()
    if optimizer:
        optimizer.step()
    model.zero_grad()
    return pytest.approx([(before[key] - after)[0, 0].item() for key, after in whole_weights(model).items()], abs=1e-5)


def sharders(**fused_params):
    return [EmbeddingBagCollectionSharder(fused_params=fused_params)]


def sgd(rate, **more):
    return torchrec.optim.SGD, {"lr": rate, **more}


def test_without_a_rate_the_jobs_optimizer_steps_the_tables_or_backward_raises():
    model = sharded(optimizer="adam")
    assert changes(model, torch.optim.Adam(model.parameters(), lr=0.05)) == [0.05] * 4
    assert model.sharded_tables.learning_rate is None and not model.fused_optimizer.param_groups

    model = shard(Two(), TorchRecTopology(1, "cpu"), **QUICK)
    with pytest.raises(InvalidInput, match="learning_rate="):
        changes(model)
    with pytest.raises(InvalidInput, match="optimizer='adam'"):
        changes(model, torch.optim.Adam(model.parameters(), lr=0.05))


def test_a_sharders_fused_params_are_followed_unless_the_model_or_an_argument_says_otherwise():
    given = sharders(optimizer=EmbOptimType.EXACT_ADAGRAD, learning_rate=0.5, eps=1, cache_load_factor=0.5)

    assert changes(sharded(sharders=given)) == [0.4, 0.4, 0.4, 0]
    assert changes(sharded(Two(second=sgd(0.25)), sharders=given)) == [0.4, 0.4, 1, 0]
    assert changes(sharded(sharders=given, learning_rate=2, eps=1e-8)) == [2, 2, 2, 0]
    assert changes(sharded(sharders=given, optimizer="sgd")) == [2, 2, 2, 0]
    assert changes(sharded(sharders=given, per_table={"b": TableSettings(learning_rate=5)})) == [0.4, 4, 0.4, 0]
    assert changes(sharded(sharders=sharders(learning_rate=0.5))) == [2, 2, 2, 0]


@pytest.mark.parametrize(
    ("fused_params", "message"),
    [
        ({"optimizer": EmbOptimType.ADAM}, "table 'a' has an optimizer .* but no rate"),
        ({"optimizer": EmbOptimType.LAMB, "learning_rate": 1}, "table 'a': .* its optimizer, lamb"),
        ({"learning_rate": 1, "weight_decay": 0.1}, "weight_decay=0.1, .* per_table="),
        ({"learning_rate": 1, "max_norm": 2}, "max_norm=2"),
    ],
)
def test_fused_params_that_would_be_guessed_or_lost_are_refused(fused_params, message):
    with pytest.raises(InvalidInput, match=message):
        sharded(sharders=sharders(**fused_params))


def test_max_gradient_clamps_as_in_fbgemm():
    marked = Two(sgd(1, gradient_clipping=True, max_gradient=0.5), sgd(1, gradient_clipping=False, max_gradient=0.5))

    assert changes(sharded(marked)) == [0.5, 0.5, 4, 0]
    assert changes(sharded(sharders=sharders(learning_rate=1, gradient_clipping=True))) == [1, 1, 1, 0]
    with pytest.warns(UserWarning, match="without gradient_clipping"):
        assert changes(sharded(sharders=sharders(learning_rate=1, max_gradient=3))) == [3, 3, 3, 0]


def test_tables_may_have_different_optimizers_and_be_stepped_in_different_ways():
    adagrad = torch.optim.Adagrad, {"lr": 0.1}
    model = shard(Two(adagrad, sgd(0.5)), here(), **QUICK)
    assert changes(model) == [0.1, 0.1, 2, 0]
    assert [model.sharded_tables.plan.job.optimizer_of(name) for name in "abc"] == ["adagrad", "adagrad", "sgd"]

    model = sharded(Two(sgd(0.5)), optimizer="adam")
    assert changes(model, torch.optim.Adam(model.parameters(), lr=0.05)) == [2, 2, 0.05, 0.05]

    tables = [Table("a", 10, 4, optimizer="sgd"), Table("b", 10, 4), Table("c", 10, 4)]
    plan = optimize(here(), tables, optimizer="adagrad", **QUICK)
    assert changes(shard(Two(), plan, learning_rate=1)) == [4, 1, 1, 0]
    assert changes(shard(Two(adagrad, sgd(0.5)), plan)) == [0.1, 0.1, 2, 0]


def test_a_scheduler_reaches_every_rate_through_torchrecs_optimizers():
    model = sharded(Two(sgd(0.1), sgd(0.5)), per_table={"b": TableSettings(learning_rate=1)})
    dense = dict(in_backward_optimizer_filter(model.named_parameters()))
    wrapped = KeyedOptimizerWrapper(dense, lambda weights: torch.optim.SGD(weights, lr=2))
    optimizer = CombinedOptimizer([model.fused_optimizer, wrapped])
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 4)

    assert list(dense) == ["dense.weight"] and optimizer.params.keys() == dict(model.named_parameters()).keys()
    assert changes(model, optimizer) == [0, 0, 0, 0]
    schedule.step()
    assert changes(model, optimizer) == [0.1, 1, 0.5, 2]


def test_torchrecs_warm_up_takes_the_fused_optimizer():
    model = sharded(learning_rate=1)
    stages = [WarmupStage(WarmupPolicy.LINEAR, max_iters=4, value=0)]
    optimizer = WarmupOptimizer(model.fused_optimizer, stages, lr=1)

    assert [changes(model, optimizer) for _ in range(2)] == [[0, 0, 0, 0], [1, 1, 1, 0]]


def test_setting_the_rate_keeps_the_ratios_of_the_models_rates():
    model = sharded(Two(sgd(0.1), sgd(0.5)), per_table={"b": TableSettings(learning_rate=1)})
    assert model.sharded_tables.learning_rate == 0.1

    model.sharded_tables.learning_rate = 0
    assert changes(model) == [0, 4, 0, 0]
    model.sharded_tables.learning_rate = 0.05
    assert changes(model) == [0.2, 4, 1, 0]
    model.second.learning_rate = 2
    assert changes(model) == [0.2, 4, 8, 0]


def test_a_rate_that_is_set_later_makes_backward_step_the_tables():
    model = sharded()
    model.sharded_tables.learning_rate = 0.5
    model.second.learning_rate = 1

    assert changes(model, torch.optim.SGD(model.parameters(), lr=3)) == [2, 2, 4, 12]
    assert [name for name, _ in in_backward_optimizer_filter(model.named_parameters())] == ["dense.weight"]


def test_requires_grad_freezes_and_thaws_the_tables_before_and_after_shard():
    def with_frozen_second(**options):
        model = Two()
        model.second.requires_grad_(False)
        return sharded(model, learning_rate=1, **options)

    model = with_frozen_second()
    assert changes(model) == [4, 4, 0, 0]
    model.requires_grad_(False).dense.requires_grad_(True)
    assert changes(model) == [0, 0, 0, 0]
    model.second.requires_grad_(True)
    assert changes(model) == [0, 0, 4, 0]
    per_table = {"a": TableSettings(frozen=True), "c": TableSettings(frozen=False)}
    assert changes(with_frozen_second(per_table=per_table)) == [0, 4, 4, 0]
