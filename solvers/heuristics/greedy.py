"""The memory-balanced baseline: place largest first, then lower the peak memory while the rating holds."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from optplan.models.common.arrays import Ints
from optplan.models.problem.problem import Assignment
from optplan.solvers.presolve.prices import price_memory
from optplan.solvers.presolve.reductions import promising, reduce
from optplan.solvers.search.annealing import Schedule
from optplan.solvers.search.pooled import Packing, choose_pooled, enough_work
from optplan.solvers.search.searcher import Searcher
from optplan.solvers.search.space import SearchSpace, assignment_of

# Each proposal picks a candidate by its mean cost plus some part of what its largest piece costs alone, and leaves
# some memory spare, as pieces never pack perfectly.
_PROPOSALS = [(0.1, 0.95), (0.0, 0.95), (0.03, 0.95), (0.3, 0.95), (1.0, 0.95), (0.1, 0.8), (0.1, 0.5)]
_PACKINGS = [Packing(0.15), Packing(0.05), Packing(0.4), Packing(0.15, 0.4)]
_POOLED_WORK = 0.03
_BISECTIONS = 8
_REPAIRS = 8
_DEAREST_FALLBACK = 2  # times the objective


def proposals(searcher: Searcher) -> Iterator[Assignment]:
    """Largest-first placements, which may overflow. There is always one, however little time is left."""
    reduced = reduce(searcher.problem, promising(searcher.candidate_bound))
    space = SearchSpace(reduced.problem)
    tried = set()
    for choice in _choices(space, searcher):
        if choice.tobytes() not in tried:
            tried.add(choice.tobytes())
            yield reduced.lift(assignment_of(space.place(choice, seed=0, fallbacks=True)))
        if searcher.budget.halted():
            return


def _choices(space: SearchSpace, searcher: Searcher) -> Iterator[Ints]:
    """A candidate's own cost cannot say whether a setup is worth it, so the pooled search decides that."""
    footprint, problem = space.footprint, space.problem
    for number, (peak_weight, fill) in enumerate(_PROPOSALS):
        cost = footprint.mean_cost + peak_weight * footprint.solo_cost
        yield (choice := price_memory(footprint, cost, fill).cheapest[problem.item_kind])
        if problem.setup_cost.any() and number < len(_PACKINGS):
            work = min(enough_work(space), _POOLED_WORK, searcher.budget.work / 50)
            yield choose_pooled(space, choice, _PACKINGS[number], work, number, searcher.budget)


def solve_greedily(
    searcher: Searcher, tolerance: float, rating: Callable[[Assignment], float] | None
) -> Assignment | None:
    problem, incumbent = searcher.problem, searcher.incumbent
    found = [incumbent.assignment] if incumbent.assignment else []
    for assignment in proposals(searcher):
        incumbent.offer(assignment)
        found.append(assignment)
    for _ in range(_REPAIRS):  # largest first cannot pack a cluster that is nearly full
        if incumbent.assignment is None and incumbent.closest is not None and not searcher.budget.halted():
            searcher.search(incumbent.closest, Schedule(first=1e-2), searcher.short_work)
    if incumbent.assignment is None:
        return None

    def rate(assignment: Assignment) -> float:
        objective = problem.objective(assignment)
        return rating(assignment) if rating and objective < math.inf else objective

    best = min([incumbent.assignment, *found], key=rate)
    first_rating = rate(best)
    return _lowest_peak(searcher, best, lambda other: rate(other) <= first_rating + tolerance * abs(first_rating))


def _lowest_peak(searcher: Searcher, best: Assignment, acceptable: Callable[[Assignment], bool]) -> Assignment:
    """Bisects on a cap for the first memory, placing the same candidates afresh under each."""
    problem = searcher.problem
    used = problem.load_of(best)[problem.phases]
    low, high = used.mean(), used.max()
    keep = promising(searcher.candidate_bound, _DEAREST_FALLBACK * problem.objective(best))
    for _ in range(_BISECTIONS):
        if searcher.budget.halted() or high - low < 1e-3 * high:
            break
        cap = (low + high) / 2
        capacity = np.vstack([np.minimum(problem.capacity[0], cap), problem.capacity[1:]])
        reduced = reduce(replace(problem, capacity=capacity), keep)
        space = SearchSpace(reduced.problem)
        choice = reduced.lower(best, space.prices.cheapest).choice
        trial = reduced.lift(assignment_of(space.place(choice, seed=0, fallbacks=True)))
        peak = problem.load_of(trial)[problem.phases].max()
        if peak < high and acceptable(trial):
            best, high = trial, peak
        if peak > cap or best is not trial:
            low = cap
    return best
