"""Branches until the patterns' linear program sees what a plan really costs.

A branch divides a length's range, bans or pays a setup, makes a candidate's uses whole, or says which host has a piece
that fills one. Or it refines: smaller shards then need a pattern too. The tree learns what each of those has gained so
far, and takes the likeliest.
"""

import heapq
from collections.abc import Iterator

import numpy as np

from optplan.models.common.arrays import Floats
from optplan.solvers.patterns.nodes import LARGE, LEAST_TOLERANCE, ROUNDING, WHOLE, WIDE_GAP, Node, Nodes

_MOST_PATIENCE = 125
_FIRST_RATES = (0.1, 0.3, 0.02, 0.1, 0.03)  # the gain for what is missed, by the sort of branch
_HOMES = 16  # the most pieces that are given a host
_TRIALS_REMEMBERED = 20
_LEAST_GAIN = 0.002  # of a sibling's
_NODE_BYTES, _CANDIDATE_BYTES, _MOST_BYTES = 4000, 20, 2**29  # a long run stops growing its tree at the last


class Tree:
    """A best-first search that can be resumed."""

    def __init__(self, nodes: Nodes) -> None:
        self.nodes, self.shards, self.budget = nodes, (shards := nodes.shards), nodes.budget
        self.heft = (shards.peak + shards.everywhere) @ nodes.importance + shards.cost
        # The branches are numbered: the lengths, the setups, the kinds, how many pieces have a host, and the levels.
        sizes = len(shards.weight), len(nodes.setup_cost), len(shards.items), _HOMES, len(LARGE)
        self.first_branch = np.cumsum(sizes)
        self.rate = np.repeat(_FIRST_RATES, sizes)
        self.trials = np.ones(len(self.rate))
        self.settled = np.inf
        root = nodes.solved(nodes.root())
        self.queue = [root] if root else []

    @property
    def bound(self) -> float:
        return min(self.nodes.cutoff, self.settled, self.queue[0].bound if self.queue else np.inf)

    @property
    def is_settled(self) -> bool:
        """Whether the bound is that of a node which nothing divides."""
        return self.settled <= self.bound

    @property
    def _is_full(self) -> bool:
        return len(self.queue) * (_NODE_BYTES + _CANDIDATE_BYTES * len(self.heft)) > _MOST_BYTES

    def grow(self, work: float) -> Node | None:
        """Returns the last node that it took. It stops at one that nothing divides."""
        end, node = self.budget.spent + work, None
        while self.queue and self.queue[0].bound < self.nodes.cutoff:
            if self._is_full or self.budget.spent >= end or self.budget.halted():
                break
            node = heapq.heappop(self.queue)
            missed, wanted = self._missed(node)
            if not missed.any():
                self.settled = min(self.settled, node.bound)
                break
            branch = int((missed * self.rate).argmax())
            children = [self.nodes.solved(child) for child in self._children(node, branch, wanted)]
            gains = [min(child.cost if child else np.inf, self.nodes.cutoff) - node.cost for child in children]
            self._learn(branch, np.maximum(gains, 0) / missed[branch])
            for child in filter(None, children):
                heapq.heappush(self.queue, child)
        return node

    def _learn(self, branch: int, rates: Floats) -> None:
        """A branch is worth the geometric mean of its children's gains, and the less the more children it has."""
        rate = 2 / len(rates) * rates.clip(_LEAST_GAIN * rates.max()).prod() ** (1 / len(rates))
        self.trials[branch] = min(self.trials[branch] + 1, _TRIALS_REMEMBERED)
        self.rate[branch] += (rate - self.rate[branch]) / self.trials[branch]

    def _missed(self, node: Node) -> tuple[Floats, Floats]:
        """What the mix leaves out, for each branch, and where to divide each length."""
        nodes, shards, (uses, _, lengths, top, _) = self.nodes, self.shards, node.mix
        is_used, gap = uses > WHOLE, nodes.cutoff - node.bound
        top = np.maximum(top, shards.peak[is_used].max(axis=0, initial=0))
        lengths = np.where(shards.weight > 0, lengths, np.clip(1 - uses @ shards.everywhere, lengths, node.high))
        setups = nodes.setup_cost * (nodes.needs[is_used].any(axis=0) & ~node.paid)
        kinds = np.maximum.reduceat(self._fractions(uses), nodes.problem.first_candidate[:-1])
        homes = (np.arange(_HOMES) == len(node.homes)) * nodes.without_host(node).max()
        homes *= min(WIDE_GAP / gap, 1) ** 2  # hosts multiply the nodes, and gain little each
        may_refine = node.level + 1 < len(LARGE) and node.patience <= _MOST_PATIENCE
        levels = (np.arange(len(LARGE)) == node.level) * min(gap, WIDE_GAP) / node.patience * may_refine
        missed = np.concatenate([(top - lengths) * nodes.importance, setups, kinds, homes, levels])
        return missed * (missed > LEAST_TOLERANCE), (lengths + top) / 2

    def _fractions(self, uses: Floats) -> Floats:
        fraction = abs(uses - uses.round())
        return fraction * (fraction > WHOLE) * self.heft

    def _children(self, node: Node, branch: int, middles: Floats) -> Iterator[Node]:
        setups, kinds, homes, levels, _ = self.first_branch
        if branch < setups:
            is_own = np.arange(setups) == branch
            yield node._replace(high=np.where(is_own, middles, node.high))
            yield node._replace(low=np.where(is_own, middles, node.low))
        elif branch < kinds:
            yield node._replace(allowed=node.allowed & ~self.nodes.needs[:, branch - setups])
            yield node._replace(paid=node.paid | (np.arange(len(node.paid)) == branch - setups))
        elif branch < homes:
            is_own = self.shards.kind == branch - kinds
            candidate = (self._fractions(node.mix.uses) * is_own).argmax()
            is_it, fewer = np.arange(len(is_own)) == candidate, np.floor(node.mix.uses[candidate])
            if fewer:
                yield node._replace(shards=node.shards.with_row(is_it, fewer))
            else:
                yield node._replace(allowed=node.allowed & ~is_it)
            node = node._replace(paid=node.paid | self.nodes.needs[candidate])
            if fewer + 1 < self.shards.items[branch - kinds]:
                node = node._replace(low=np.maximum(node.low, self.shards.peak[candidate] - ROUNDING))
                yield node._replace(shards=node.shards.with_row(-1.0 * is_it, -fewer - 1))
            else:
                yield node._replace(allowed=node.allowed & (is_it | ~is_own))
        elif branch < levels:
            yield from self.nodes.on_each_host(node, int(self.nodes.without_host(node).argmax()))
        else:
            yield node._replace(level=node.level + 1)
