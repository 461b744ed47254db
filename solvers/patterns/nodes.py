"""Sets of plans, and the linear program of the patterns for each."""

from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import numpy as np

from optplan.models.common.arrays import Flags, Floats
from optplan.models.problem.problem import Assignment, Problem
from optplan.solvers.control.budget import Budget
from optplan.solvers.patterns.knapsack import Pool
from optplan.solvers.patterns.master import Mix, Region, bound_region, empty_mix
from optplan.solvers.patterns.shards import Shards

MOST_KINDS = 400  # the simplex has a row for each
LARGE = (np.inf, 0.28, 0.2, 0.14, 0.1, 0.07, 0.05, 0.035, 0.02)  # of a length, at each level of refinement
WIDE_GAP = 0.03
LEAST_TOLERANCE = 3e-5
WHOLE = 1e-4
ROUNDING = 1e-9
_TOLERANCE = 0.02  # of the gap
_SHORTEST = 0.08  # a shorter phase counts as this long, so that its shards are seldom large
_STEPS, _MORE_PATIENCE = 60_000, 5
_PATTERNS, _PLACES = 4000, 64
_HEADROOM = 1.3  # a length seldom grows by more from a node to its child
_MEMORY_WEIGHT = 0.1  # a whole memory, against the objective
_WORK_PER_NODE, _WORK_PER_OPERATION = 2.2e-4, 7e-10


class Node(NamedTuple):
    """Some plans, none of which costs less than `bound`. Its `mix` has this `cost`."""

    bound: float
    number: int
    shards: Shards
    allowed: Flags
    paid: Flags
    low: Floats
    high: Floats
    mix: Mix
    cost: float = 0.0
    homes: tuple[tuple[int, int], ...] = ()  # the candidate and the host of each piece that has been given one
    level: int = 0
    patience: int = 1  # grows each time that the next level was too hard

    @property
    def hosts(self) -> int:
        """How many hosts have been given pieces."""
        return max((host + 1 for _, host in self.homes), default=0)


class Nodes:
    """Solves the nodes of one problem. Costs are in units of `scale`, and those above `cutoff` are dropped."""

    def __init__(self, problem: Problem, scale: float, budget: Budget) -> None:
        self.problem, self.cutoff, self.budget = problem, 1.0, budget
        self.shards = shards = Shards.of(problem, scale)
        self.setup_cost = problem.setup_cost * ~problem.overlapped_setups / scale
        self.needs = (problem.candidates.setups[:, :, None] == np.arange(len(self.setup_cost))).any(axis=1)
        self.importance = np.maximum(shards.weight, _MEMORY_WEIGHT)
        self.host, self.fills_host = problem.host_span, fills_a_host(problem)
        self._shards_per_use = (problem.candidates.pieces * problem.candidates.span).astype(np.float64)
        self._pool = Pool(
            np.full((_PATTERNS, _PLACES), -1, np.int32), np.zeros((_PATTERNS, len(shards.weight))), np.zeros(1, int)
        )
        self._numbers = count()

    def root(self) -> Node:
        """All plans, still to be solved."""
        allowed, zero, none = np.ones(len(self._shards_per_use), bool), 0 * self.importance, np.zeros(0, np.int64)
        mix = Mix(np.zeros(0), none, zero + 1, zero, none)
        return Node(0.0, 0, self.shards, allowed, self.setup_cost == 0, zero, zero + np.inf, mix)

    def solved(self, node: Node) -> Node | None:
        """The node with its bound and its mix, unless it is cut off."""
        shards, paid, first = node.shards, float(self.setup_cost @ node.paid), self.problem.first_candidate[:-1]
        spare = self.cutoff - paid - shards.weight @ node.low
        high = np.minimum(node.high, np.where(shards.weight > 0, node.low + spare, 1.0))
        allowed = node.allowed & (shards.peak <= high + ROUNDING).all(axis=1)
        least = np.minimum.reduceat(np.where(allowed[:, None], shards.peak, np.inf), first)
        (bases, ranks), number = self._classes(node), self._homeless(node)
        low = np.vstack([node.low, least - ROUNDING, bases]).max(axis=0)
        if (low > high).any() or not np.logical_or.reduceat(allowed, first).all():
            return None
        usual = np.where(shards.weight > 0, np.minimum(high, _HEADROOM * node.mix.lengths), high)
        is_large = (shards.size > LARGE[node.level] * np.maximum(usual, _SHORTEST)).any(axis=1) & allowed & (number > 0)
        region = Region(allowed, is_large, number, low, high, bases, ranks, _STEPS * node.patience)
        mix = empty_mix(shards, region)
        tolerance = max(_TOLERANCE * min(self.cutoff - node.bound, 3 * WIDE_GAP), LEAST_TOLERANCE)
        bound, cost, operations = bound_region(
            shards, region, self._pool, mix, node.mix, node.bound - paid, self.cutoff - paid, tolerance
        )
        self.budget.spent += _WORK_PER_NODE + _WORK_PER_OPERATION * operations
        node = node._replace(
            bound=max(node.bound, bound + paid), number=-next(self._numbers), allowed=allowed, low=low, high=high
        )
        if node.bound >= self.cutoff:
            return None
        if cost + paid > node.bound + 4 * tolerance and node.level:
            return self.solved(node._replace(level=node.level - 1, patience=_MORE_PATIENCE * node.patience))
        return node._replace(mix=mix, cost=cost + paid)

    def without_host(self, node: Node) -> Floats:
        """How much it may matter where the next piece of each candidate goes."""
        is_wanted = self.fills_host & (self._homeless(node) > 0) & (node.mix.uses > WHOLE)
        return self.shards.size @ self.importance * node.mix.uses * is_wanted

    def on_each_host(self, node: Node, candidate: int) -> Iterator[Node]:
        """Divides a node by where a piece goes, and last by doing without it. One empty host stands for them all."""
        is_it = np.arange(len(node.allowed)) == candidate
        is_rival = (self.shards.kind == self.shards.kind[candidate]) & ~is_it
        chosen = node._replace(allowed=node.allowed & ~is_rival, paid=node.paid | self.needs[candidate])
        for host in range(min(node.hosts + 1, self.shards.ranks // self.host)):
            yield chosen._replace(homes=(*node.homes, (candidate, host)))
        if (node.allowed & is_rival).any():
            yield node._replace(allowed=node.allowed & ~is_it)

    def outline(self, node: Node) -> Assignment:
        """The candidates of a node's mix, with the pieces placed that have a host."""
        problem = self.problem
        choice, starts = problem.choice_near(node.mix.uses), np.full(problem.first_slot[-1], -1)
        for candidate, host in node.homes:
            item = np.argmax(problem.item_kind == problem.candidates.kind[candidate])
            own = starts[problem.first_slot[item] :]
            choice[item], own[own.argmin()] = candidate, host * self.host
        return Assignment(choice, starts)

    def _classes(self, node: Node) -> tuple[Floats, Floats]:
        """What each rank holds, and how many there are, for each host that has been given pieces and for the rest."""
        bases, ranks = np.zeros((node.hosts + 1, len(node.low))), np.full(node.hosts + 1, float(self.host))
        for candidate, host in node.homes:
            bases[host] += self.shards.size[candidate] * (1 - ROUNDING)
        ranks[-1] = self.shards.ranks - node.hosts * self.host
        return bases[ranks > 0], ranks[ranks > 0]

    def _homeless(self, node: Node) -> Floats:
        """The shards of each candidate whose piece has no host yet."""
        number = self._shards_per_use.copy()
        for candidate, _ in node.homes:
            number[candidate] -= self.host
        return number


def fills_a_host(problem: Problem) -> Flags:
    """Marks the candidates whose pieces each fill a host. Items that have twins are left out."""
    span = problem.candidates.span
    return (span == problem.host_span) & (span > 1) & (problem.kind_count[problem.candidates.kind] == 1)
