"""Concatenated outputs, and `torch.compile`."""

import random

import pytest
import torch
from torch.testing import assert_close

from optplan import InvalidInput, Table
from optplan.runtime import Batch, ShardedEmbeddings
from tests.optplan.runtime.plans import assorted_tables, plan_of, random_bags
from tests.optplan.runtime.pretend_device import pretending
from tests.optplan.runtime.reference import all_state, loss_of, this_rank

POOLED = ["sum", "mean", "left@shared", "right", "left@twin", "weighted", "up", "down", "dim1", "dim10", "half"]


def train_apart_and_concatenated(plan, seed):
    keys = random.Random(seed).sample(POOLED, len(POOLED))
    concatenate = {"first": keys[:6], "second": keys[6:]}
    apart, joined = ShardedEmbeddings(plan, 0.01), ShardedEmbeddings(plan, 0.01, concatenate=concatenate)
    for step in range(3):
        given = random_bags(plan.job.tables, 100 * seed + 10 * step + this_rank())
        if step == 2 and this_rank() == 0:
            given["inverse_indices"] = {name: [len(bags) - 1, 0] for name, bags in given["bags"].items() if bags}
        expected, found = apart(Batch.from_bags(**given)), joined(Batch.from_bags(**given))
        expected = {
            name: torch.cat([expected.pop(key) for key in concatenate[name]], 1) for name in concatenate
        } | expected
        assert list(found) == list(expected) and found["first"].is_contiguous()
        assert_close(found, expected, atol=0, rtol=0)
        for outputs in (expected, found):
            loss_of(outputs, step).backward()
    assert_close(all_state(joined), all_state(apart), atol=0, rtol=0)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("world_size", [1, 2, 4])
def test_concatenated_outputs_have_the_same_numbers(on_ranks, world_size, seed):
    on_ranks(world_size, train_apart_and_concatenated, plan_of(world_size, assorted_tables(), seed=seed), seed)


def test_on_the_pretend_device(on_ranks):
    on_ranks(2, pretending, train_apart_and_concatenated, plan_of(2, assorted_tables()), 2)


PLAN = plan_of(1, [Table("a", 9, 8), Table("b", 9, 12), Table("c", 9, 4, pooling="none")], "column_wise")
BATCH = Batch.from_bags({"a": [[1], [2]], "b": [[3], [3, 4]], "c": [[5], []]})


def test_the_tensor_comes_straight_from_the_step_and_its_gradient_goes_back_in_one_piece():
    outputs = ShardedEmbeddings(PLAN, 0.01, concatenate={"both": ["b", "a"]})(BATCH)
    assert outputs["both"].shape == (2, 20) and outputs["both"].grad_fn is outputs["c"].grad_fn
    shapes = []
    outputs["both"].grad_fn.register_prehook(
        lambda gradients: shapes.extend(g.shape for g in gradients if g is not None)
    )
    outputs["both"].sum().backward()
    assert shapes == [(2, 20)]


@pytest.mark.parametrize(
    ("concatenate", "message"),
    [
        ({"x": ["a", "bb"]}, "no output is named 'bb'"),
        ({"x": ["a"], "y": ["b", "a"]}, "'a' is listed 2 times"),
        ({"x": ["a", "c"]}, "'c' is a sequence"),
        ({"x": []}, "lists no outputs"),
        ({"b": ["a"]}, "has the name of another output"),
        ({"x": "ab"}, "must be a list"),
    ],
)
def test_a_bad_list_is_named(concatenate, message):
    with pytest.raises(InvalidInput, match=message):
        ShardedEmbeddings(PLAN, 0.01, concatenate=concatenate)


def test_concatenated_features_need_one_batch_size():
    with pytest.raises(InvalidInput, match="'x' need one batch size, but 'a' has 1 and 'b' has 0"):
        ShardedEmbeddings(PLAN, 0.01, concatenate={"x": ["a", "b"]})(Batch.from_bags({"a": [[1]], "b": [], "c": []}))


class Model(torch.nn.Module):
    def __init__(self, plan):
        super().__init__()
        torch.manual_seed(0)
        self.embeddings, self.top = ShardedEmbeddings(plan, 0.1), torch.nn.Linear(20, 1)

    def forward(self, batch):
        outputs = self.embeddings(batch)
        return self.top(torch.cat([outputs["a"], outputs["b"]], 1)).square().sum() + outputs["c"].sum()


def train_compiled_and_not(plan):
    def step(model, batch):
        loss = model(batch)
        model.embeddings.prefetch(batch)
        loss.backward()
        return loss.detach()

    graphs, results = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    for compiled in (None, "model", "step"):
        model = Model(plan)
        if compiled == "model":
            model.compile(backend=backend)
        run = torch.compile(step, backend=backend) if compiled == "step" else step
        results.append(([run(model, BATCH) for _ in range(3)], all_state(model.embeddings), model.top.weight.grad))
    assert_close(results[1:], results[:1] * 2)
    assert 1 <= len(graphs) <= 4


def test_a_compiled_model_or_step_has_the_same_numbers(on_ranks):
    on_ranks(2, train_compiled_and_not, plan_of(2, PLAN.job.tables, "row_wise"))
