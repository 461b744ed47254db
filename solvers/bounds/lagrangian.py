"""The pooled relaxation for thousands of kinds, by branching on the few things that tie the kinds together.

Those are the phases' lengths and the setups. Once each length has a range and each resource a price, every kind picks
its candidate alone. So a node costs a few passes over the candidates, where a simplex over them all takes seconds.
"""

import heapq
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import numpy as np

from optplan.models.common.arrays import Floats, Ints
from optplan.solvers.bounds.lagrangian_kernel import Part, bound_node
from optplan.solvers.control.budget import Budget

_COLUMNS_PER_RESOURCE = 12
_WORK_PER_NODE, _WORK_PER_LOAD = 1.5e-4, 1.2e-9
_ROUNDING = 1e-9


class Mix(NamedTuple):
    """A solution of the relaxation, in which kinds may be divided: some choices of candidates, and their shares."""

    choices: Ints
    shares: Floats

    def total(self, part: Part, amounts: Floats) -> Floats:
        """Sums amounts that are given for each candidate."""
        return np.tensordot(np.outer(self.shares, part.items), amounts[self.choices])


class Answer(NamedTuple):
    """Nothing costs less than `bound`. The best `mix` seen has this `cost`."""

    bound: float
    mix: Mix | None
    cost: float


class _Node(NamedTuple):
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


def solve_part(part: Part, low: Floats, cutoff: float, tolerance: float, work: float, budget: Budget) -> Answer:
    """Searches best bound first, until that is within `tolerance` of a mix or of `cutoff`, or the work is spent."""
    numbers, end, bits = count(), budget.spent + work, 1 << np.arange(len(part.setup_cost))
    choices = np.zeros((_COLUMNS_PER_RESOURCE * (len(low) + 1), len(part.items)), np.int64)
    queue: list[_Node] = []
    best = Answer(cutoff, None, np.inf)

    def push(node: _Node) -> None:
        nonlocal best
        is_paid, prices, high = bits & node.paid > 0, node.prices.copy(), node.high * (1 + _ROUNDING)
        paid = part.setup_cost @ is_paid
        bound, shares, looked_at = bound_node(
            part, node.low, high, node.banned, prices, best.bound - paid, tolerance / 4, choices
        )
        budget.spent += _WORK_PER_NODE + _WORK_PER_LOAD * looked_at * (len(prices) + 2)
        if (bound := max(node.bound, bound + paid)) >= best.bound:
            return
        mix = Mix(choices[shares > _ROUNDING], shares[shares > _ROUNDING])
        used = np.flatnonzero(np.bincount(mix.choices.ravel()))
        mean, peak = mix.total(part, part.mean), part.peak[used].max(axis=0, initial=0)
        is_needed = bits & np.bitwise_or.reduce(part.setups[used]) > 0
        phases = part.weight @ _whole(np.maximum(mean, peak), part.unit)
        cost = float(mix.total(part, part.cost) + phases + part.setup_cost @ is_needed)
        if cost < best.cost and (mean[part.weight == 0] <= 1 + 1e-6).all():
            best = Answer(min(cost, cutoff), mix, cost)
        lengths = np.clip(mean, node.low, node.high)
        beyond = (_whole(np.maximum(lengths, peak), part.unit) - lengths) * part.weight
        missed = np.append(beyond, part.setup_cost * (is_needed & ~is_paid))
        node = node._replace(bound=bound, number=next(numbers), prices=prices, lengths=lengths, missed=missed)
        heapq.heappush(queue, node)

    push(_Node(-np.inf, 0, low, np.where(part.weight > 0, cutoff, 1.0), 0, 0, part.weight))
    while queue and queue[0].bound < best.bound - tolerance and queue[0].missed.sum() > tolerance / 4:
        if budget.spent >= end or budget.halted():
            break
        for child in _children(part, heapq.heappop(queue)):
            push(child)
    return best._replace(bound=min([best.bound, *(node.bound for node in queue[:1])]))


def _children(part: Part, node: _Node) -> Iterator[_Node]:
    """Divides a node where its bound misses most."""
    worst = int(node.missed.argmax())
    if (setup := worst - len(node.low)) >= 0:
        yield node._replace(banned=node.banned | 1 << setup)
        yield node._replace(paid=node.paid | 1 << setup)
        return
    shorter, longer, unit = node.high.copy(), node.low.copy(), part.unit[worst]
    shorter[worst] = longer[worst] = node.lengths[worst] + node.missed[worst] / 2
    if unit:
        shorter[worst] = unit * np.floor(shorter[worst] / unit)
        longer[worst] = shorter[worst] + unit
    for child in (node._replace(high=shorter), node._replace(low=longer)):
        if child.low[worst] <= child.high[worst] * (1 + _ROUNDING):
            yield child


def _whole(lengths: Floats, unit: Floats) -> Floats:
    """Rounds each length up to a multiple of its unit."""
    return np.where(unit > 0, unit * np.ceil(lengths / np.where(unit > 0, unit, 1) - 1e-6), lengths)
