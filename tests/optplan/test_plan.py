import json
import pickle
from dataclasses import replace

import pytest

from optplan import Constraints, InvalidInput, Plan, PlanMismatch, Profile, Table, Topology
from optplan.files.placements import placement_json
from optplan.profiling import TableProfile
from tests.optplan.sample_plans import TABLES, TOPOLOGY, ComputeOnly, mixed_plan, plan_of, solved


def test_from_placements_takes_dicts_and_mappings():
    plan = mixed_plan()
    dicts = [json.loads(placement_json(placement)) for placement in plan.placements]
    for placement in dicts:
        placement["shards"].reverse()
    nameless = {d["table"]: {key: value for key, value in d.items() if key != "table"} for d in dicts}
    for given in (dicts, iter(dicts), {"placements": dicts}, nameless, {name: plan[name] for name in plan}):
        assert Plan.from_placements(TOPOLOGY, TABLES, given) == plan


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("plan.json", "must be a list or a mapping"),
        ([3], "must be a Placement or a dict"),
        ([{"table": "user", "kernel": "fused"}], "'user': unknown key 'kernel'; did you mean 'compute_kernel'"),
        ([{"table": "user"}], "'user': sharding_type is missing"),
        ({"item": mixed_plan()["user"]}, "under 'item' is for table 'user'"),
    ],
)
def test_from_placements_names_what_is_wrong(given, message):
    with pytest.raises(InvalidInput, match=message):
        Plan.from_placements(TOPOLOGY, TABLES, given)


def test_plans_are_equal_by_inputs_and_placements():
    assert len({mixed_plan(), solved(mixed_plan()), mixed_plan(batch_size=8), plan_of()}) == 3


def test_a_pickle_needs_no_class_of_the_user():
    class Local(ComputeOnly):
        pass

    plan = solved(mixed_plan(perf_model=Local()))
    copy = pickle.loads(pickle.dumps(plan))
    assert (copy, copy.price, copy.gap, copy.report) == (plan, plan.price, plan.gap, plan.report)
    assert isinstance(plan.job.perf_model, Local)


def test_validate_compares_other_keywords_only_when_given():
    options = {"batch_size": 64, "optimizer": "adam", "constraints": {"user": Constraints(min_partition=32)}}
    plan = mixed_plan(**options, perf_model=ComputeOnly())
    plan.validate(TOPOLOGY, reversed(TABLES))
    plan.validate(TOPOLOGY, TABLES, **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tables": [*TABLES, Table("ad", 5, 4)]}, "table 'ad' was added"),
        ({"tables": TABLES[1:]}, "table 'user' was dropped"),
        ({"tables": [replace(TABLES[0], rows=2000), *TABLES[1:]]}, "'user': rows was 1,000, and is now 2,000"),
        ({"tables": [replace(TABLES[0], dtype="int8"), *TABLES[1:]]}, "'user': dtype was 'fp32', and is now 'int8'"),
        ({"topology": replace(TOPOLOGY, world_size=8)}, "world_size was 4, and is now 8"),
        ({"batch_size": 64}, "batch_size was 512, and is now 64"),
        ({"constraints": None}, "constraints of 'user': min_partition was 32, and is now unset"),
        ({"perf_model": ComputeOnly()}, "name was 'critical_path', and is now 'ComputeOnly'"),
        ({"tables": [Table(f"t{i}", 1, 4) for i in range(100)]}, "and 83 more$"),
    ],
)
def test_validate_names_the_difference(change, message):
    plan = mixed_plan(constraints={"user": Constraints(min_partition=32)})
    with pytest.raises(PlanMismatch, match=message):
        plan.validate(**{"topology": TOPOLOGY, "tables": TABLES} | change)


def test_validate_names_a_change_to_a_profiled_table():
    plan = mixed_plan(profile=Profile([TableProfile("user", 1000, pooling_factors={"user": 7})]))
    plan.validate(TOPOLOGY, TABLES)
    with pytest.raises(PlanMismatch, match="'user': rows was 1,000, and is now 2,000"):
        plan.validate(TOPOLOGY, [replace(TABLES[0], rows=2000), *TABLES[1:]])
    with pytest.raises(PlanMismatch, match="'user' was dropped"):
        plan.validate(TOPOLOGY, TABLES[1:])


def test_printing_shows_phases_bound_memory_and_choices():
    plan = solved(mixed_plan())
    lines = [" ".join(line.split()) for line in str(plan).splitlines()]
    assert "gap 50.00% (feasible)" in lines[1]
    for phase in plan.phases:
        [line] = [line for line in lines if line.startswith(phase.name)]
        assert line.split()[-2] == str(phase.rank)
    assert any(line.startswith(f"3 3 {plan.hbm_bytes[3] / 2**20:.2f} MiB") for line in lines)
    assert "user 1,000 64 column_wise fused 2 x 32 wide 1, 3" in lines


def test_a_large_plan_prints_on_two_screens_unless_asked_for_everything():
    tables = [Table(f"t{i}", 1000 + i, 64) for i in range(2000)]
    plan = plan_of(
        tables, Topology(1024), {"batch_size": 8}, t1999=("row_wise",), t1998=("column_wise", range(0, 32, 2))
    )
    lines = str(plan).splitlines()
    assert len(lines) < 60 and max(map(len, lines)) <= 120
    assert "0 (fullest hbm)" in str(plan) and "0-1023" in str(plan) and "1,998" in str(plan)
    assert len(plan.describe(full=True).splitlines()) > 3024


def test_names_stay_text():
    plan = plan_of([Table("<b>x</b>\x1b[2J", 5, 4, module="<i>")])
    assert "<b>x</b>\\x1b[2J" in str(plan) and "\x1b" not in str(plan)
    page = plan._repr_html_()
    assert "&lt;b&gt;x" in page and "<b>" not in page and "<i>" not in page


def test_a_long_name_wraps_in_a_notebook():
    name = "x" * 300
    assert f'max-width: 40ch; overflow-wrap: anywhere">{name}</td>' in plan_of([Table(name, 5, 4)])._repr_html_()
