"""Takes items off their last resorts wherever memory has room, and then makes up for the ranks that this crowds."""

import numpy as np

from optplan.models.common.arrays import Flags, Floats
from optplan.models.problem.problem import Assignment, Problem
from optplan.solvers.control.budget import Budget
from optplan.solvers.presolve.prices import Footprint, price_memory
from optplan.solvers.presolve.reductions import fitting, reduce
from optplan.solvers.search.annealing import Limits, Schedule, anneal, short_work
from optplan.solvers.search.space import SearchSpace, without_long_pieces

_ROUNDS = (0.3, 0.2, 0.1, 0.1, 0.1, 0.05, 0.05, 0.05, 0.05)  # of the work; fewer items come back each time
_LONGEST = 8  # times a short search
_TIES = 1e-6
_SMALL = (1 / 2, 1 / 4, 1 / 8, 1 / 16)  # of a rank's memory; a larger item seldom finds a gap
_HARMLESS = 1.005  # times the bound
_FEW_ITEMS = 20  # with no more, the best assignment is soon proved, and the search must be able to reach it


def needless(problem: Problem, last_resort: Flags) -> Flags:
    """The last resorts of the small items, up to the size at which doing without them begins to cost time.

    Such items fit in the gaps that any plan leaves, so a search that used their last resorts would be undone here.
    """
    if len(problem.item_kind) > _FEW_ITEMS and last_resort.any():
        footprint, fits = Footprint.of(problem), fitting(problem)
        fast = np.where(fits & ~last_resort, footprint.memory_share[0] * problem.ranks, np.inf)
        size = np.minimum.reduceat(fast, problem.first_candidate[:-1])[problem.candidates.kind]

        def bound_without(banned: Flags) -> float:
            return price_memory(footprint, footprint.mean_cost + footprint.mean_cost.sum() * banned).bound

        limit = _HARMLESS * bound_without(~fits)
        for banned in (last_resort & (size < most) for most in _SMALL):
            if bound_without(~fits | banned) <= limit:
                return banned
    return np.zeros_like(last_resort)


def bring_back(problem: Problem, assignment: Assignment, last_resort: Flags, budget: Budget) -> Assignment:
    """`last_resort` marks candidates. A search opens new room, so it takes turns with filling, which has the last word.

    The search gives no last resort to a kind that has none. Groups and items of several pieces stay as they are.
    """
    footprint, fits = Footprint.of(problem), fitting(problem)
    best = current = _filled(footprint, assignment, last_resort)
    for number, share in enumerate(_ROUNDS):
        if current is assignment or budget.halted():
            break
        has_one = np.bincount(problem.item_kind, last_resort[current.choice]) > 0
        reduced = reduce(problem, fits & (~last_resort | has_one[problem.candidates.kind]))
        reduced, space = without_long_pieces(reduced, SearchSpace(reduced.problem), current, 1.0)
        start = reduced.lower(current, space.prices.cheapest)
        work = min(share * budget.work, _LONGEST * short_work(problem))
        warmth = np.clip(3e-3 * work / short_work(problem), 1e-4, 3e-3)  # there must be time to cool again
        assignment = reduced.lift(anneal(space, start, Schedule(first=warmth), work, number, budget, Limits()))
        current = _filled(footprint, assignment, last_resort)
        best = min(best, current, key=problem.objective)
    return best


def _filled(footprint: Footprint, assignment: Assignment, last_resort: Flags) -> Assignment:
    """The smallest items come first, each where it adds the least time. It is the same object if none fits."""
    problem, candidates = footprint.problem, footprint.problem.candidates
    size = footprint.by_candidate(footprint.total * (footprint.resource >= problem.phases))
    needed = footprint.by_candidate(footprint.least * (footprint.resource == problem.phases))
    choice, starts = assignment.choice.copy(), assignment.starts.copy()
    load = problem.load_of(assignment) - np.pad(problem.capacity, ((problem.phases, 0), (0, 0)))
    items = np.flatnonzero(last_resort[choice] & (problem.group_size == 1) & (candidates.pieces[choice] == 1))
    for item in items[np.argsort(size[choice[items]], kind="stable")].tolist():
        slot, own = problem.first_slot[item], np.array(problem.candidates_of(problem.item_kind[item]))
        load[:, starts[slot] :][:, : candidates.span[choice[item]]] -= _piece(problem, choice[item])
        own = own[~last_resort[own] & (candidates.pieces[own] == 1) & (needed[own] <= -load[problem.phases].min())]
        ms, start, candidate = min(((*_best_start(problem, load, each), each) for each in own), default=(np.inf, 0, 0))
        if ms < np.inf:
            starts[slot], choice[item] = start, candidate
        load[:, starts[slot] :][:, : candidates.span[choice[item]]] += _piece(problem, choice[item])
    return assignment if np.array_equal(choice, assignment.choice) else Assignment(choice, starts)


def _piece(problem: Problem, candidate: int) -> Floats:
    """What one piece adds, as resources x its ranks."""
    loads, piece = problem.loads, np.zeros((problem.resources, problem.candidates.span[candidate]))
    for entry in range(*problem.first_load[candidate : candidate + 2]):
        piece[loads.resource[entry], loads.start[entry] : loads.stop[entry]] = loads.amount[entry]
    return piece


def _best_start(problem: Problem, load: Floats, candidate: int) -> tuple[float, int]:
    """The least time with this piece, or infinity, and where it then starts. `load` is less the capacities."""
    piece, candidates = _piece(problem, candidate), problem.candidates
    span = piece.shape[1]
    times, excess = np.split((load.reshape(len(load), -1, span) + piece[:, None]).max(axis=2), [problem.phases])
    ms = problem.weight @ (np.maximum(times, load[: problem.phases].max(axis=1, keepdims=True)) + _TIES * times)
    ms[(excess > 0).any(axis=0) | ~problem.masks[candidates.mask[candidate], ::span]] = np.inf
    return float(ms.min() + candidates.cost[candidate]), int(ms.argmin()) * span
