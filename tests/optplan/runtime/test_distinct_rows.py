"""Tables whose holders send distinct rows give the numbers of unsharded PyTorch."""

import random

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from optplan import Optimizer, ShardingType, Table
from optplan.runtime import Batch, ShardedEmbeddings, TableSettings
from optplan.runtime.comm.deduplicate import Deduplicator
from optplan.runtime.comm.id_ranges import IdRanges
from optplan.runtime.inputs import input_dist
from optplan.runtime.step import messages
from tests.optplan.runtime.lookups import test_managed, test_quant
from tests.optplan.runtime.plans import (
    assorted_tables,
    batch_of,
    changed,
    even_plan,
    plan_of,
    random_tables,
    topology_of,
)
from tests.optplan.runtime.pretend_device import GPU, pretend_device, pretending
from tests.optplan.runtime.reference import (
    all_state,
    loss_of,
    this_rank,
    train_and_compare,
    train_from_files,
)
from tests.optplan.runtime.traffic import exchanges_by

SHARDED = [kind for kind in ShardingType if kind != "data_parallel"]
OPTIMIZERS = list(Optimizer)


@pytest.mark.parametrize("sharding_type", SHARDED)
def test_every_sharding_type(on_ranks, sharding_type):
    number = SHARDED.index(sharding_type)
    plan = plan_of(4, assorted_tables(sharding_type), sharding_type, optimizer=OPTIMIZERS[number % 4], distinct=1)
    on_ranks(4, train_and_compare, plan, number % 2 == 0)


@pytest.mark.parametrize("seed", range(4))
def test_random_plans_with_both_exchanges(on_ranks, seed):
    world_size = [4, 4, 2, 1][seed]
    plan = plan_of(world_size, random_tables(seed), seed=seed, optimizer=OPTIMIZERS[seed], distinct=0.6)
    on_ranks(world_size, train_and_compare, plan, seed % 2 == 1, seed, seed % 3 == 0)


SETTINGS = {"mean": TableSettings(frozen=True), "history": TableSettings(frozen=True), "sum": TableSettings(0.3, 0.5)}


def test_frozen_and_decayed_tables(on_ranks):
    plan = plan_of(4, assorted_tables(), "row_wise", optimizer="adagrad", distinct=1)
    on_ranks(4, train_and_compare, plan, False, 0, False, SETTINGS)


def test_on_the_pretend_device(on_ranks):
    plan = plan_of(4, assorted_tables(), seed=4, optimizer="adagrad", distinct=0.8)
    on_ranks(4, pretending, train_and_compare, plan, True, 0, True, SETTINGS)


def test_cached_tables(on_ranks, tmp_path):
    plan = plan_of(4, assorted_tables(), seed=1, optimizer="rowwise_adagrad", distinct=1)
    on_ranks(4, train_from_files, changed(plan, compute_kernel="key_value", cache_load_factor=0.3), tmp_path)
    managed = changed(test_managed.cuda_plan(1, "fused_uvm_caching", "sgd"), exchange="distinct_rows")
    pretending(test_managed.train_on, None, managed)


def test_serving(on_ranks):
    plan = plan_of(4, random_tables(41, test_quant.DTYPES), seed=1, inference=True, distinct=1)
    on_ranks(4, test_quant.serve, plan, 1)


def train_concatenated(plans):
    """The gradient of a sum has strides of zero, and the timed step takes each phase apart."""
    results = []
    for plan in plans:
        embeddings = ShardedEmbeddings(plan, 0.1, concatenate={"all": ["mean", "up", "right", "dim10", "sum"]})
        outputs = embeddings(batch_of(plan.job.tables, 3 + this_rank()))
        sum(output.sum() for output in outputs.values()).backward()
        with embeddings.timed():
            loss_of(embeddings(batch_of(plan.job.tables, 7 + this_rank())), 0).backward()
        results.append((outputs, all_state(embeddings)))
    assert_close(*results)


def test_concatenated_outputs_and_timed_steps(on_ranks):
    tables = [table for table in assorted_tables() if table.dtype == "fp32"]
    on_ranks(2, train_concatenated, [plan_of(2, tables, distinct=chance) for chance in (0, 0.7)])


def sent_in_a_step(plan, frozen):
    embeddings = ShardedEmbeddings(plan, 0.01, per_table={"t": TableSettings(frozen=frozen)})
    embeddings.requires_grad_()  # so that backward runs even for a frozen table
    batch = Batch.from_bags({"a": [[1, 1, 2], [], [9]], "b": [[2], [9, 9], [1, 0]]}, weights={})
    with exchanges_by(input_dist) as ids, exchanges_by(messages) as vectors:
        sum(output.sum() for output in embeddings(batch).values()).backward()
    return [ids[1], *vectors]


def test_each_id_of_a_table_is_sent_once_and_its_row_comes_straight_back(on_ranks):
    table = Table("t", 12, 8, feature_names=["a", "b"], weighted=True)
    plan = even_plan(topology_of(4), [(table, "row_wise", [0])], distinct=["t"])
    ids, rows, gradients = np.swapaxes(on_ranks(4, sent_in_a_step, plan, False), 0, 1)
    assert (ids == 4 * np.array([3, 0, 0, 1]) * (1 - np.eye(4))).all()
    assert (gradients == 8 * ids).all() and (rows == gradients.T).all()
    assert len(on_ranks(4, sent_in_a_step, plan, True)[0]) == 2


def test_the_caller_may_reuse_its_batch_before_backward():
    embeddings = ShardedEmbeddings(plan_of(1, [Table("t", 4, 4, weighted=True)], "table_wise", distinct=1), 1)
    before, batch = embeddings.full_weight("t"), Batch.from_bags({"t": [[1, 1], [3]]}, {"t": [[2, 3], [7]]})
    output = embeddings(batch)["t"]
    for tensor in (batch.ids, batch.lengths, batch.weights):
        tensor.zero_()
    output.sum().backward()
    assert_close((before - embeddings.full_weight("t"))[:, 0], torch.tensor([0.0, 5, 0, 7]))


@pytest.mark.parametrize("seed", range(10))
def test_both_ways_to_deduplicate_find_each_range_its_ids(seed):
    rng = random.Random(seed)
    rows = [rng.choice([1, 7, 300, 2**40]) for _ in range(4)]
    bounds = [[0, *sorted({rng.randrange(size) for _ in range(rng.randint(0, 5))} - {0}), size] for size in rows]
    ids = [
        rng.choices([rng.randrange(size) for _ in range(90)], k=rng.choice([0, 1, 200]) * (seed > 0)) for size in rows
    ]
    flat, sizes = torch.tensor([row for each in ids for row in each], dtype=torch.int64), np.array(list(map(len, ids)))
    with pretend_device():
        sorting = Deduplicator(list(map(IdRanges, bounds)), GPU).run(flat.to(GPU), sizes)
    for found, counts, places in (sorting, Deduplicator(list(map(IdRanges, bounds)), flat.device).run(flat, sizes)):
        ranges = [(table, first) for table, edges in enumerate(bounds) for first in edges[:-1]]
        listed = [each for each, count in zip(ranges, counts.tolist(), strict=True) for _ in range(count)]
        named = [(table, first + row) for (table, first), row in zip(listed, found.tolist(), strict=False)]
        expected = [(table, row) for table, each in enumerate(ids) for row in each]
        assert [named[place] for place in places.tolist()] == expected and len(named) == len(set(expected))
        assert all(
            first == max(e for e in bounds[t] if e <= row) for (t, first), (_, row) in zip(listed, named, strict=True)
        )
