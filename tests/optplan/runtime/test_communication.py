"""The runtime communicates as the planner priced it."""

import pytest

from optplan import Placement, Plan, ShardingType, Table
from optplan.models.sharding.splits import make_shards
from optplan.runtime import Batch, ShardedEmbeddings
from optplan.runtime.comm.ranks import Channel
from tests.optplan.runtime.plans import plan_of, topology_of
from tests.optplan.runtime.traffic import exchanges_on

BAGS = 5
VECTORS = BAGS * 8 * 4  # the bytes of one feature for one rank


def step(embeddings):
    outputs = embeddings(Batch.from_bags({name: [[1, 9]] * BAGS for name in embeddings.plan}))
    sum(output.sum() for output in outputs.values()).backward()


def exchanges_of_a_step(plan, channel):
    embeddings = ShardedEmbeddings(plan)
    with exchanges_on(channel) as exchanges:
        step(embeddings)
    return exchanges


def even_plan(world_size, choices):
    topology = topology_of(world_size)
    tables = [Table(f"t{index}", 10, 8, module=module) for index, (module, _, _) in enumerate(choices)]
    placements = [
        Placement(table.name, kind, "fused", make_shards(table, ShardingType(kind), topology, first_ranks))
        for table, (_, kind, first_ranks) in zip(tables, choices, strict=True)
    ]
    return Plan.from_placements(topology, tables, placements)


@pytest.mark.parametrize("sharding_type", ["table_row_wise", "grid_shard"])
def test_sums_are_taken_within_a_host_before_they_cross(on_ranks, sharding_type):
    sent = on_ranks(4, exchanges_of_a_step, even_plan(4, [("m", sharding_type, [0])]), Channel.VECTORS)
    within, across = [(1, VECTORS)] * 2, [(2, VECTORS)]
    assert sent[0] == [within, across, within]
    assert sent[2] == [[(0, VECTORS)]]


MIXED = [("m", "table_wise", [0]), ("m", "table_wise", [1])] * 3 + [("m", "row_wise", [0]), ("n", "row_wise", [0])]


def test_there_is_one_exchange_for_each_phase(on_ranks):
    plan = even_plan(2, MIXED)
    forward = [[(1, 3 * VECTORS)], [(1, VECTORS)], [(1, VECTORS)]]
    assert on_ranks(2, exchanges_of_a_step, plan, Channel.VECTORS)[0] == forward * 2
    assert sum("comms" in phase.name for phase in plan.phases) == 2 * len(forward)
    assert len(on_ranks(2, exchanges_of_a_step, plan, Channel.IDS)[0]) == 2  # the sizes, and then the ids


def test_column_shards_on_one_rank_get_their_ids_once(on_ranks):
    sent = on_ranks(2, exchanges_of_a_step, even_plan(2, [("m", "column_wise", [1, 1])]), Channel.IDS)
    assert sent[0][1] == [(1, (BAGS + 2 * BAGS) * 4)]


def time_a_step(plan):
    embeddings = ShardedEmbeddings(plan)
    with embeddings.timed() as timer:
        step(embeddings)
    seconds = dict(timer.seconds)
    step(embeddings)
    assert timer.seconds == seconds
    return {str(key) for key, value in seconds.items() if value > 0}


def test_the_timer_names_the_phases_of_the_plan(on_ranks):
    plan = even_plan(2, MIXED)
    assert on_ranks(2, time_a_step, plan) == [{"input dist", *(phase.name for phase in plan.phases)}] * 2


def count_lookups(plan):
    return len(ShardedEmbeddings(plan).lookups)


def test_shards_of_all_types_widths_and_modules_share_a_tbe(on_ranks):
    tables = [Table(f"t{i}", 50, 8 + 4 * i, pooling=["sum", "mean"][i % 2], module=f"m{i % 3}") for i in range(12)]
    kinds = [kind for kind in ShardingType if kind != "data_parallel"] * 2
    placements = [plan_of(2, [table], kind)[table.name] for table, kind in zip(tables, kinds, strict=True)]
    assert on_ranks(2, count_lookups, Plan.from_placements(topology_of(2), tables, placements)) == [1, 1]


def test_tables_that_declare_very_different_batch_sizes_are_not_padded_to_one():
    tables = [Table(f"t{size}", 50, 8, batch_sizes=size) for size in (8, 9, 4096)]
    assert count_lookups(plan_of(1, tables, "table_wise")) == 2
