"""Sequence outputs as distinct rows and an index."""

import random
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from optplan import InvalidInput, Optimizer, Table
from optplan.measure.peak import peak_growth
from optplan.runtime import Batch, CompactRows, ShardedEmbeddings
from tests.optplan.runtime.plans import SEQUENCE_TYPES, assorted_tables, plan_of, random_bags, random_weights
from tests.optplan.runtime.pretend_device import pretending
from tests.optplan.runtime.reference import EPS, all_state, loss_of, this_rank

TABLES = [
    *(table for table in assorted_tables() if table.dtype == "fp32"),
    Table("odd_history", 10, 6, pooling="none"),
    Table("also_clicks", 40, 12, pooling="none", feature_names=["clicks"]),
]
SEQUENCES = ["clicks@history", "views", "more_history", "odd_history", "clicks@also_clicks"]


def train_both_ways(plan, seed):
    compact = random.Random(seed).sample(SEQUENCES, 4)
    options = {"weights": random_weights(TABLES), "eps": EPS}
    usual, lean = (ShardedEmbeddings(plan, 0.1, compact=names, **options) for names in ([], compact))
    for step in range(3):
        given = random_bags(TABLES, 100 * seed + 10 * step + this_rank(), variable=step == 1)
        batch = Batch.from_bags(**given)
        if step == 2:
            lean.prefetch(batch)
        expected, found = usual(batch), lean(batch)
        for key in compact:
            rows, inverse = found[key]
            assert len(rows) == len({row for bag in given["bags"][key.split("@")[0]] for row in bag})
            found[key] = rows[inverse]
        assert list(found) == list(expected)
        assert_close(found, expected)
        for outputs in (expected, found):
            loss_of({key: value.cpu() for key, value in outputs.items()}, step).backward()
    assert_close(all_state(lean), all_state(usual), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("seed", "sharding_type"), list(enumerate([*SEQUENCE_TYPES, None])))
def test_compact_and_expanded_outputs_train_alike_under_any_plan(on_ranks, seed, sharding_type):
    world_size, optimizer = [2, 4][seed % 2], list(Optimizer)[seed % 4]
    plan = plan_of(world_size, TABLES, sharding_type, seed=seed, optimizer=optimizer, distinct=0.5)
    on_ranks(world_size, train_both_ways, plan, seed)


def test_on_the_pretend_device(on_ranks):
    on_ranks(2, pretending, train_both_ways, plan_of(2, TABLES, "row_wise", distinct=0.5), 7)


@pytest.mark.parametrize(
    ("compact", "expected"),
    [(None, ["clicks@history", "views"]), ([], []), (["clicks"], ["clicks@history", "clicks@also_clicks"])],
)
def test_the_plan_says_which_outputs_are_compact_unless_the_caller_does(compact, expected):
    tables = [replace(table, compact=table.name == "history") for table in TABLES]
    outputs = ShardedEmbeddings(plan_of(1, tables), compact=compact)(Batch.from_bags(**random_bags(tables, 1)))
    assert {key for key, output in outputs.items() if isinstance(output, CompactRows)} == set(expected)


@pytest.mark.parametrize(
    ("compact", "message"),
    [(["view"], "no feature or output is named 'view'.*views"), (["sum"], "'sum' is pooled"), ("views", "a list")],
)
def test_a_bad_name_is_refused(compact, message):
    with pytest.raises(InvalidInput, match=message):
        ShardedEmbeddings(plan_of(1, TABLES), compact=compact)


def share_of_the_expanded_size(plan):
    embeddings, count = ShardedEmbeddings(plan, 0.1, compact=["t"]), 2**18

    def step(batch):
        rows, inverse = embeddings(batch)["t"]
        rows.square().sum(1)[inverse].sum().backward()

    step(Batch.from_bags({"t": [[0, 1, 999]]}))
    batch = Batch(["t"], torch.randint(1000, [count]), torch.full([128], count // 128))
    return peak_growth(lambda: step(batch)) / (count * 512 * 4)


def test_nothing_of_the_expanded_size_is_made(on_ranks):
    plan = plan_of(2, [Table("t", 1000, 512, pooling="none")], "row_wise")
    assert max(on_ranks(2, share_of_the_expanded_size, plan)) < 0.1
