"""Collections that get one batch share their collectives, and whatever else a model does with them stays right."""

import random
from contextlib import suppress
from functools import partial
from unittest import mock

import pytest

pytest.importorskip("torchrec")

import torch
import torch.distributed as dist
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor

from optplan import OptplanError
from optplan.runtime.comm import watchdog
from optplan.torchrec import shard
from tests.optplan.runtime.traffic import distributed_calls
from tests.optplan.torchrec.sharded.models import (
    QUICK,
    assert_trains_as_unsharded,
    here,
    seeded,
    whole_tables,
    whole_weights,
)
from tests.optplan.torchrec.training import random_features

ROWS = {"small": 10, "large": 50, "sequences": 30}
FEATURES = {"small": "ab", "large": "bc", "sequences": "ad"}


class Three(nn.Module):
    """Runs a script, in which each line names a collection and gives it a batch, or is a function."""

    def __init__(self, _, names=tuple(ROWS)):
        super().__init__()
        for name in names:
            config, kind = EmbeddingBagConfig, EmbeddingBagCollection
            if name == "sequences":
                config, kind = EmbeddingConfig, EmbeddingCollection
            self.add_module(name, kind([config(ROWS[name], 4, name + f, feature_names=[f]) for f in FEATURES[name]]))

    def forward(self, script):
        losses = []
        for line in script:
            if callable(line):
                line()
                continue
            outputs = self.get_submodule(line[0])(line[1])
            parts = [each.values() for each in outputs.values()] if line[0] == "sequences" else [outputs.values()]
            losses.append(sum((part + len(losses)).sin().sum() for part in parts))
        return losses


def batch(seed, features="abcd", rows=10):
    return random_features(dict.fromkeys(features, rows), 4, seed)


def calls_of_each_step(names, prefetches=False, **options):
    kind = partial(Three, names=names)
    model = shard(seeded(kind), whole_tables(kind), learning_rate=0.1, **options)
    batches = [batch(step) for step in range(3)]
    with distributed_calls() as calls:
        for step, features in enumerate(batches):
            losses = model([(name, features) for name in names])
            if prefetches and step < 2:
                model.sharded_tables.prefetch(batches[step + 1])
            sum(losses).backward()
    model.sharded_tables.close()
    return sum(name.startswith("all_") for name in calls)


def counts():
    one, three = ["small"], list(ROWS)
    assert calls_of_each_step(three) == calls_of_each_step(one) >= 12
    assert calls_of_each_step(three, prefetches=True) == calls_of_each_step(one, prefetches=True)
    assert calls_of_each_step(three, share_lookups=False) > 2 * calls_of_each_step(one)


def test_three_collections_make_as_many_collective_calls_as_one(on_ranks):
    on_ranks(2, counts)


def random_script(seed, step, rank):
    """Most steps repeat the first one's calls, so that there is something to guess."""
    draw = random.Random(f"{seed} {step if random.Random(f'{seed} {step}').random() < 0.4 else 0}")
    common, script = batch(100 * step + rank), []
    for place in range(draw.randint(2, 5)):
        name, own = draw.choice(list(ROWS)), 100 * step + 10 * place + rank + 2
        choices = [common, batch(own), batch(own, FEATURES[name], ROWS[name])]
        script.append((name, draw.choices(choices, [5, 1, 1])[0]))
        if draw.random() < 0.1:
            script.append(lambda: common.values().add_(1).remainder_(10))
    return script


def random_scripts(seeds):
    """The rate decays with a table's own steps, so a table that took part in a step for nothing would show it."""

    def loss_of(seed, model, step, rank):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):  # a script may change the ids
            return sum(model(random_script(seed, step, rank)))

    plan = shard(seeded(Three), here(), optimizer="adagrad", **QUICK).sharded_tables.plan
    for seed in seeds:
        model = shard(seeded(Three), plan)
        adagrad = partial(torch.optim.Adagrad, lr=0.1, lr_decay=0.5, eps=1e-3)
        assert_trains_as_unsharded(model, seeded(Three), partial(loss_of, seed), 6, adagrad)
        model.sharded_tables.close()


def test_collections_that_are_skipped_repeated_or_given_other_batches_train_as_unsharded(on_ranks):
    random_scripts(range(10))
    on_ranks(2, random_scripts, range(10, 14))


def test_each_collections_loss_may_have_its_own_backward():
    model, unsharded = shard(seeded(Three), whole_tables(Three), learning_rate=0.1), seeded(Three)

    for each in (model, unsharded):
        features = batch(0)
        for loss in each([(name, features) for name in ROWS]):
            loss.backward()

    torch.optim.SGD(unsharded.parameters(), lr=0.1).step()
    torch.testing.assert_close(whole_weights(model), whole_weights(unsharded))


def test_a_guess_is_dropped_if_the_forward_changes_what_it_depends_on():
    model, unsharded, features = shard(seeded(Three), whole_tables(Three)), seeded(Three), batch(0)

    with torch.enable_grad():
        off, thaw = partial(torch.set_grad_enabled, False), model.large.requires_grad_
        losses = model.requires_grad_(False)([("small", features), thaw, ("large", features)])
        losses += model([("large", features), off, ("sequences", features)])
    assert [loss.requires_grad for loss in losses] == [False, True, True, False]

    def after_a_change_by_numpy(each):
        changed = batch(0)
        return each([("small", changed), lambda: changed.values().numpy().fill(3), ("large", changed)])

    with torch.inference_mode():
        torch.testing.assert_close(after_a_change_by_numpy(model), after_a_change_by_numpy(unsharded))


def test_a_collection_that_the_model_never_calls_needs_no_optimizer():
    model = shard(seeded(Three), whole_tables(Three))
    optimizer = torch.optim.SGD(model.small.parameters(), lr=0.1)

    model([("small", batch(0))])[0].backward()
    optimizer.step()

    assert [weight.steps for weight in model.parameters()] == [1, 1, 0, 0, 0, 0]


def a_copy_on_some_ranks():
    """Rank 1 gives `large` a copy of the batch in the first step, and rank 0 in every step."""

    def loss_of(model, step, rank):
        features = batch(10 * step + rank)
        copy = KeyedJaggedTensor(features.keys(), features.values(), lengths=features.lengths())
        return sum(model([("small", features), ("large", features if rank and step else copy)]))

    model = shard(seeded(Three), whole_tables(Three))
    assert_trains_as_unsharded(model, seeded(Three), loss_of, 4, partial(torch.optim.SGD, lr=0.1))


def test_collections_that_once_got_different_batches_need_not_agree_again(on_ranks):
    on_ranks(2, a_copy_on_some_ranks)


def a_sudden_copy_on_one_rank(step_of_copy):
    """Without a backward, the ranks' forwards would pair up wrongly until one rank has a forward left over."""
    with mock.patch.object(watchdog, "PATIENCE_SECONDS", 0.1):
        model = shard(seeded(Three), whole_tables(Three))
        raises = pytest.raises(OptplanError, match=r"out of step.* see share_lookups")
        with raises if dist.get_rank() else suppress(OptplanError):
            for step in range(3):
                features = batch(step)
                copy = KeyedJaggedTensor(features.keys(), features.values(), lengths=features.lengths())
                model([("small", features), ("large", copy if dist.get_rank() and step == step_of_copy else features)])
        dist.barrier()


@pytest.mark.parametrize("step_of_copy", [1, 2])
def test_ranks_that_disagree_on_sharing_raise_and_do_not_hang(on_ranks, step_of_copy):
    on_ranks(2, a_sudden_copy_on_one_rank, step_of_copy)
