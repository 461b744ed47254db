"""Each solver on the shipped examples, a tight job and a skewed one, under a work limit, so that no clock decides."""

import json

import pytest

from tests.quality.update import CASES, PATH, solve

KNOWN = json.loads(PATH.read_text())
# Another processor or engine release rounds differently, and the search then takes another path.
PLAN_SLACK, BOUND_SLACK = 0.01, 0.02


@pytest.mark.parametrize(("example", "cost_model", "solver"), [(*case, each) for case in CASES for each in CASES[case]])
def test_plans_and_bounds_are_as_good_as_recorded(example, cost_model, solver):
    known = KNOWN[cost_model][example]
    plan, best, recorded = solve(example, cost_model, solver), known["best_ms"], known[solver]
    assert plan.critical_path_ms <= recorded["ms"] * (1 + PLAN_SLACK)
    assert recorded["bound_ms"] * (1 - BOUND_SLACK) <= plan.lower_bound_ms <= best * (1 + 1e-9)
    greedy_slack = 1.5 if example == "skewed" else 1.25  # it cannot weigh one table's balance against another's room
    assert plan.critical_path_ms <= best * (greedy_slack if solver == "greedy" else 1.03)
