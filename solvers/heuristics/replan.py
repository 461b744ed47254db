"""Searches near an earlier plan, with a price on every byte that moves."""

import math
import time
from dataclasses import replace

import numpy as np

from optplan.models.problem.moves import Moves
from optplan.models.problem.problem import Assignment, Problem
from optplan.solvers.control.budget import Budget
from optplan.solvers.control.result import Termination
from optplan.solvers.control.supervisor import supervise
from optplan.solvers.presolve.reductions import candidate_bounds, promising, reduce
from optplan.solvers.search.annealing import Limits, anneal, draw_schedule, short_work
from optplan.solvers.search.space import SearchSpace

_THREADS = 2
_MOST_SEARCHES = 24


def replan(
    problem: Problem, moves: Moves, anchor: Assignment, fresh: Assignment, ceiling: float, budget: Budget, seed: int
) -> tuple[Assignment | None, Termination]:
    """The best assignment within `moves.budget`, or without a budget, the one below `ceiling` that moves least.

    `anchor` is the earlier plan, with -1 for the choice and starts of whatever it does not settle. `fresh` is the best
    assignment known, whatever it moves.
    """
    most_moved = math.inf if moves.budget is None else moves.budget
    ceiling = ceiling if moves.budget is None else math.inf
    reduced = reduce(problem, promising(candidate_bounds(problem), ceiling))
    space = SearchSpace(reduced.problem, moves.only(reduced.keep))
    anchor = Assignment(np.where(anchor.choice < 0, fresh.choice, anchor.choice), anchor.starts)

    def score(assignment: Assignment) -> tuple[float, float]:
        objective, moved = problem.objective(assignment), moves.moved(problem, assignment)
        if objective == math.inf or objective > ceiling or moved > most_moved:
            return math.inf, math.inf
        return (moved, objective) if moves.budget is None else (objective, moved)

    searches = int(np.clip(budget.work / short_work(problem), 3, _MOST_SEARCHES))
    work = min(budget.work / searches, 4 * short_work(problem))
    usual_price = space.scale / max(moves.total[anchor.choice].sum(), 1)
    best = [fresh] * _THREADS

    def search(number: int) -> None:
        random = np.random.default_rng([seed, number])
        for turn in range(searches):
            # Searches take turns to start from the earlier plan and from the thread's best. The latter fits, so it can
            # be kept fitting while any price is put on moving.
            refine = turn % 2 == 1
            start = reduced.lower(best[number] if refine else anchor, space.prices.cheapest)
            schedule = replace(draw_schedule(problem, random), rigid=refine)
            limits = Limits(
                ceiling * (1 - 1e-12), most_moved, usual_price * 10 ** random.uniform(-1, 3 if refine else 1)
            )
            found = anneal(space, start, schedule, work, int(random.integers(2**31)), budget, limits)
            best[number] = min(best[number], reduced.lift(found), key=score)
            if budget.halted():
                return

    interrupted = supervise([lambda: search(0), lambda: search(1)], budget, lambda: None, wait_for_all=True)
    ended = Termination.TIME_LIMIT if time.perf_counter() >= budget.deadline else Termination.FINISHED
    found = min(best, key=score)
    return found if score(found)[0] < math.inf else None, Termination.INTERRUPTED if interrupted else ended
