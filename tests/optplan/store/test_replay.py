import subprocess
import sys
from dataclasses import replace

import pytest

from optplan import OptplanError, PerfModel, PlanMismatch, PlanStore, optimize
from optplan.models.costs.registry import cost_model_of
from optplan.store import Entry, Request
from optplan.store.replay import keep, recall
from tests.optplan.sample_plans import TABLES, TOPOLOGY, mixed_plan, plan_of, solved

FAST, SLOW = sorted([solved(mixed_plan(), gap=9), solved(plan_of(), gap=9)], key=lambda plan: plan.critical_path_ms)
AUTO = Request("auto", 10)
NOT_CALLED = object()


@pytest.fixture
def store(tmp_path):
    return PlanStore(tmp_path / "plans.db")


def ask(store, request, found):
    """The answer to a request for which the solver finds `found`, and the plan that the solver started from."""
    model = cost_model_of(found.job)
    stored = recall(store, model, request)
    if stored.plan and stored.plan.replayed:
        return stored.plan, NOT_CALLED
    return keep(store, model, request, stored, found), stored.plan


def test_the_same_or_a_smaller_request_is_replayed_whole(store):
    assert ask(store, AUTO, SLOW) == (SLOW, None)
    for request in (AUTO, Request("auto", 1)):
        plan, start = ask(store, request, FAST)
        assert (plan, plan.gap, plan.report, plan.replayed, start) == (SLOW, SLOW.gap, SLOW.report, True, NOT_CALLED)


@pytest.mark.parametrize("further", [Request("lp", 10), Request("auto", 20)])
@pytest.mark.parametrize(("first", "second", "stored"), [(SLOW, FAST, 2), (FAST, SLOW, 1)])
def test_another_solver_or_more_time_starts_from_the_stored_plan_once(store, further, first, second, stored):
    ask(store, AUTO, first)
    assert ask(store, further, replace(second, lower_bound_ms=0.0)) == (FAST, first)
    assert (len(store), store.get(FAST.fingerprint).lower_bound_ms) == (stored, first.lower_bound_ms)
    assert ask(store, further, SLOW) == ask(store, AUTO, SLOW) == (FAST, NOT_CALLED)


def test_a_higher_bound_is_kept_and_an_optimal_plan_is_never_searched_again(store):
    ask(store, AUTO, FAST)
    ask(store, Request("lp", 10), solved(FAST, gap=0))
    plan, start = ask(store, Request("cpsat", 99), SLOW)
    assert (plan.status, start) == ("optimal", NOT_CALLED)


def test_an_interrupted_search_is_kept_and_resumed(store):
    ask(store, AUTO, solved(SLOW, gap=9, termination="interrupted"))
    assert ask(store, AUTO, FAST) == (FAST, SLOW)


def test_a_rollback_holds_and_a_removal_searches_again(store):
    ask(store, AUTO, SLOW)
    ask(store, Request("auto", 20), FAST)
    store.rollback(1)
    assert ask(store, Request("auto", 20), FAST) == (SLOW, NOT_CALLED)
    store.rollback(2)
    store.remove(2)
    assert ask(store, AUTO, FAST) == (FAST, SLOW)


def test_a_replan_replaces_a_faster_plan_and_is_replayed(store):
    ask(store, AUTO, solved(FAST, gap=0))
    move = Request("auto", 10, move="from here")
    assert ask(store, move, SLOW) == (SLOW, FAST)
    assert ask(store, move, FAST) == ask(store, AUTO, FAST) == (SLOW, NOT_CALLED)
    assert ask(store, move._replace(move="from there"), FAST) == (FAST, SLOW)
    assert ask(store, move, SLOW) == (SLOW, FAST)


def test_a_bound_does_not_outlive_the_prices_that_proved_it(store):
    class Scaled(PerfModel):
        def __init__(self, scale):
            self.scale = scale

        def phases(self, shard):
            return {"compute": self.scale * shard.fwd_compute}

    ask(store, AUTO, solved(mixed_plan(perf_model=Scaled(1)), gap=0))
    today = solved(mixed_plan(perf_model=Scaled(0.1)))
    with pytest.warns(UserWarning, match="no longer costs what it did"):
        plan, start = ask(store, AUTO, today)
    assert (start.lower_bound_ms, plan.lower_bound_ms) == (0, today.lower_bound_ms)
    assert ask(store, AUTO, today)[1] is NOT_CALLED


def test_a_stored_plan_is_checked(store):
    store.offer(replace(Entry.of(FAST), placements=FAST.placements[:2]), AUTO)
    with pytest.raises(PlanMismatch, match="'user' is placed 0 times"):
        optimize(TOPOLOGY, TABLES, store=store)


def test_a_store_that_cannot_be_written_does_not_cost_the_plan(store, monkeypatch):
    def fail(*arguments):
        raise OptplanError("disk is full")

    monkeypatch.setattr(store, "offer", fail)
    with pytest.warns(UserWarning, match="not stored: disk is full"):
        assert ask(store, AUTO, FAST) == (FAST, None)


def test_replay_in_any_table_order_loads_no_solver(store):
    store.put(SLOW)
    code = f"""
import sys, optplan
stored = optplan.PlanStore({str(store.path)!r}).get(1)
plan = optplan.optimize(stored.job.topology, stored.job.tables[::-1], store={str(store.path)!r})
heavy = {{"optplan.planning.plan_job", "numba", "pulp", "highspy", "ortools", "scipy", "torch"}}
print(plan == stored, heavy & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "True set()\n"


def test_a_plan_put_after_a_short_work_limit_does_not_answer_for_its_unused_time_limit(store):
    store.put(solved(SLOW, gap=9, termination="work_limit"))
    assert ask(store, Request("auto", 0.5), FAST) == (SLOW, NOT_CALLED)
    assert ask(store, AUTO, FAST) == (FAST, SLOW)
