import json
from pathlib import Path

import pytest

from optplan import Constraints, InvalidInput, Plan, Table, Topology
from tests.optplan.sample_plans import ComputeOnly, Doubled, mixed_plan, plan_of, solved

FIXTURES = Path(__file__).parent.parent / "fixtures"


@pytest.fixture
def path(tmp_path):
    solved(mixed_plan()).save(tmp_path / "plan.json")
    return tmp_path / "plan.json"


@pytest.mark.parametrize(
    "plan",
    [
        mixed_plan(),
        solved(mixed_plan(batch_size=7, optimizer="adam", constraints={"u*": Constraints(ranks=[1, 3])})),
        solved(mixed_plan(perf_model="busiest_rank")),
        plan_of([Table('"%d"\n表\ud800', 3, 4, dtype="fp16"), Table("shards", 3, 4)], Topology(2, hbm=[2**33, 2**34])),
        plan_of([Table("a", 3, 4, pooling_factors=0)], a=("row_wise",)),
    ],
    ids=repr,
)
def test_a_saved_plan_loads_whole_and_saves_the_same(plan, tmp_path):
    plan.save(tmp_path / "a.json")
    loaded = Plan.load(tmp_path / "a.json")
    loaded.save(tmp_path / "b.json")
    assert (loaded, loaded.price, loaded.gap, loaded.report) == (plan, plan.price, plan.gap, plan.report)
    assert (loaded.job.tables, loaded.job.topology) == (plan.job.tables, plan.job.topology)
    assert (tmp_path / "a.json").read_bytes() == (tmp_path / "b.json").read_bytes()


def test_the_file_has_the_documented_keys(path):
    document, plan = json.loads(path.read_text()), solved(mixed_plan())
    figures = [document[key] for key in ("format_version", "critical_path_ms", "lower_bound_ms")]
    assert figures == [1, plan.critical_path_ms, plan.lower_bound_ms]
    assert document["placements"][-1] == {
        "table": "user",
        "sharding_type": "column_wise",
        "compute_kernel": "fused",
        "shards": [
            {"rank": 3, "offset": [0, 0], "size": [1000, 32]},
            {"rank": 1, "offset": [0, 32], "size": [1000, 32]},
        ],
    }


def test_version_1_still_loads():
    plan = Plan.load(FIXTURES / "plan_v1.json")
    assert plan.placements == mixed_plan().placements
    assert (plan.job.table("user").pooling_factors, plan.gap) == ((7,), pytest.approx(0.5))
    plan.validate(mixed_plan().job.topology, mixed_plan().job.tables, batch_size=64)


@pytest.mark.parametrize("model", [ComputeOnly(), Doubled()])
def test_a_plan_keeps_its_figures_without_its_perf_model(tmp_path, model):
    plan = mixed_plan(perf_model=model)
    plan.save(tmp_path / "plan.json")
    loaded = Plan.load(tmp_path / "plan.json")
    assert (loaded, loaded.phases) == (plan, plan.phases)
    loaded.validate(plan.job.topology, plan.job.tables, perf_model=model)
    with pytest.raises(InvalidInput, match=f"only the name of the perf model '{type(model).__name__}'"):
        mixed_plan(perf_model=loaded.job.perf_model)


def test_reformatting_is_no_edit(path):
    document = json.loads(path.read_text())
    document["placements"].reverse()
    path.write_text(json.dumps(document | {"note": "mine"}, indent=4, sort_keys=True), encoding="utf-16")
    assert Plan.load(path) == mixed_plan()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda d: d.update(format_version=2, placements=7), "format_version 2.*upgrade"),
        (lambda d: d.update(format_version=2, renamed=d.pop("placements")), "format_version 2.*upgrade"),
        (lambda d: d.pop("inputs"), "not a whole plan file.*from_placements"),
        (lambda d: d.pop("placements"), "not a plan file"),
        (lambda d: d.update(critical_path_ms=0.001), "critical_path_ms was edited"),
        (lambda d: d.update(lower_bound_ms=d["critical_path_ms"]), "figures were edited"),
        (lambda d: d.update(price=[]), "damaged: price"),
        (lambda d: d["inputs"].update(batch_size=1), "inputs were edited"),
        (lambda d: d["inputs"].update(future=1), "unknown key 'future'"),
        (lambda d: d["inputs"]["tables"][0].pop("rows"), r"tables\[0\].rows: required field missing"),
        (lambda d: d["inputs"]["tables"][1].update(rows=1000.5), r"tables\[1\].rows: expected int, not 1000.5"),
        (lambda d: d["inputs"]["tables"][1].update(dim=0), r"tables\[1\]: table .*dim must be between"),
        (lambda d: d["inputs"]["topology"].update(hbn=1), "topology: unknown key 'hbn'.*did you mean 'hbm'"),
        (lambda d: d["placements"].pop(), "'user' is placed 0 times"),
        (lambda d: d["placements"][2]["shards"][0].update(rank=2), "placements or figures were edited"),
        (lambda d: d["placements"][2]["shards"][0].update(rank=9), "rank 9 is outside"),
        (lambda d: d["placements"][2]["shards"][0].update(rank=2**70), "'user': a shard needs"),
        (lambda d: d["placements"][2]["shards"][0].pop("size"), "'user': each shard needs"),
        (lambda d: d["placements"][2]["shards"].pop(), "do not cover"),
        (lambda d: d["placements"][2]["shards"].clear(), "no shards"),
    ],
)
def test_an_edited_file_is_refused(path, edit, message):
    document = json.loads(path.read_text())
    edit(document)
    path.write_text(json.dumps(document))
    with pytest.raises(InvalidInput, match=f"plan.json: .*{message}"):
        Plan.load(path)


def test_no_damaged_byte_changes_a_plan_unnoticed(path):
    plan, data = Plan.load(path), path.read_bytes()
    for position in range(0, len(data) - 1, 11):
        for damaged in (data[:position], data[:position] + b"7" + data[position + 1 :]):
            path.write_bytes(damaged)
            try:
                loaded = Plan.load(path)
            except InvalidInput:
                continue
            assert (loaded, loaded.price, loaded.lower_bound_ms) == (plan, plan.price, plan.lower_bound_ms)
