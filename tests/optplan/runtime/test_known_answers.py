"""Small inputs whose right values are known, each standing for a kind of fault that sharded embeddings have had."""

import pytest
import torch
from torch.testing import assert_close

from optplan import Constraints, Placement, Plan, ShardingType, Table, Topology, optimize
from optplan.measure.bench.memory import allocated_bytes
from optplan.models.sharding.splits import make_shards, row_shards
from optplan.runtime import Batch, ShardedEmbeddings
from optplan.runtime.synthetic import random_batch
from tests.optplan.runtime.plans import plan_of, random_weights, topology_of
from tests.optplan.runtime.reference import this_rank, train_and_compare

QUICKLY = {"solver": "greedy", "time_limit": 1, "optimizer": "sgd", "batch_size": 4}


def test_odd_dims_are_padded_inside_and_counted():
    embeddings = ShardedEmbeddings(plan_of(1, [Table("one", 100, 1), Table("ten", 100, 10)], "table_wise"))
    outputs = embeddings(Batch.from_bags({"one": [[1], [2, 3]], "ten": [[4], []]}))
    assert [output.shape for output in outputs.values()] == [(2, 1), (2, 10)]
    assert allocated_bytes(embeddings) == embeddings.plan.state_bytes[0] == 100 * (4 + 12) * 4


def look_up_every_column(plan):
    table = plan.job.tables[0]
    weight = torch.arange(table.rows)[:, None] + torch.arange(table.dim) / 2**14
    embeddings = ShardedEmbeddings(plan, learning_rate=1, weights={table.name: weight})
    rows, batch = [0, 17, table.rows - 1], Batch.from_bags({table.name: [[0], [17], [table.rows - 1]]})
    output = embeddings(batch)[table.name]
    assert torch.equal(output, weight[rows])
    gradient = torch.arange(table.dim).float().expand(3, -1)
    output.backward(gradient)
    assert_close(embeddings(batch)[table.name], weight[rows] - gradient)


@pytest.mark.parametrize(
    ("rows", "dim", "widest", "pieces"), [(40_960, 1280, None, 1), (40_960, 1280, 512, 3), (20, 16_384, None, 2)]
)
def test_every_column_of_a_wide_table_is_right(on_ranks, rows, dim, widest, pieces):
    types = ["table_wise"] if pieces == 1 else ["column_wise"]
    constraints = {"wide": Constraints(max_partition=widest, sharding_types=types)}
    plan = optimize(topology_of(1), [Table("wide", rows, dim)], constraints=constraints, **QUICKLY)
    assert len(plan["wide"].shards) >= pieces
    on_ranks(1, look_up_every_column, plan)


def test_a_table_split_unevenly_to_fit_trains(on_ranks):
    """48 on ranks of 40 and 16, in MiB."""
    topology = Topology(2, device="cpu", ddr=["40 MiB", "16 MiB"], reserved_fraction=0)
    constraints = {"big": Constraints(sharding_types=["row_wise"])}
    plan = optimize(topology, [Table("big", 48 * 2**20 // 512, 128)], constraints=constraints, **QUICKLY)
    assert plan["big"].shards[0].size[0] > 2 * plan["big"].shards[1].size[0]
    on_ranks(2, train_and_compare, plan)


def step_on_three_rows(plan):
    embeddings = ShardedEmbeddings(plan, learning_rate=8, weights={"tiny": torch.ones(3, 4)})
    output = embeddings(Batch.from_bags({"tiny": [[this_rank() % 3, 2]]}))["tiny"]
    output.sum().backward()
    return output.tolist(), embeddings.full_weight("tiny")[:, 0].tolist()


def test_three_rows_over_eight_ranks(on_ranks):
    table, topology = Table("tiny", 3, 4), topology_of(8)
    shards = make_shards(table, ShardingType.ROW_WISE, topology)
    assert [shard.size[0] for shard in shards].count(0) == 5
    plan = Plan.from_placements(topology, [table], [Placement("tiny", "row_wise", "fused", shards)], optimizer="sgd")
    assert on_ranks(8, step_on_three_rows, plan) == [([[2.0] * 4], [1 - 3, 1 - 3, 1 - 10])] * 8


def look_up_twos(plan):
    embeddings = ShardedEmbeddings(plan, 0.01, weights={name: torch.full((10, 4), 2.0) for name in plan})
    outputs = embeddings(Batch.from_bags({"mean": [[0, 1, 9]], "sum": [[0, 1, 9]]}))
    return outputs["mean"].tolist(), outputs["sum"].tolist()


def test_the_mean_of_a_bag_that_spans_two_row_shards(on_ranks):
    tables = [Table("mean", 10, 4, pooling="mean"), Table("sum", 10, 4)]
    placements = [Placement(table.name, "row_wise", "fused", row_shards(table, [0, 1], [5, 5])) for table in tables]
    plan = Plan.from_placements(topology_of(2), tables, placements)
    assert on_ranks(2, look_up_twos, plan) == [([[2.0] * 4], [[6.0] * 4])] * 2


def one_step_of_sgd(plan):
    embeddings = ShardedEmbeddings(plan, learning_rate=1, weights={"t": torch.zeros(8, 8)})
    (embeddings(Batch.from_bags({"t": [[0], [7 - this_rank()]]}))["t"] * (1 + this_rank())).sum().backward()
    return embeddings.full_weight("t")


@pytest.mark.parametrize("sharding_type", ShardingType)
def test_a_step_applies_the_mean_over_ranks(on_ranks, sharding_type):
    expected = -torch.tensor([1 + 2 + 3 + 4, 0, 0, 0, 4, 3, 2, 1])[:, None].expand(8, 8) / 4
    for weight in on_ranks(4, one_step_of_sgd, plan_of(4, [Table("t", 8, 8)], sharding_type)):
        assert torch.equal(weight, expected)


def step_with_two_batch_sizes(plan):
    weight = random_weights(plan.job.tables)["t"].requires_grad_()
    embeddings = ShardedEmbeddings(plan, learning_rate=1, weights={"t": weight})
    for rank in range(4):
        batch = random_batch(plan.job.tables, 1, seed=rank)
        expected = weight[batch.ids]
        expected.square().sum().div(4096 * 4).backward()
        if rank == this_rank():
            outputs = embeddings(batch)
            assert {key: len(output) for key, output in outputs.items()} == {"user": 8, "item": 4096}
            found = torch.cat(list(outputs.values()))
            assert torch.equal(found, expected)
            found.square().sum().div(4096).backward()
    assert_close(embeddings.full_weight("t"), weight - weight.grad)


@pytest.mark.parametrize("sharding_type", ShardingType)
def test_features_with_batch_sizes_8_and_4096(on_ranks, sharding_type):
    table = Table("t", 50, 8, feature_names=["user", "item"], batch_sizes=[8, 4096])
    on_ranks(4, step_with_two_batch_sizes, plan_of(4, [table], sharding_type))
