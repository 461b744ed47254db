"""The pooled relaxation for thousands of kinds, by branching on the few things that tie the kinds together.

Those are the phases' lengths, the memories' bases and the setups. Once each has a range and each resource a price,
every kind picks its candidate alone. So a node costs a few passes over the candidates, where a simplex takes seconds.
"""

import heapq
from collections.abc import Callable, Iterator
from itertools import count
from typing import NamedTuple

import numpy as np

from optplan.models.common.arrays import Floats
from optplan.solvers.bounds.lagrangian_kernel import Part, bound_node
from optplan.solvers.control.budget import Budget

RULED_OUT = 1 << 62  # a setup that is banned in every node
_COLUMNS_PER_RESOURCE = 12
_WORK_PER_NODE, _WORK_PER_LOAD = 1.5e-4, 1.2e-9
_ROOT_SHARE = 0.15  # where the root takes more of the work, too few nodes would follow to prove anything
_SETUPS_FIRST = 10  # one branch settles a setup, where a length takes several
_OVERFLOW_COST = 0.5  # a guess, for a whole memory. It steers the branching, and is no part of any bound.
_ROUNDING = 1e-9


class Answer(NamedTuple):
    """Nothing costs less than `bound`. The best mix seen has this `cost`, and `uses` of each candidate, not whole."""

    bound: float
    uses: Floats | None = None
    cost: float = np.inf


class Node(NamedTuple):
    """Ranges for the lengths, and setups that are `banned` or `paid`. `lengths` and `missed` say where to branch.

    `missed` is what the bound leaves out of the cost of its own mix: for each resource, and then for each setup.
    """

    bound: float
    number: int
    low: Floats
    high: Floats
    banned: int
    paid: int
    prices: Floats
    lengths: Floats = np.zeros(0)
    missed: Floats = np.zeros(0)

    def largest_peaks(self, part: Part) -> Floats:
        """The most that a candidate may have of each resource."""
        return np.where(part.is_base, 1 + _ROUNDING - self.low, self.high)


# Bounds a node without its setups, until that is enough, and leaves the best prices in it. The cost has no lengths.
Relax = Callable[[Node, float], Answer]


def solve_part(part: Part, low: Floats, cutoff: float, tolerance: float, work: float, budget: Budget) -> Answer:
    """Branches and bounds, with each kind picking its candidate alone."""
    choices = np.zeros((_COLUMNS_PER_RESOURCE * (len(low) + 1), len(part.items)), np.int64)

    def relax(node: Node, enough: float) -> Answer:
        ranges = np.stack([node.low, node.high, node.largest_peaks(part)])
        bound, uses, looked_at = bound_node(part, ranges, node.banned, node.prices, enough, tolerance / 4, choices)
        budget.spent += _WORK_PER_NODE + _WORK_PER_LOAD * looked_at * (len(low) + 2)
        return Answer(bound, uses, float(uses @ part.cost))

    return branch_and_bound(part, relax, low, part.weight, cutoff, tolerance, work, budget)


def branch_and_bound(
    part: Part, relax: Relax, low: Floats, prices: Floats, cutoff: float, tolerance: float, work: float, budget: Budget
) -> Answer:
    """Searches best bound first, until that is within `tolerance` of a mix or of `cutoff`, or the work is spent."""
    numbers, end, bits = count(), budget.spent + work, 1 << np.arange(len(part.setup_cost))
    is_chunks, is_memory = part.phase != np.arange(len(low)), part.weight[part.phase] == 0
    queue: list[Node] = []
    best = Answer(cutoff)

    def push(node: Node) -> None:
        nonlocal best
        is_paid, high = bits & node.paid > 0, node.high[part.phase] * (1 + _ROUNDING)
        high[is_chunks] -= high[is_chunks] % part.unit[is_chunks]
        paid, node = float(part.setup_cost @ is_paid), node._replace(prices=node.prices.copy())
        bound, uses, cost = relax(node._replace(high=high), best.bound - paid)
        if (bound := max(node.bound, bound + paid)) >= best.bound:
            return
        uses = np.zeros(len(part.cost)) if uses is None else uses
        used = np.flatnonzero(uses > _ROUNDING)
        mean, peak = uses[used] @ part.mean[used], part.peak[used].max(axis=0, initial=0)
        needed, overflow = _whole(np.maximum(mean, peak), part.unit), np.maximum(mean + peak - 1, 0) * part.is_base
        np.maximum.at(needed, part.phase, needed)
        is_needed = bits & np.bitwise_or.reduce(part.setups[used]) > 0
        cost += float(part.weight @ needed + part.setup_cost @ is_needed + _OVERFLOW_COST * overflow.sum())
        if cost < best.cost and (mean[is_memory] <= 1 + 1e-6).all():
            best = Answer(min(cost, cutoff), uses, cost)
        lengths = np.clip(mean, node.low, node.high)
        beyond = (np.clip(needed, _whole(lengths, part.unit), node.high) - lengths) * part.weight
        beyond += _OVERFLOW_COST * np.minimum(overflow, lengths - node.low)
        missed = np.append(beyond, part.setup_cost * (is_needed & ~is_paid))
        heapq.heappush(queue, node._replace(bound=bound, number=next(numbers), lengths=lengths, missed=missed))

    push(Node(-np.inf, 0, low, np.where(is_memory, 1.0, cutoff), RULED_OUT, 0, prices))
    if budget.spent > end - (1 - _ROOT_SHARE) * work:
        end = budget.spent
    while queue and queue[0].bound < best.bound - tolerance and queue[0].missed.sum() > tolerance / 4:
        if budget.spent >= end or budget.halted():
            break
        for child in _children(part, heapq.heappop(queue)):
            push(child)
    return best._replace(bound=min([best.bound, *(node.bound for node in queue[:1])]))


def _children(part: Part, node: Node) -> Iterator[Node]:
    """Divides a node where its bound misses most."""
    is_setup = np.arange(len(node.missed)) >= len(node.low)
    worst = int((node.missed * np.where(is_setup, _SETUPS_FIRST, 1)).argmax())
    if (setup := worst - len(node.low)) >= 0:
        yield node._replace(banned=node.banned | 1 << setup)
        yield node._replace(paid=node.paid | 1 << setup)
        return
    shorter, longer, unit = node.high.copy(), node.low.copy(), part.unit[worst]
    shift = -1 / _OVERFLOW_COST if part.is_base[worst] else 1.0  # a base must shrink, or else the pieces on it
    shorter[worst] = longer[worst] = node.lengths[worst] + shift * node.missed[worst] / 2
    if unit:
        shorter[worst] = unit * np.floor(shorter[worst] / unit)
        longer[worst] = shorter[worst] + unit
    for child in (node._replace(high=shorter), node._replace(low=longer)):
        if child.low[worst] <= child.high[worst] * (1 + _ROUNDING):
            yield child


def _whole(lengths: Floats, unit: Floats) -> Floats:
    """Rounds each length up to a multiple of its unit."""
    return np.where(unit > 0, unit * np.ceil(lengths / np.where(unit > 0, unit, 1) - 1e-6), lengths)
