from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from torch.testing import assert_close

from optplan import InvalidInput, Optimizer, OptplanError, Placement, Plan, Shard, Table, diff
from optplan.runtime import Batch, ShardedEmbeddings
from optplan.runtime.lookups import base
from optplan.runtime.state import reshard
from optplan.runtime.state.table_state import HeldShard
from tests.optplan.runtime.plans import assorted_tables, batch_of, even_plan, plan_of, topology_of
from tests.optplan.runtime.reference import SideBySide, all_state, this_rank
from tests.optplan.runtime.traffic import distributed_calls, exchanges_by


def train_across_a_move(old, new):
    run = SideBySide(old).train(2, prefetch=True)
    before = all_state(run.embeddings)
    with exchanges_by(reshard) as exchanges, patch.object(base, "CHUNK_VALUES", 150):
        run.embeddings.reshard(new)
    assert run.embeddings.plan == new
    assert_close(all_state(run.embeddings), before, atol=0, rtol=0)
    run.train(2).compare_state()
    return sum(map(sum, exchanges))


@pytest.mark.parametrize(("world_size", "optimizer"), [*((2, optimizer) for optimizer in Optimizer), (4, "adam")])
def test_training_goes_on_with_the_same_numbers_and_only_the_diff_is_sent(on_ranks, world_size, optimizer):
    tables = assorted_tables()
    if optimizer == "rowwise_adagrad":  # a new column split changes this optimizer, so the dims allow none
        tables = [replace(table, dim=table.dim + 1) for table in tables]
    old, new = (plan_of(world_size, tables, seed=seed, optimizer=optimizer) for seed in (1, 2))
    assert sum(on_ranks(world_size, train_across_a_move, old, new)) == diff(old, new).moved_bytes > 0


def calls_of_a_move(old, new):
    embeddings = ShardedEmbeddings(old, 0.01)
    with distributed_calls() as calls:
        embeddings.reshard(new)
    return calls


def test_a_move_between_two_ranks_is_made_of_collectives_that_all_ranks_call(on_ranks):
    old, new = (even_plan(topology_of(4), [(Table("t", 9, 8), "table_wise", [rank])]) for rank in (1, 2))
    first, *others = on_ranks(4, calls_of_a_move, old, new)
    assert others == [first] * 3 and set(first) == {"all_gather_object", "all_to_all_single"}


def step(embeddings):
    sum(output.square().sum() for output in embeddings(batch_of(embeddings.plan.job.tables, 3)).values()).backward()


def states_around_a_move(old, new):
    embeddings = ShardedEmbeddings(old, 0.01)
    step(embeddings)
    before = all_state(embeddings)
    embeddings.reshard(new)
    return before, all_state(embeddings), all_state(ShardedEmbeddings(new, 0.01))


def test_tables_may_be_added_dropped_grown_and_shrunk(on_ranks):
    old = [Table("grown", 10, 8), Table("shrunk", 20, 16), Table("dropped", 5, 4)]
    new = [Table("grown", 25, 12), Table("shrunk", 7, 8), Table("added", 5, 4)]
    plans = plan_of(2, old, "row_wise", optimizer="adagrad"), plan_of(2, new, "column_wise", optimizer="adagrad")
    before, after, expected = on_ranks(2, states_around_a_move, *plans)[0]
    for part in ("weight", "sum"):
        expected["grown"][part][:10, :8] = before["grown"][part]
        expected["shrunk"][part] = before["shrunk"][part][:7, :8]
    assert_close(after, expected, atol=0, rtol=0)


def split_columns(*widths):
    starts = [sum(widths[:index]) for index in range(len(widths))]
    shards = [Shard(index % 2, (0, starts[index]), (9, width)) for index, width in enumerate(widths)]
    return Plan.from_placements(topology_of(2), [Table("t", 9, 16)], [Placement("t", "column_wise", "fused", shards)])


def test_row_wise_state_is_averaged_over_a_new_column_split(on_ranks):
    before, after, _ = on_ranks(2, states_around_a_move, split_columns(4, 12), split_columns(8, 8))[0]
    left, right = before["t"]["sum"].T
    assert left.any()
    assert_close(after["t"]["sum"], torch.stack([(left + right) / 2, right], 1))


@pytest.mark.parametrize("options", [{"optimizer": "adam"}, {"inference": True}])
def test_another_optimizer_or_none_keeps_only_the_weights(on_ranks, options):
    tables = [Table("t", 9, 16)]
    plans = plan_of(2, tables, "table_wise", optimizer="adagrad"), plan_of(2, tables, "row_wise", **options)
    before, after, fresh = on_ranks(2, states_around_a_move, *plans)[0]
    assert_close(after["t"], fresh["t"] | {"weight": before["t"]["weight"]}, atol=0, rtol=0)


def fail_while_moving(old, new):
    run = SideBySide(old).train(1)
    write = HeldShard.write if this_rank() == 0 else lambda *_: 1 / 0
    with patch.object(HeldShard, "write", write), pytest.raises(Exception, match="division by zero"):
        run.embeddings.reshard(new)
    run.train(1).compare_state()


def test_a_failure_on_one_rank_leaves_the_old_plan_running(on_ranks):
    on_ranks(2, fail_while_moving, *(plan_of(2, assorted_tables(), seed=seed) for seed in (1, 2)))


def test_unchanged_lookups_are_kept_and_a_backward_cannot_straddle_a_move():
    tables = [Table("t", 9, 16)]
    embeddings = ShardedEmbeddings(plan_of(1, tables, "table_wise"), 0.01)
    lookups, output = embeddings.lookups, embeddings(Batch.from_bags({"t": [[1]]}))["t"]
    embeddings.reshard(plan_of(1, tables, "row_wise"))
    assert embeddings.lookups == lookups
    with pytest.raises(OptplanError, match="resharded"):
        output.sum().backward()
    with pytest.raises(InvalidInput, match="for 2 ranks"):
        embeddings.reshard(plan_of(2, tables))
