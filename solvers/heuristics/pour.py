"""Finds a fast plan where memory is nearly full: it places the rest first, and pours split rows into the gaps."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from optplan.models.common.arrays import Floats
from optplan.models.problem.fluid import Fluid
from optplan.models.problem.moves import Moves, Stays
from optplan.models.problem.problem import Assignment, Problem
from optplan.solvers.control.budget import Budget
from optplan.solvers.presolve.prices import Footprint
from optplan.solvers.presolve.reductions import Reduced, fitting
from optplan.solvers.search.annealing import Limits, anneal, draw_schedule, short_work
from optplan.solvers.search.space import SearchSpace

_SPARE = 2e-4  # of a memory, for rounding and for loads that are not quite linear
_FEWEST_SEARCHES, _MOST_SEARCHES = 4, 40
_MOST_SHARDS = 20_000  # of the items that are poured, beyond which one program takes seconds
_WORK_TO_POUR = 0.01
_NEARLY_FULL = 0.9
_FEWEST_ITEMS, _MOST_ITEMS = 8, 500


class Poured(NamedTuple):
    """An assignment in which some items have these `shares` of their rows on each rank."""

    objective: float
    assignment: Assignment
    shares: dict[int, Floats]


def is_worth_pouring(problem: Problem) -> bool:
    """Whether even splits may fit, but leave many other items so little room that those must take slow candidates."""
    if not _FEWEST_ITEMS <= len(problem.item_kind) <= _MOST_ITEMS:
        return False
    least = np.minimum.reduceat(Footprint.of(problem).memory_share[0], problem.first_candidate[:-1])
    return bool(_NEARLY_FULL < least @ problem.kind_count <= 1)


def pour(problem: Problem, fluid: Fluid, budget: Budget) -> Poured | None:
    """Searches with the fluid rows counted only in the first memory's total, and prices each result exactly.

    That search takes their time for even. So some of each candidate's rows stay put: more where they are busier.
    """
    random, total = np.random.default_rng(0), Footprint.of(problem).memory_share[0]
    work = min(short_work(problem), budget.work / _FEWEST_SEARCHES)
    busyness = fluid.whole[:, : problem.phases].sum(axis=1) / fluid.whole[:, problem.phases]
    best: Poured | None = None
    for number in range(_MOST_SEARCHES):
        if budget.halted() or budget.spent >= budget.work * (1 if best else 0.5):
            break
        limit = random.choice(busyness) * random.uniform(0.5, 4) if best else np.inf
        loose = _loosened(
            problem, fluid, (1 - (busyness / limit) ** 2).clip(0) * (random.uniform(0.3, 1) if best else 1)
        )
        keep = fitting(loose)
        if not np.logical_or.reduceat(keep, problem.first_candidate[:-1]).all():
            continue
        reduced = Reduced(loose.only(keep), keep)
        space = SearchSpace(reduced.problem, Moves(total[keep], Stays.none()))
        start = Assignment(space.prices.cheapest[problem.item_kind], np.full(problem.first_slot[-1], -1))
        start = reduced.lower(best.assignment, space.prices.cheapest) if best and number % 3 else start
        limits = Limits(moved=1 - 2 * _SPARE, move_price=space.scale)
        found = reduced.lift(anneal(space, start, draw_schedule(problem, random), work, number, budget, limits))
        budget.spent += work + _WORK_TO_POUR
        if (poured := _poured(problem, fluid, found)) and (best is None or poured.objective < best.objective):
            best = poured
    return best


def _loosened(problem: Problem, fluid: Fluid, freed: Floats) -> Problem:
    """The problem in which these parts of the fluid candidates' rows take none of the first memory."""
    saved, loads = np.zeros(len(problem.candidates.kind)), problem.loads
    saved[fluid.candidates] = freed * fluid.whole[:, problem.phases] / problem.ranks
    amount = (loads.amount - saved[loads.candidate] * (loads.resource == problem.phases)).clip(0)
    capacity = problem.capacity * (1 - 2 * _SPARE)
    return replace(problem, loads=replace(loads, amount=amount), capacity=capacity)


def _poured(problem: Problem, fluid: Fluid, assignment: Assignment) -> Poured | None:
    """The best shares for an assignment's fluid items, by a linear program in them and in the phases' lengths."""
    from scipy.optimize import linprog

    is_fluid, ranks, phases = np.isin(assignment.choice, fluid.candidates), problem.ranks, problem.phases
    if not 0 < is_fluid.sum() * ranks <= _MOST_SHARDS:
        return None
    own = np.searchsorted(fluid.candidates, assignment.choice[is_fluid])
    load = problem.load_of(assignment, ~is_fluid) + fluid.fixed[own].sum(axis=0)[:, None]
    # In the first resource a rank's load is its shares. A small weight on that makes ties come out even.
    whole, room = np.vstack([np.ones(len(own)), fluid.whole[own].T]), np.pad(-load, ((1, 0), (0, 0)))
    room[1 + phases :] += problem.capacity * (1 - _SPARE)
    unit = np.append(np.ones(1 + phases), np.maximum(problem.capacity.max(axis=1), 1))[:, None]
    weight = np.append(1e-4 * load[:phases].max(), problem.weight * np.where(problem.overlapped, 0.01, 1))
    of_shares = sparse.kron(whole / unit, sparse.eye(ranks))
    of_lengths = sparse.kron(-np.eye(len(whole), len(weight)), np.ones((ranks, 1)))
    sums = sparse.hstack([sparse.kron(sparse.eye(len(own)), np.ones(ranks)), np.zeros((len(own), len(weight)))])
    cost = np.append(np.zeros(len(own) * ranks), weight)
    mix = linprog(cost, sparse.hstack([of_shares, of_lengths]), (room / unit).ravel(), sums, np.ones(len(own)))
    if not mix.success:
        return None
    shares = mix.x[: len(own) * ranks].reshape(-1, ranks).clip(0)
    objective = problem.sums(assignment.choice, (load + whole[1:] @ shares)[:phases])[0]
    return Poured(objective, assignment, dict(zip(np.flatnonzero(is_fluid).tolist(), shares, strict=True)))
