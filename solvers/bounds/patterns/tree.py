"""Branches until the patterns' linear program sees what a plan really costs.

A branch divides a length's range, bans or pays a setup, makes a candidate's uses whole, or says which host has a piece
that fills one. Or it refines: smaller shards then need a pattern too. The tree learns what each of those has gained so
far, and takes the likeliest.
"""

import heapq
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import numpy as np

from optplan.models.common.arrays import Flags, Floats, Ints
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
_FIRST_RATES = (0.1, 0.3, 0.02, 0.1, 0.01)  # the gain for what is missed, by the sort of branch
_HOMES = 16  # the most pieces that are given a host
_TRIALS_REMEMBERED = 20
_LEAST_GAIN = 0.002  # of a sibling's
_HEADROOM = 1.3  # a length seldom grows by more from a node to its child
_WIDE_GAP = 0.03
_MEMORY_WEIGHT = 0.1  # a whole memory, against the objective
_WORK_PER_NODE, _WORK_PER_OPERATION = 2.2e-4, 7e-10
_NODE_BYTES, _CANDIDATE_BYTES, _MOST_BYTES = 4000, 25, 2**29  # a long run stops growing its tree at the last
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
    hosts: Floats  # what each rank holds of the pieces that have a host, for each host that has any
    homeless: Ints  # for each candidate, its pieces that have none
    homes: tuple[tuple[int, int], ...]  # the candidate and the host of each of the others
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
        span, self.pieces = problem.candidates.span, problem.candidates.pieces
        self.host = int(span[span < problem.ranks].max(initial=1))
        self.fills_host = (span == self.host) & (span > 1) & (shards.items[shards.kind] == 1)
        self.importance = np.maximum(shards.weight, _MEMORY_WEIGHT)
        self.heft = (shards.peak + shards.everywhere) @ self.importance + shards.cost
        # The branches are numbered: the lengths, the setups, the kinds, how many pieces have a host, and the levels.
        sizes = resources, len(self.setup_cost), len(shards.items), _HOMES, len(_LARGE)
        self.first_branch = np.cumsum(sizes)
        self.rate = np.repeat(_FIRST_RATES, sizes)
        self.trials = np.ones(len(self.rate))
        self.numbers, self.settled = count(), np.inf
        nothing = Mix(np.zeros(0), np.ones(resources), np.zeros(0), np.zeros(0, np.int64))
        everything = np.ones(candidates, bool), self.setup_cost == 0, np.zeros(resources), np.full(resources, np.inf)
        root = self._solved(
            Node(0.0, 0, shards, *everything, np.zeros((0, resources)), self.pieces, (), 0, 1, nothing, 0.0)
        )
        self.queue = [root] if root else []

    @property
    def bound(self) -> float:
        return min(self.cutoff, self.settled, self.queue[0].bound if self.queue else np.inf)

    @property
    def is_settled(self) -> bool:
        """Whether the bound is that of a node which nothing divides."""
        return self.settled <= self.bound

    @property
    def _is_full(self) -> bool:
        return len(self.queue) * (_NODE_BYTES + _CANDIDATE_BYTES * len(self.pieces)) > _MOST_BYTES

    def grow(self, work: float) -> Node | None:
        """Returns the last node that it took. It stops at one that nothing divides."""
        end, node = self.budget.spent + work, None
        while self.queue and self.queue[0].bound < self.cutoff and self.budget.spent < end and not self.budget.halted():
            if self._is_full:
                break
            node = heapq.heappop(self.queue)
            missed, wanted = self._missed(node)
            if not missed.any():
                self.settled = min(self.settled, node.bound)
                break
            branch = int((missed * self.rate).argmax())
            children = [self._solved(child) for child in self._children(node, branch, wanted)]
            gains = [min(child.cost if child else np.inf, self.cutoff) - node.cost for child in children]
            self._learn(branch, np.maximum(gains, 0) / missed[branch])
            for child in filter(None, children):
                heapq.heappush(self.queue, child)
        return node

    def _learn(self, branch: int, rates: Floats) -> None:
        """A branch is worth the geometric mean of its children's gains, and the less the more children it has."""
        rate = 2 / len(rates) * rates.clip(_LEAST_GAIN * rates.max()).prod() ** (1 / len(rates))
        self.trials[branch] = min(self.trials[branch] + 1, _TRIALS_REMEMBERED)
        self.rate[branch] += (rate - self.rate[branch]) / self.trials[branch]

    def _solved(self, node: Node) -> Node | None:
        """The node with its bound and its mix, unless it is cut off."""
        shards, paid = node.shards, float(self.setup_cost @ node.paid)
        spare = self.cutoff - paid - shards.weight @ node.low
        high = np.minimum(node.high, np.where(shards.weight > 0, node.low + spare, 1.0))
        allowed = node.allowed & (shards.peak <= high + _ROUNDING).all(axis=1)
        least = np.minimum.reduceat(np.where(allowed[:, None], shards.peak, np.inf), self.first)
        low = np.vstack([node.low, least - _ROUNDING, node.hosts]).max(axis=0)
        if (low > high).any() or not np.logical_or.reduceat(allowed, self.first).all():
            return None
        usual = np.where(shards.weight > 0, np.minimum(high, _HEADROOM * node.mix.lengths), high)
        is_large = (shards.size > _LARGE[node.level] * np.maximum(usual, _SHORTEST)).sum(axis=1) > 0
        bases, ranks = node.hosts, np.full(len(node.hosts), float(self.host))
        if others := shards.ranks - len(ranks) * self.host:
            bases, ranks = np.vstack([bases, 0 * low]), np.append(ranks, others)
        rows = len(shards.items) + len(shards.limit) + 2 * len(low) + len(ranks)
        mix = Mix(np.zeros(len(allowed)), low.copy(), np.zeros(len(low)), np.full(rows, -1))
        tolerance = max(_TOLERANCE * min(self.cutoff - node.bound, 3 * _WIDE_GAP), _LEAST_TOLERANCE)
        region = Region(allowed, is_large & (node.homeless > 0), low, high, bases, ranks, _STEPS * node.patience)
        bound, cost, operations = bound_region(
            shards, region, self.pool, mix, node.mix, node.bound - paid, self.cutoff - paid, tolerance
        )
        self.budget.spent += _WORK_PER_NODE + _WORK_PER_OPERATION * operations
        node = node._replace(
            bound=max(node.bound, bound + paid), number=-next(self.numbers), allowed=allowed, low=low, high=high
        )
        if node.bound >= self.cutoff:
            return None
        if cost + paid > node.bound + 4 * tolerance and node.level:
            return self._solved(node._replace(level=node.level - 1, patience=_MORE_PATIENCE * node.patience))
        return node._replace(mix=mix, cost=cost + paid)

    def _missed(self, node: Node) -> tuple[Floats, Floats]:
        """What the mix leaves out, for each branch, and where to divide each length."""
        shards, (uses, lengths, top, _) = self.shards, node.mix
        is_used = uses > _WHOLE
        top = np.maximum(top, shards.peak[is_used].max(axis=0, initial=0))
        lengths = np.where(shards.weight > 0, lengths, np.clip(1 - uses @ shards.everywhere, lengths, node.high))
        setups = self.setup_cost * (self.needs[is_used].any(axis=0) & ~node.paid)
        kinds = np.maximum.reduceat(self._fractions(uses), self.first)
        homes = (np.arange(_HOMES) == len(node.homes)) * self._without_host(node).max()
        homes *= min(_WIDE_GAP / (self.cutoff - node.bound), 1) ** 2  # hosts multiply the nodes, and gain little each
        levels = np.zeros(len(_LARGE))
        levels[node.level] = (
            min(self.cutoff - node.bound, _WIDE_GAP)
            / node.patience
            * (node.level + 1 < len(_LARGE) and node.patience <= _MOST_PATIENCE)
        )
        missed = np.concatenate([(top - lengths) * self.importance, setups, kinds, homes, levels])
        return missed * (missed > _LEAST_TOLERANCE), (lengths + top) / 2

    def _fractions(self, uses: Floats) -> Floats:
        fraction = abs(uses - uses.round())
        return fraction * (fraction > _WHOLE) * self.heft

    def _without_host(self, node: Node) -> Floats:
        """How much it may matter where the next piece of each candidate goes."""
        is_wanted = self.fills_host & (node.homeless > 0) & (node.mix.uses > 0.5)
        return self.shards.size @ self.importance * is_wanted

    def _on_each_host(self, node: Node) -> Iterator[Node]:
        """Hosts that have no piece yet are alike, so one stands for them all."""
        candidate = int(self._without_host(node).argmax())
        is_it = np.arange(len(node.allowed)) == candidate
        is_rival = (self.shards.kind == self.shards.kind[candidate]) & ~is_it
        if (node.allowed & is_rival).any():
            yield node._replace(allowed=node.allowed & ~is_it)
        homeless = node.homeless - is_it
        number = np.where(is_it, max(homeless[candidate], 1) * self.host, node.shards.number)
        node = node._replace(
            allowed=node.allowed & ~is_rival, paid=node.paid | self.needs[candidate], homeless=homeless
        )
        for host in range(min(len(node.hosts) + 1, self.shards.ranks // self.host)):
            hosts = np.pad(node.hosts, ((0, int(host == len(node.hosts))), (0, 0)))
            hosts[host] += self.shards.size[candidate] * (1 - _ROUNDING)
            yield node._replace(
                shards=node.shards._replace(number=number), hosts=hosts, homes=(*node.homes, (candidate, host))
            )

    def _children(self, node: Node, branch: int, middles: Floats) -> Iterator[Node]:
        setups, kinds, homes, levels, _ = self.first_branch
        if branch < setups:
            is_own = np.arange(setups) == branch
            yield node._replace(high=np.where(is_own, middles, node.high))
            yield node._replace(low=np.where(is_own, middles, node.low))
        elif branch < kinds:
            yield node._replace(allowed=node.allowed & ~self.needs[:, branch - setups])
            yield node._replace(paid=node.paid | (np.arange(len(node.paid)) == branch - setups))
        elif branch < homes:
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
        elif branch < levels:
            yield from self._on_each_host(node)
        else:
            yield node._replace(level=node.level + 1)
