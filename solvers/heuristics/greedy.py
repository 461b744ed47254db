"""The memory-balanced baseline: place largest first, then lower the peak memory while the rating holds."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from optplan.models.problem.problem import Assignment
from optplan.solvers.presolve.prices import price_memory
from optplan.solvers.presolve.reductions import promising, reduce
from optplan.solvers.search.annealing import Schedule
from optplan.solvers.search.searcher import Lane
from optplan.solvers.search.space import Space, assignment_of

# Each proposal picks a candidate by its mean cost plus some part of what its largest piece costs alone, and leaves
# some memory spare, as pieces never pack perfectly.
_PROPOSALS = [(0.1, 0.95), (0.0, 0.95), (0.03, 0.95), (0.3, 0.95), (1.0, 0.95), (0.1, 0.8), (0.1, 0.5)]
_BISECTIONS = 8
_REPAIRS = 8
_DEAREST_FALLBACK = 2  # times the objective


def proposals(lane: Lane) -> Iterator[Assignment]:
    """Largest-first placements, which may overflow. There is always one, however little time is left."""
    reduced = reduce(lane.problem, promising(lane.floor))
    space = Space(reduced.problem)
    footprint, tried = space.footprint, set()
    for peak_weight, fill in _PROPOSALS:
        choice = price_memory(footprint, footprint.mean_cost + peak_weight * footprint.solo_cost, fill).cheapest
        if choice.tobytes() not in tried:
            tried.add(choice.tobytes())
            yield reduced.lift(assignment_of(space.place(choice[lane.problem.item_kind], seed=0, fallbacks=True)))
        if lane.budget.halted():
            return


def solve_greedily(lane: Lane, tolerance: float, rating: Callable[[Assignment], float] | None) -> Assignment | None:
    problem, record = lane.problem, lane.record
    found = [record.assignment] if record.assignment else []
    for assignment in proposals(lane):
        record.offer(assignment)
        found.append(assignment)
    for _ in range(_REPAIRS):  # largest first cannot pack a cluster that is nearly full
        if record.assignment is None and record.closest is not None and not lane.budget.halted():
            lane.search(record.closest, Schedule(first=1e-2), lane.short_work)
    if record.assignment is None:
        return None

    def rate(assignment: Assignment) -> float:
        objective = problem.objective(assignment)
        return rating(assignment) if rating and objective < math.inf else objective

    best = min([record.assignment, *found], key=rate)
    first_rating = rate(best)
    return _lowest_peak(lane, best, lambda other: rate(other) <= first_rating + tolerance * abs(first_rating))


def _lowest_peak(lane: Lane, best: Assignment, acceptable: Callable[[Assignment], bool]) -> Assignment:
    """Bisects on a cap for the first memory, placing the same candidates afresh under each."""
    problem = lane.problem
    used = problem.load_of(best)[problem.phases]
    low, high = used.mean(), used.max()
    keep = promising(lane.floor, _DEAREST_FALLBACK * problem.objective(best))
    for _ in range(_BISECTIONS):
        if lane.budget.halted() or high - low < 1e-3 * high:
            break
        cap = (low + high) / 2
        capacity = np.vstack([np.minimum(problem.capacity[0], cap), problem.capacity[1:]])
        reduced = reduce(replace(problem, capacity=capacity), keep)
        space = Space(reduced.problem)
        choice = reduced.lower(best, space.prices.cheapest).choice
        trial = reduced.lift(assignment_of(space.place(choice, seed=0, fallbacks=True)))
        peak = problem.load_of(trial)[problem.phases].max()
        if peak < high and acceptable(trial):
            best, high = trial, peak
        if peak > cap or best is not trial:
            low = cap
    return best
