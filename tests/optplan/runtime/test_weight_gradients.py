"""The weights of ids get the gradient that they would get from unsharded tables."""

from dataclasses import replace

import pytest
import torch
from torch.distributed.algorithms import Join
from torch.testing import assert_close

from optplan import ShardingType, Table
from optplan.runtime import Batch, ShardedEmbeddings, TableSettings
from tests.optplan.runtime.plans import assorted_tables, changed, plan_of, random_bags, random_weights
from tests.optplan.runtime.pretend_device import pretending
from tests.optplan.runtime.reference import loss_of, this_rank
from tests.optplan.runtime.traffic import distributed_calls

TABLES = [*assorted_tables()[:6], Table("also_up", 14, 6, weighted=True, feature_names=["up"])]
KEYS = {"weighted": ("weighted", "weighted"), "up@weighted_mean": ("up", "weighted_mean")}
KEYS |= {"down": ("down", "weighted_mean"), "up@also_up": ("up", "also_up")}


def unsharded_gradient(batch, tables, outputs, seed):
    weights, outputs = batch.weights.detach().requires_grad_(), dict(outputs)
    lengths = dict(zip(batch.features, batch.lengths.split(batch.batch_sizes), strict=True))
    places = dict(zip(lengths, torch.arange(len(weights)).split([int(n.sum()) for n in lengths.values()]), strict=True))
    for key, (name, table) in KEYS.items():
        vectors = tables[table][batch.ids[places[name]]] * weights[places[name], None]
        sums = torch.zeros(len(lengths[name]), vectors.shape[1]).index_add(
            0, torch.repeat_interleave(lengths[name]), vectors
        )
        sums = sums / lengths[name].clamp(min=1)[:, None] if table == "weighted_mean" else sums
        outputs[key] = sums[batch.inverse_indices.get(name, slice(None))]
    return torch.autograd.grad(loss_of(outputs, seed), weights)[0]


def compare(plan, seed, options):
    embeddings = ShardedEmbeddings(plan, 0.1, weights=random_weights(TABLES), **options)
    for step in range(3):
        tables = {name: embeddings.full_weight(name).cpu() for name in plan}
        batch = Batch.from_bags(**random_bags(TABLES, 100 * seed + 10 * step + this_rank(), variable=step == 1))
        learns = step < 2 or this_rank() == 0
        batch.weights.requires_grad_(learns)
        if step == 1:
            embeddings.prefetch(batch)
        outputs = {key: value.cpu() for key, value in embeddings(batch).items()}
        loss_of(outputs, step).backward()
        embeddings.sync()
        assert_close(
            batch.weights.grad,
            unsharded_gradient(batch, tables, outputs, step) if learns else None,
            atol=1e-4,
            rtol=1e-4,
        )


@pytest.mark.parametrize(("seed", "sharding_type"), list(enumerate([*ShardingType, None])))
def test_every_sharding_type_and_exchange(on_ranks, seed, sharding_type):
    on_ranks(4, compare, plan_of(4, TABLES, sharding_type, seed=seed, distinct=0.3), seed, {})


def test_frozen_and_cached_tables_replicas_and_one_rank(on_ranks, tmp_path):
    frozen = {"per_table": {"weighted*": TableSettings(frozen=True)}}
    for distinct in (0, 1):
        on_ranks(2, compare, plan_of(2, TABLES, "row_wise", distinct=distinct), 1, frozen)
    cached = changed(plan_of(2, TABLES, "column_wise"), compute_kernel="key_value", cache_load_factor=0.3)
    on_ranks(2, compare, cached, 2, {"storage_dir": tmp_path})
    on_ranks(4, compare, plan_of(4, TABLES, seed=3, replicas=2), 3, {})
    compare(plan_of(1, TABLES), 4, {})


def test_on_the_pretend_device(on_ranks):
    for distinct in (0, 1):
        on_ranks(2, pretending, compare, plan_of(2, TABLES, "row_wise", distinct=distinct), 5, {})


ONE = [Table("t", 2, 4, weighted=True), Table("s", 2, 4, pooling="none")]
WEIGHTS = {"t": torch.tensor([[1.0] * 4, [10.0] * 4])}


def small_batch(weights):
    return replace(Batch.from_bags({"t": [[0, 1]], "s": [[1]]}), weights=weights)


def gradients_in_uneven_epochs(plan):
    embeddings, weights = (
        ShardedEmbeddings(plan, 0.0, weights=WEIGHTS, compact=["s"]),
        torch.ones(3, requires_grad=True),
    )
    with Join([embeddings]):
        for _ in range(1 + this_rank()):
            embeddings(small_batch(weights))["t"].sum().backward()
    return weights.grad.tolist()


def test_a_rank_that_has_joined_sends_gradients_back(on_ranks):
    assert on_ranks(2, gradients_in_uneven_epochs, plan_of(2, ONE, "row_wise")) == [[4, 40, 0], [8, 80, 0]]


@pytest.mark.parametrize("inference", [False, True])
def test_weights_of_any_type_learn_when_no_table_does(inference):
    embeddings = ShardedEmbeddings(plan_of(1, ONE, "table_wise", inference=inference), weights=WEIGHTS)
    weights = torch.ones(3, dtype=torch.float64, requires_grad=True)
    output = embeddings.requires_grad_(False)(small_batch(weights))["t"]
    assert torch.autograd.grad(output.sum(), weights)[0].tolist() == [4, 40, 0]


def test_weights_may_ask_for_their_gradient_after_a_prefetch():
    embeddings, batch = ShardedEmbeddings(plan_of(1, ONE), 0.1, weights=WEIGHTS), small_batch(torch.ones(3))
    embeddings.prefetch(batch)
    embeddings.flush()  # waits for it
    batch.weights.requires_grad_()
    embeddings(batch)["t"].sum().backward()
    assert batch.weights.grad.tolist() == [4, 40, 0]


def count_calls(plan):
    embeddings, counts = ShardedEmbeddings(plan, 0.1), []
    for learns in (False, True):
        with distributed_calls() as calls:
            embeddings(small_batch(torch.ones(3, requires_grad=learns)))["t"].sum().backward()
        counts.append(len(calls))
    return counts[1] - counts[0]


def test_it_takes_one_more_exchange_and_only_when_it_is_needed(on_ranks):
    assert on_ranks(2, count_calls, plan_of(2, ONE, "row_wise")) == [1, 1]
