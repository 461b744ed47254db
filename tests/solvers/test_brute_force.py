import math
from contextlib import suppress
from functools import cache

import pytest

from optplan import Infeasible, NoPlanFound, optimize
from optplan.models.sharding.splits import is_uneven
from tests.solvers.conftest import HEURISTICS
from tests.solvers.tiny import UNEVEN_SEEDS, optimum, tiny_job

SEEDS = [*range(24), *UNEVEN_SEEDS]


@cache
def known_optimum(seed):
    return optimum(tiny_job(seed))


def test_the_jobs_are_of_both_kinds():
    infeasible = sum(known_optimum(seed) == math.inf for seed in SEEDS)
    assert 3 <= infeasible <= len(SEEDS) / 2


@pytest.mark.parametrize("seed", SEEDS)
def test_the_optimum_lies_between_bound_and_plan(solver, seed):
    best = known_optimum(seed)
    if best == math.inf:
        with suppress((Infeasible, NoPlanFound) if solver in HEURISTICS else Infeasible):
            plan = optimize(tiny_job(seed), solver=solver, work_limit=3)
            assert any(is_uneven(plan.job, placement) for placement in plan.placements)
        return
    plan = optimize(tiny_job(seed), solver=solver, work_limit=3, gap_limit=0)
    assert plan.lower_bound_ms <= best * (1 + 1e-9)
    assert best <= plan.critical_path_ms * (1 + 1e-9)
    assert plan.status == "optimal" or solver in HEURISTICS
    if plan.status == "optimal":
        assert plan.critical_path_ms <= best * (1 + 1e-4)
