"""Gets slow starts out of the way before the clock runs."""

from functools import cache

import numpy as np

from optplan.models.problem.problem import Assignment, Candidates, Loads, Problem
from optplan.solvers.bounds.modules import solve_by_modules
from optplan.solvers.control.budget import Budget
from optplan.solvers.control.incumbent import Incumbent
from optplan.solvers.control.settings import Solver
from optplan.solvers.engines import processes
from optplan.solvers.patterns.nodes import Nodes
from optplan.solvers.presolve.reductions import Reduced
from optplan.solvers.search.annealing import Limits, Schedule, anneal
from optplan.solvers.search.pooled import Packing, choose_pooled
from optplan.solvers.search.searcher import Searcher
from optplan.solvers.search.space import SearchSpace


def first_engine(solver: Solver | str) -> processes.Engine:
    return processes.Engine.CPSAT if solver == Solver.CPSAT else processes.Engine.HIGHS


def warm_up(solver: Solver | str) -> None:
    """Starts the engine's process, and meanwhile compiles the search or loads it from numba's cache."""
    if solver != Solver.GREEDY:
        processes.give_back(processes.borrow(first_engine(solver)))
    _compile()


@cache
def _compile() -> None:
    zero, one = np.zeros(1, np.int64), np.ones(1, np.int64)
    candidates = Candidates(zero, one, zero, one, zero > 0, zero, np.zeros(1), np.zeros(1), zero[:, None])
    loads = Loads(zero, zero, zero, one, np.ones(1), np.zeros(1))
    problem = Problem(
        1,
        np.ones(1),
        np.ones((1, 1)),
        zero,
        zero,
        zero,
        np.arange(2),
        candidates,
        loads,
        one[:, None] > 0,
        np.zeros(1),
        zero > 0,
        zero > 0,
    )
    choose_pooled(space := SearchSpace(problem), zero, Packing(), 0, 0, Budget(0))
    searcher = Searcher(Incumbent(problem), np.zeros(1), Budget(1), [0])
    solve_by_modules(searcher, Reduced(problem, one > 0), 1)
    (nodes := Nodes(problem, 2, Budget(0))).solved(nodes.root())
    anneal(space, Assignment(zero, zero), Schedule(first=0.1), 0, 0, Budget(0), Limits())
