import copy
import io
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

from optplan import InvalidInput, Table, Topology
from optplan.runtime import Batch, IdStats, ShardedEmbeddings, TableSettings
from tests.optplan.runtime.plans import even_plan, plan_of
from tests.optplan.runtime.raw.twin import bags_of, loss_of, some_ids
from tests.optplan.runtime.reference import this_rank

IDS = some_ids(400)


def plan_for(world_size, kind, rows=60, optimizer="adam", distinct=False, **options):
    tables = [
        Table("t", rows, 16, ids="raw", feature_names=["a", "b"]),
        Table("h", rows, 16, ids="raw", pooling="none"),
    ]
    ranks = {"column_wise": [0, world_size - 1], "table_wise": [world_size - 1], "row_wise": [0]}[kind]
    choices = [(table, kind, ranks) for table in tables]
    return even_plan(Topology(world_size, device="cpu"), choices, ["t"] * distinct, optimizer=optimizer, **options)


def build(plan, **settings):
    return ShardedEmbeddings(plan, 0.1, per_table={"*": TableSettings(**settings)})


def train(embeddings, steps):
    for step in steps:
        bags = bags_of(embeddings.plan.job.tables, IDS[: 200 + 10 * step], step, this_rank(), samples=10)
        loss_of(embeddings(Batch.from_bags(**bags))).backward()


def contents(embeddings):
    """What lookups find, which also shows that ids are routed to the ranks that have them."""
    with torch.no_grad():
        rows = embeddings(Batch.from_bags({feature: [[each] for each in IDS] for feature in "abh"}))
    assert torch.equal(rows["a"], embeddings.read_rows("t", IDS))
    return rows["a"].tolist(), rows["h"].tolist(), embeddings.id_stats("t"), embeddings.id_stats("h")


def states_by_id(embeddings):
    ids = get_model_state_dict(embeddings, options=StateDictOptions(full_state_dict=True))["embedding_bags.t.raw_ids"]
    states = torch.cat(list(embeddings.full_optimizer_state("t").values()), 1).tolist()
    return {each: (heat, state) for (each, heat), state in zip(ids.tolist(), states, strict=True) if heat}


def _resume(folder):
    for kind, evict in [("row_wise", "lfu"), ("column_wise", "lru"), ("table_wise", "lfu")]:
        plan, settings = plan_for(2, kind, optimizer="sgd"), {"admit_after": 2, "evict": evict, "max_age": 7}
        unbroken, *resumed = (build(plan, **settings) for _ in range(4))
        train(unbroken, range(10))
        train(resumed[0], [30])
        unbroken.save(folder / kind)
        resumed[0].load(folder / kind)
        torch.save(unbroken.state_dict(), file := io.BytesIO())
        resumed[1].load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        dcp.save(unbroken.state_dict(), checkpoint_id=folder / f"torch_{kind}")
        dcp.load(state := resumed[2].state_dict(), checkpoint_id=folder / f"torch_{kind}")
        resumed[2].load_state_dict(state)
        for embeddings in (unbroken, *resumed):
            train(embeddings, range(10, 16))
        assert unbroken.id_stats("t").evicted > 0
        assert [contents(each) for each in resumed] == [contents(unbroken)] * 3


def test_a_resumed_run_equals_an_unbroken_one(on_ranks, tmp_path):
    on_ranks(2, _resume, tmp_path)


def _save_full_table(folder):
    embeddings = build(plan_for(2, "row_wise"))
    train(embeddings, range(8))
    embeddings.save(folder)
    assert embeddings.id_stats("t").used == 60
    return contents(embeddings), states_by_id(embeddings)


def _load_on_three(folder, expected):
    for kind, rows, distinct in [("row_wise", 60, False), ("row_wise", 60, True), ("column_wise", 99, False)]:
        plan = plan_for(3, kind, rows, distinct=distinct)
        embeddings, again, by_state_dict = build(plan), build(plan), build(plan)
        embeddings.load(folder)
        assert (contents(embeddings), states_by_id(embeddings)) == expected
        embeddings.save(folder / "again")
        again.load(folder / "again")
        by_state_dict.load_state_dict(copy.deepcopy(embeddings.state_dict()))
        assert contents(by_state_dict) == expected[0]
        train(embeddings, [9])
        train(again, [9])
        assert contents(again) == contents(embeddings)


def test_a_full_table_goes_from_two_ranks_to_three_and_loses_no_id(on_ranks, tmp_path, monkeypatch):
    expected = on_ranks(2, _save_full_table, tmp_path)[0]
    on_ranks(3, _load_on_three, tmp_path, expected)
    monkeypatch.setattr("optplan.runtime.lookups.base.CHUNK_VALUES", 50)
    alone = build(plan_for(1, "column_wise"))
    alone.load(tmp_path)
    assert (contents(alone), states_by_id(alone)) == expected


def _reshard():
    embeddings = build(plan_for(2, "table_wise"), evict="lfu")
    train(embeddings, range(8))
    expected = contents(embeddings), states_by_id(embeddings)
    for kind, rows in [("column_wise", 60), ("row_wise", 60), ("row_wise", 60), ("table_wise", 70)]:
        embeddings.reshard(plan_for(2, kind, rows))
        assert (contents(embeddings), states_by_id(embeddings)) == expected
    with pytest.raises(InvalidInput, match="has room for 59 ids"):
        embeddings.reshard(plan_for(2, "row_wise", 59))
    with pytest.raises(RuntimeError, match="another split"):
        build(plan_for(2, "row_wise", 70)).load_state_dict(embeddings.state_dict())
    assert contents(embeddings) == expected[0]


def test_reshard_takes_the_ids_along(on_ranks):
    on_ranks(2, _reshard)


def one_table(rows, ids="raw", inference=False, **settings):
    table = Table("t", rows, 8, ids=ids, dtype="int8" if inference else "fp32")
    plan = plan_of(1, [table], "column_wise", optimizer="adagrad", inference=inference)
    return ShardedEmbeddings(plan, None if inference else 0.1, per_table={"t": TableSettings(**settings)})


def step(embeddings, *batches):
    for ids in batches:
        embeddings(Batch.from_bags({"t": [ids]}))["t"].sum().backward()


@pytest.mark.parametrize(("evict", "kept"), [("lru", [3, 4]), ("lfu", [1, 4])])
def test_too_small_a_table_raises_unless_it_may_drop_the_coldest(tmp_path, evict, kept):
    large, small = one_table(9, evict=evict), one_table(2, evict=evict)
    step(large, [1], [1, 2], [3], [4])
    large.save(tmp_path)
    step(small, [5])
    with pytest.raises(InvalidInput, match=r"room for 2 ids, and was given 4.*drop_coldest=True"):
        small.load(tmp_path)
    assert small.read_rows("t", [5]).all()
    small.load(tmp_path, drop_coldest=True)
    assert torch.equal(small.read_rows("t", kept), large.read_rows("t", kept)) and not small.read_rows("t", [5]).any()
    assert small.id_stats("t") == IdStats(used=2, admitted=4, evicted=2)


def test_counts_and_ages_go_to_another_capacity(tmp_path):
    before, after = one_table(4, admit_after=3, max_age=3), one_table(7, admit_after=3, max_age=3)
    step(before, [1], [1], [1, 2], [2, 3])
    before.save(tmp_path)
    after.load(tmp_path)
    step(after, [2, 3], [])
    assert after.read_rows("t", [1, 2, 3]).any(1).tolist() == [True, True, False]
    step(after, [])
    assert after.read_rows("t", [1, 2, 3]).any(1).tolist() == [False, True, False]


def test_a_stored_checkpoint_of_raw_ids_opens():
    """It was saved from a table like `before`."""
    before, after = one_table(4), one_table(4)
    step(before, [-1, 2**63 - 1], [-1, 2**63 - 1, 5])
    after.load(Path(__file__).parent / "version_2")
    assert after.id_stats("t") == IdStats(used=3, admitted=3)
    torch.testing.assert_close(after.read_rows("t", [-1, 2**63 - 1]), before.read_rows("t", [-1, 2**63 - 1]))


def test_a_plan_for_inference_loads_raw_ids(tmp_path):
    trained, served = one_table(9), one_table(5, inference=True)
    step(trained, [-1, 2**60])
    trained.save(tmp_path)
    served.load(tmp_path)
    batch = Batch.from_bags({"t": [[-1], [7], [2**60]]})
    torch.testing.assert_close(served(batch), trained.eval()(batch), atol=0.01, rtol=0)
    assert served.id_stats("t").used == 2


def test_raw_and_ordinary_tables_do_not_load_each_other(tmp_path):
    for saved, loaded in [("raw", "rows"), ("rows", "raw")]:
        one_table(4, saved).save(tmp_path)
        with pytest.raises(InvalidInput, match="raw ids"):
            one_table(4, loaded).load(tmp_path)
        with pytest.raises(RuntimeError, match="raw ids"):
            one_table(4, loaded).load_state_dict(one_table(4, saved).state_dict(), strict=False)
