import random

import pytest
import torch
from torch.distributed.algorithms import Join

from optplan import InvalidInput, OptplanError, Table
from optplan.runtime import Batch, IdStats, ShardedEmbeddings, TableSettings
from optplan.runtime.lookups.initial_weights import initial_rows
from tests.optplan.runtime.plans import even_plan, plan_of, topology_of
from tests.optplan.runtime.pretend_device import pretending
from tests.optplan.runtime.raw.twin import Twins, some_ids
from tests.optplan.runtime.reference import this_rank

TYPES = ["table_wise", "column_wise", "row_wise"]


def tables_of(rows, sequences=True):
    tables = [
        Table("sum", rows, 16, ids="raw", feature_names=["left", "right"]),
        Table("mean", rows, 10, ids="raw", pooling="mean", weighted=True),
        Table("ordinary", 9, 8, feature_names=["shared"]),
        Table("beside", rows, 8, ids="raw", feature_names=["shared", "own"]),
        Table("history", rows, 8, ids="raw", pooling="none", feature_names=["clicks", "views"]),
        Table("more_history", rows, 8, ids="raw", pooling="none"),
    ]
    return tables if sequences else tables[:4]


def _below_capacity(world_size):
    for seed, (sharding_type, distinct) in enumerate((kind, chance) for kind in TYPES for chance in (0, 0.7)):
        tables = tables_of(400)
        plan = plan_of(world_size, tables, sharding_type, seed=seed, optimizer="adagrad", distinct=distinct)
        if sharding_type == "row_wise":
            names = [table.name for table in tables if distinct and table.name != "beside"]
            choices = [(table, "row_wise", [0]) for table in tables]
            plan = even_plan(topology_of(world_size), choices, names, optimizer="adagrad")
        twins = Twins(plan, some_ids(24), by_optimizer=seed % 2, compact=["views"])
        for number in range(2):
            loss = twins.forward(number)
            twins.embeddings.prefetch(twins.batch(number + 1))
            loss.backward()
            twins.step()
        twins.compare_state()
        assert twins.embeddings.id_stats("sum").evicted == twins.embeddings.id_stats("sum").missed == 0
        twins.embeddings.close()


@pytest.mark.parametrize("world_size", [1, 2, 4])
def test_below_capacity_a_table_is_a_dictionary_of_rows(on_ranks, world_size):
    on_ranks(world_size, _below_capacity, world_size) if world_size > 1 else _below_capacity(1)


def _random_run(world_size, seed):
    rng = random.Random(seed)
    kind = [*TYPES, "grid_shard"][seed % (4 if world_size == 4 else 3)]
    tables = tables_of(rng.choice([9, 30]), sequences=kind != "grid_shard")
    plan = plan_of(world_size, tables, kind, seed=seed, optimizer="adagrad", distinct=0.4)
    settings = {"admit_after": rng.choice([1, 2]), "evict": rng.choice(["lru", "lfu"])}
    twins = Twins(plan, some_ids(60), rng.random() < 0.5, max_age=rng.choice([None, 2]), **settings)
    for number in range(0, 60, 10):
        losses = [twins.forward(number + extra) for extra in range(rng.choice([1, 1, 2]))]
        twins.embeddings.prefetch(twins.batch(number + rng.choice([5, 10])))  # the first is dropped
        if rng.random() < 0.3:
            with torch.no_grad():
                twins.forward(number + 6, trains=False)
        if twins.optimizer:
            losses.pop().backward()
            losses.append(twins.forward(number + 7))
        sum(losses).backward()
        twins.step()
    twins.compare_state()
    twins.embeddings.close()
    return twins.twins["sum"].stats


def _random_runs(world_size):
    total = sum(
        (_random_run(world_size, seed) for seed in {1: range(4), 2: (8, 10), 4: (17, 19)}[world_size]), IdStats()
    )
    assert min(total.evicted, total.missed) > 0


@pytest.mark.parametrize("world_size", [1, 2, 4])
def test_random_runs_admit_and_evict_as_the_reference_does(on_ranks, world_size):
    on_ranks(world_size, _random_runs, world_size) if world_size > 1 else _random_runs(1)


def test_a_random_run_on_the_paths_for_cuda(on_ranks):
    on_ranks(2, pretending, _random_run, 2, 11)


def one_table(rows, world_size=1, kind="table_wise", rate=1.0, dtype="fp32", optimizer="sgd", **settings):
    table = Table("t", rows, 8, ids="raw", dtype=dtype)
    choices = [(table, kind, range(world_size) if kind == "column_wise" else [0])]
    plan = even_plan(topology_of(world_size), choices, optimizer=optimizer)
    return ShardedEmbeddings(plan, rate, per_table={"t": TableSettings(**settings)})


def look_up(embeddings, ids):
    return embeddings(Batch.from_bags({"t": [[each] for each in ids]}))["t"]


def present(embeddings, ids):
    return [each for each, row in zip(ids, embeddings.read_rows("t", ids), strict=True) if row.all()]


def _fill_to_nine_tenths():
    embeddings = one_table(10_000, 4, "row_wise")
    look_up(embeddings, [(4 * index + this_rank()) << 32 for index in range(2250)]).sum().backward()
    assert embeddings.id_stats("t") == IdStats(used=9000, admitted=9000)


def _drop_an_output_on_one_rank():
    embeddings = one_table(2, 2, "column_wise")
    outputs = [look_up(embeddings, [1, 2])][: this_rank()]
    assert not look_up(embeddings, [3]).any()
    outputs.clear()
    embeddings.train(this_rank() == 0)
    assert look_up(embeddings, [3]).all()


def _train_unevenly():
    for kind in ("column_wise", "row_wise"):
        embeddings = one_table(16, 2, kind)
        with Join([embeddings]):
            for step in range(1 + 19 * this_rank()):
                output = look_up(embeddings, [step, -step])
                assert output.all()
                output.sum().backward()
        assert present(embeddings, [1, 19, -19]) == [19, -19]


def test_row_shards_evict_nothing_before_nine_tenths_are_in_use(on_ranks):
    on_ranks(4, _fill_to_nine_tenths)


def test_column_shards_agree_where_their_ranks_differ(on_ranks):
    on_ranks(2, _drop_an_output_on_one_rank)


def test_a_rank_that_has_joined_goes_on_admitting(on_ranks):
    on_ranks(2, _train_unevenly)


def test_lookups_outside_training_change_nothing():
    embeddings = one_table(2, admit_after=2)
    for ids in ([1], [1, 2], [2]):
        look_up(embeddings, ids).sum().backward()
    before = embeddings.id_stats("t")
    with torch.no_grad():
        assert look_up(embeddings, [1, 3]).any(1).tolist() == [True, False]
    with torch.inference_mode():
        look_up(embeddings, [1, 3])
    look_up(embeddings.eval(), [1, 3])
    look_up(embeddings.train().requires_grad_(False), [1, 3])
    assert embeddings.id_stats("t") == before
    assert not look_up(embeddings.requires_grad_(True), [3]).any()
    look_up(embeddings, [3])
    assert present(embeddings, [1, 2, 3]) == [2, 3]


def test_a_forward_holds_its_rows_until_its_last_backward():
    embeddings = one_table(2)
    first = look_up(embeddings, [1])
    first.sum().backward(retain_graph=True)
    for each in (2, 3, 4):
        look_up(embeddings, [each]).sum().backward()
    first.sum().backward()
    torch.testing.assert_close(embeddings.read_rows("t", [1]), first.detach() - 2)
    look_up(embeddings, [5])
    assert present(embeddings, [1, 2, 3, 4, 5]) == [4, 5]


def test_a_late_backward_does_not_train_the_next_id_in_its_row():
    tables = [Table("t", 1, 8, ids="raw"), Table("other", 1, 8)]
    embeddings = ShardedEmbeddings(plan_of(1, tables, "table_wise"), 1.0)
    first = embeddings(Batch.from_bags({"t": [[1]], "other": [[0]]}))
    first["other"].sum().backward()
    second = embeddings(Batch.from_bags({"t": [[2]], "other": [[0]]}))["t"].detach()
    first["t"].sum().backward()
    assert second.all() and torch.equal(embeddings.read_rows("t", [2]), second)


def test_a_gradient_is_not_applied_again_after_its_rows_may_have_gone():
    embeddings = one_table(1, rate=None)
    optimizer = torch.optim.SGD(embeddings.parameters(), 1.0)
    look_up(embeddings, [1]).sum().backward()
    optimizer.step()
    assert look_up(embeddings, [2]).all()
    with pytest.raises(OptplanError, match="call zero_grad"):
        optimizer.step()


@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
@pytest.mark.parametrize("optimizer", ["rowwise_adagrad", "adam"])
def test_a_reused_row_starts_anew(dtype, optimizer):
    embeddings = one_table(1, dtype=dtype, optimizer=optimizer)
    look_up(embeddings, [-7, 8]).sum().backward()
    assert all(state.all() for state in embeddings.full_optimizer_state("t").values())
    expected = initial_rows(embeddings.plan.job.table("t"), torch.tensor([9]), range(8), 0)
    assert torch.equal(look_up(embeddings, [9]), expected if dtype == "fp32" else expected.half().float())
    assert not any(state.any() for state in embeddings.full_optimizer_state("t").values())


def test_settings_that_cannot_work_are_refused():
    for settings in ({"admit_after": 0}, {"evict": "fifo"}, {"max_age": 1.5}):
        with pytest.raises(InvalidInput, match=next(iter(settings))):
            TableSettings(**settings)
    with pytest.raises(InvalidInput, match="need a table with ids='raw'"):
        ShardedEmbeddings(plan_of(1, [Table("t", 4, 8)]), per_table={"t": TableSettings(max_age=3)})
    with pytest.raises(InvalidInput, match="write_rows"):
        ShardedEmbeddings(one_table(4).plan, weights={"t": torch.zeros(4, 8)})
