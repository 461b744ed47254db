import pytest

from optplan import InvalidInput, PlanStore, Table, diff, optimize
from optplan.models.inputs.job import Job
from tests.optplan.sample_plans import TABLES, TOPOLOGY, plan_of

QUICK = {"solver": "greedy", "work_limit": 0.1}


def test_a_job_keeps_what_is_not_overridden():
    plan = optimize(Job(TOPOLOGY, TABLES, batch_size=64, optimizer="adam"), optimizer="sgd", **QUICK)
    assert plan == optimize(TOPOLOGY, iter(TABLES), batch_size=64, optimizer="sgd", **QUICK)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tables": None}, "no tables"),
        ({"batch_size": 0}, "batch_size must be between"),
        ({"previous": "plan.json"}, "Plan.load reads one"),
        ({"previous": plan_of(), "max_moved": "a lot"}, "max_moved must be"),
        ({"store": 3}, "expected the path of a file"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(InvalidInput, match=message):
        optimize(TOPOLOGY, **{"tables": TABLES} | arguments)


def test_a_stored_plan_is_improved_once_and_can_be_rolled_back(tmp_path):
    store, by_hand = PlanStore(tmp_path / "plans.db"), plan_of()
    store.put(by_hand, "first")
    improved = optimize(TOPOLOGY, TABLES, work_limit=0.1, store=store)
    again = optimize(TOPOLOGY, TABLES[::-1], work_limit=0.1, seed=1, store=store)
    assert improved.critical_path_ms < by_hand.critical_path_ms
    assert (again, again.gap, again.replayed, len(store)) == (improved, improved.gap, True, 2)
    store.rollback("first")
    assert optimize(TOPOLOGY, TABLES, work_limit=0.1, store=store) == by_hand


def test_a_stored_replan_survives_a_restart(tmp_path):
    old, tables, options = plan_of(), [*TABLES, Table("ad", 5, 4)], {"work_limit": 0.1, "store": tmp_path / "plans.db"}
    new = optimize(TOPOLOGY, tables, previous=old, max_moved=0, **options)
    assert diff(old, new).moved_bytes == 0
    for again in ({"previous": old, "max_moved": "0 B"}, {}):
        plan = optimize(TOPOLOGY, tables, **again, **options)
        assert (plan, plan.replayed) == (new, True)
