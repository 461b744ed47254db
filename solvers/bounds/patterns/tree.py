"""Branches until the patterns' linear program sees what a plan really costs.

A branch divides a length's range, bans or pays a setup, or makes a candidate's uses whole. Or it refines: smaller
shards then need a pattern too. The tree learns what each of those has gained so far, and takes the likeliest.
"""

import heapq
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import numpy as np

from optplan.models.common.arrays import Flags, Floats
from optplan.models.problem.problem import Problem
from optplan.solvers.bounds.patterns.knapsack import Pool
from optplan.solvers.bounds.patterns.master import Mix, Region, bound_region
from optplan.solvers.bounds.patterns.shards import Shards
from optplan.solvers.control.budget import Budget

_LARGE = (0.4, 0.28, 0.2, 0.14, 0.1, 0.07, 0.05, 0.035, 0.02)  # of a length, at each level of refinement
_SHORTEST = 0.08  # a shorter phase counts as this long, so that its shards are seldom large
_STEPS, _MORE_PATIENCE, _MOST_PATIENCE = 60_000, 5, 125
_PATTERNS, _PLACES = 4000, 64
_TOLERANCE, _LEAST_TOLERANCE = 0.02, 3e-5  # the first is of the gap
_FIRST_RATES = (0.1, 0.3, 0.02, 0.01)  # the gain for what is missed: of a length, a setup, a kind and a level
_TRIALS_REMEMBERED = 20
_HEADROOM = 1.3  # a length seldom grows by more from a node to its child
_WIDE_GAP = 0.03
_MEMORY_WEIGHT = 0.1  # a whole memory, against the objective
_WORK_PER_NODE, _WORK_PER_OPERATION = 2.2e-4, 7e-10
_WHOLE = 1e-4
_ROUNDING = 1e-9


class Node(NamedTuple):
    """Some plans, none of which costs less than `bound`. Its `mix` has this `cost`."""

    bound: float
    number: int
    shards: Shards
    allowed: Flags
    paid: Flags
    low: Floats
    high: Floats
    level: int
    patience: int  # grows each time that the next level was too hard
    mix: Mix
    cost: float


class Tree:
    """A best-first search that can be resumed. Costs are in units of `scale`, and those above `cutoff` are dropped."""

    def __init__(self, problem: Problem, scale: float, budget: Budget) -> None:
        self.shards = shards = Shards.of(problem, scale)
        self.first, self.cutoff, self.budget = problem.first_candidate[:-1], 1.0, budget
        self.setup_cost = problem.setup_cost * ~problem.overlapped_setups / scale
        self.needs = (problem.candidates.setups[:, :, None] == np.arange(len(self.setup_cost))).any(axis=1)
        resources, candidates = len(shards.weight), len(shards.cost)
        self.pool = Pool(
            np.full((_PATTERNS, _PLACES), -1, np.int32), np.zeros((_PATTERNS, resources)), np.zeros(1, int)
        )
        self.importance = np.maximum(shards.weight, _MEMORY_WEIGHT)
        self.heft = (shards.peak + shards.everywhere) @ self.importance + shards.cost
        # The branches are numbered: the lengths, the setups, the kinds, and the levels.
        sizes = resources, len(self.setup_cost), len(shards.items), len(_LARGE)
        self.first_branch = np.cumsum(sizes)
        self.rate = np.repeat(_FIRST_RATES, sizes)
        self.trials = np.ones(len(self.rate))
        self.numbers, self.settled = count(), np.inf
        self.queue: list[Node] = []
        nothing = Mix(np.zeros(0), np.ones(resources), np.zeros(0), np.zeros(0, np.int64))
        everything = np.ones(candidates, bool), self.setup_cost == 0, np.zeros(resources), np.full(resources, np.inf)
        self._solve(Node(0.0, 0, shards, *everything, 0, 1, nothing, 0.0))

    @property
    def bound(self) -> float:
        return min(self.cutoff, self.settled, self.queue[0].bound if self.queue else np.inf)

    @property
    def is_settled(self) -> bool:
        """Whether the bound is that of a node which nothing divides."""
        return self.settled <= self.bound

    def grow(self, work: float) -> Floats | None:
        """Returns the uses in the last node that it took. It stops at one that nothing divides."""
        end, node = self.budget.spent + work, None
        while self.queue and self.queue[0].bound < self.cutoff and self.budget.spent < end and not self.budget.halted():
            node = heapq.heappop(self.queue)
            missed, wanted = self._missed(node)
            if not missed.any():
                self.settled = min(self.settled, node.bound)
                break
            branch = int((missed * self.rate).argmax())
            gains = np.array([self._solve(child) for child in self._children(node, branch, wanted)]) - node.cost
            gains = np.clip(gains, 0.02 * gains.max(), max(self.cutoff - node.cost, 0)).clip(0)
            gain = np.sqrt(gains.prod()) if len(gains) > 1 else 2 * gains[0]
            self.trials[branch] = min(self.trials[branch] + 1, _TRIALS_REMEMBERED)
            self.rate[branch] += (gain / missed[branch] - self.rate[branch]) / self.trials[branch]
        return node.mix.uses if node else None

    def _solve(self, node: Node) -> float:
        """Queues a node unless it is cut off, and returns the cost of its mix."""
        shards, paid = node.shards, float(self.setup_cost @ node.paid)
        spare = self.cutoff - paid - shards.weight @ node.low
        high = np.minimum(node.high, np.where(shards.weight > 0, node.low + spare, 1.0))
        allowed = node.allowed & (shards.peak <= high + _ROUNDING).all(axis=1)
        least = np.minimum.reduceat(np.where(allowed[:, None], shards.peak, np.inf), self.first)
        low = np.maximum(node.low, least.max(axis=0) - _ROUNDING)
        if (low > high).any() or not np.logical_or.reduceat(allowed, self.first).all():
            return self.cutoff
        usual = np.where(shards.weight > 0, np.minimum(high, _HEADROOM * node.mix.lengths), high)
        is_large = (shards.size > _LARGE[node.level] * np.maximum(usual, _SHORTEST)).sum(axis=1) > 0
        rows = len(shards.items) + len(shards.limit) + 2 * len(low) + 1
        mix = Mix(np.zeros(len(allowed)), low.copy(), np.zeros(len(low)), np.full(rows, -1))
        tolerance = max(_TOLERANCE * min(self.cutoff - node.bound, 3 * _WIDE_GAP), _LEAST_TOLERANCE)
        region, start = (
            Region(allowed, is_large, low, high, _STEPS * node.patience),
            node.mix.patterns[node.mix.patterns >= 0],
        )
        bound, cost, operations = bound_region(
            shards, region, self.pool, mix, start, node.bound - paid, self.cutoff - paid, tolerance
        )
        self.budget.spent += _WORK_PER_NODE + _WORK_PER_OPERATION * operations
        node = node._replace(
            bound=max(node.bound, bound + paid), number=-next(self.numbers), allowed=allowed, low=low, high=high
        )
        if node.bound >= self.cutoff:
            return self.cutoff
        if cost + paid > node.bound + 4 * tolerance and node.level:
            return self._solve(node._replace(level=node.level - 1, patience=_MORE_PATIENCE * node.patience))
        heapq.heappush(self.queue, node._replace(mix=mix, cost=cost + paid))
        return cost + paid

    def _missed(self, node: Node) -> tuple[Floats, Floats]:
        """What the mix leaves out, for each branch, and where to divide each length."""
        shards, (uses, lengths, top, _) = self.shards, node.mix
        is_used = uses > _WHOLE
        top = np.maximum(top, shards.peak[is_used].max(axis=0, initial=0))
        lengths = np.where(shards.weight > 0, lengths, np.clip(1 - uses @ shards.everywhere, lengths, node.high))
        setups = self.setup_cost * (self.needs[is_used].any(axis=0) & ~node.paid)
        kinds = np.maximum.reduceat(self._fractions(uses), self.first)
        levels = np.zeros(len(_LARGE))
        levels[node.level] = (
            min(self.cutoff - node.bound, _WIDE_GAP)
            / node.patience
            * (node.level + 1 < len(_LARGE) and node.patience <= _MOST_PATIENCE)
        )
        missed = np.concatenate([(top - lengths) * self.importance, setups, kinds, levels])
        return missed * (missed > _LEAST_TOLERANCE), (lengths + top) / 2

    def _fractions(self, uses: Floats) -> Floats:
        fraction = abs(uses - uses.round())
        return fraction * (fraction > _WHOLE) * self.heft

    def _children(self, node: Node, branch: int, middles: Floats) -> Iterator[Node]:
        setups, kinds, levels, _ = self.first_branch
        if branch < setups:
            is_own = np.arange(setups) == branch
            yield node._replace(high=np.where(is_own, middles, node.high))
            yield node._replace(low=np.where(is_own, middles, node.low))
        elif branch < kinds:
            yield node._replace(allowed=node.allowed & ~self.needs[:, branch - setups])
            yield node._replace(paid=node.paid | (np.arange(len(node.paid)) == branch - setups))
        elif branch < levels:
            is_own = self.shards.kind == branch - kinds
            candidate = (self._fractions(node.mix.uses) * is_own).argmax()
            is_it, fewer = np.arange(len(is_own)) == candidate, np.floor(node.mix.uses[candidate])
            if fewer:
                yield node._replace(shards=node.shards.with_row(is_it, fewer))
            else:
                yield node._replace(allowed=node.allowed & ~is_it)
            node = node._replace(paid=node.paid | self.needs[candidate])
            if fewer + 1 < self.shards.items[branch - kinds]:
                node = node._replace(low=np.maximum(node.low, self.shards.peak[candidate] - _ROUNDING))
                yield node._replace(shards=node.shards.with_row(-1.0 * is_it, -fewer - 1))
            else:
                yield node._replace(allowed=node.allowed & (is_it | ~is_own))
        else:
            yield node._replace(level=node.level + 1)
