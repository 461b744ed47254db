"""Chooses candidates without placing them, which is quick enough to try whole collectives and sizes of piece.

The annealer changes a few items at a time. It cannot open a collective that pays only once many tables use it, nor
close one that many use, so it needs starts that differ in those ways.
"""

from typing import NamedTuple

import numpy as np

from optplan.models.common.arrays import Floats, Ints
from optplan.solvers.control.budget import Budget
from optplan.solvers.search import pooled_kernel
from optplan.solvers.search.pooled_kernel import Offer, Pooled
from optplan.solvers.search.space import SearchSpace

_WORK_PER_ENTRY = 3e-8  # of a step, for each load of each item's candidates
_ROUND_WORK = 0.02  # between two looks at the clock
_STEPS_PER_PHASE = 100
_SAMPLE = 150  # items, the weightiest all among them, that stand for the rest
_MOST_UNITS = 40  # a phase that is more units long than this hardly feels the rounding


class Packing(NamedTuple):
    """What is assumed of the placing to come: the part of a typical piece that it wastes in each resource, and the
    part of a phase above which a piece is too awkward.
    """

    waste: float = 0.15
    largest: float = np.inf


def enough_work(space: SearchSpace) -> float:
    return _STEPS_PER_PHASE * (space.problem.phases + 1) * _work_per_step(space)


def choose_pooled(space: SearchSpace, choice: Ints, packing: Packing, work: float, seed: int, budget: Budget) -> Ints:
    """Improves a choice of candidates."""
    pooled, everyone = _pooled(space, choice, packing), np.arange(len(choice))
    items, weight = _sample(space, np.random.default_rng(seed))
    now, best = (_offer(space, items, weight, choice, seed) for _ in range(2))
    steps = max(round(min(work, _ROUND_WORK) / _work_per_step(space)), 4)
    for _ in range(max(round(work / _work_per_step(space) / steps), 1)):
        pooled_kernel.search(space.model, pooled, now, best, steps)
        if budget.halted():
            break
    whole = _offer(space, everyone, np.ones(len(choice)), choice, seed)
    whole.choice[items] = best.choice
    if len(items) < len(choice) or not work:
        pooled_kernel.follow(space.model, pooled, best, whole)
    return whole.choice


def _pooled(space: SearchSpace, choice: Ints, packing: Packing) -> Pooled:
    problem, footprint = space.problem, space.footprint
    per_unit = np.append(problem.weight / space.scale, 1 / space.rank_capacity)
    expected = np.append(space.expected_loads(choice) / space.scale, np.full(len(problem.capacity), np.inf))
    units = footprint.common_unit * per_unit
    units *= units * _MOST_UNITS > expected
    weight, is_movable = per_unit[footprint.resource], problem.candidates.span[footprint.candidate] < problem.ranks
    is_major = (units == 0) & (expected > 0.1)
    return Pooled(
        first_entry=np.searchsorted(footprint.candidate, np.arange(len(problem.candidates.kind) + 1)),
        resource=footprint.resource,
        mean=footprint.total * weight / problem.ranks,
        piece=footprint.piece * weight * is_movable,
        peak=footprint.peak * weight,
        unit=units,
        waste=np.where(units > 0, packing.waste / 4, packing.waste),
        largest=np.where(is_major, packing.largest * expected, np.inf).clip(max=1e30),
        scale=space.scale,
    )


def _sample(space: SearchSpace, random: np.random.Generator) -> tuple[Ints, Floats]:
    """Draws items in proportion to their cost, evenly along the list of kinds. Returns them with their weights."""
    problem, cheapest = space.problem, space.prices.cheapest
    order = np.lexsort(
        (
            space.prices.priced_cost[cheapest][problem.item_kind],
            problem.candidates.setups[cheapest][problem.item_kind, 0],
        )
    )
    if len(order) <= 2 * _SAMPLE:
        return order, np.ones(len(order))
    memory = space.footprint.memory_share.sum(axis=0)[cheapest]
    size = (space.prices.priced_cost[cheapest] / space.scale + 0.3 * memory)[problem.item_kind[order]] + 0.2 / len(
        order
    )
    odds = np.minimum(2 * _SAMPLE * size / size.sum(), 1)
    is_drawn = np.diff(np.floor(np.cumsum(odds) + random.random()), prepend=0) > 0
    return order[is_drawn], 1 / odds[is_drawn]


def _offer(space: SearchSpace, items: Ints, weight: Floats, choice: Ints, seed: int) -> Offer:
    resources, setups = space.problem.resources, len(space.problem.setup_cost)
    mean, square, paid, limit = np.zeros((4, resources))
    setup_price, in_use, random = np.zeros(setups), np.zeros(setups, bool), np.array([seed], np.uint64)
    return Offer(items, weight, choice[items], mean, square, paid, limit, setup_price, in_use, random)


def _work_per_step(space: SearchSpace) -> float:
    problem = space.problem
    entries = problem.kind_count[problem.candidates.kind[space.footprint.candidate]].sum()
    return _WORK_PER_ENTRY * (100 + entries * min(1, 2 * _SAMPLE / len(problem.item_kind)))
