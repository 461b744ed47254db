"""Says which host has each piece that fills one, by a dive through the patterns' linear program.

The annealer seldom moves such a piece, since the smaller pieces of two whole hosts would have to follow it. In the
linear program they are fluid, and follow at once.
"""

import numpy as np

from optplan.models.common.arrays import Flags
from optplan.models.problem.problem import Assignment
from optplan.solvers.patterns.master import Mix
from optplan.solvers.patterns.nodes import MOST_KINDS, Node, Nodes, fills_a_host
from optplan.solvers.search.searcher import Searcher

_MOST_SLACK = 0.25  # a piece may be this much longer than its phase needs to be in the start
_LEAST_FILL = 0.95  # fluid fills a memory to the brim, which pieces cannot
_GOOD_ENOUGH = 1e-3  # of the objective: a host that costs no more ends the trials, and closer ones count as ties
_LONGEST = 2  # times a short search


class Diver:
    """Dives among the candidates that a searcher has now."""

    def __init__(self, searcher: Searcher) -> None:
        self.searcher, (self.reduced, self.space) = searcher, searcher.space()
        self.nodes = Nodes(self.reduced.problem, searcher.incumbent.objective, searcher.budget)

    @staticmethod
    def may_help(searcher: Searcher) -> bool:
        """Whether the best plan has pieces that fill hosts, and a dive is affordable."""
        problem, best = searcher.problem, searcher.incumbent.assignment
        if best is None or len(problem.kind_count) > MOST_KINDS:
            return False
        return bool(problem.candidates.pieces[best.choice] @ fills_a_host(problem)[best.choice] > 1)

    def dive(self, start: Assignment) -> Assignment | None:
        """Returns candidates that need no setups but those of `start`, with the pieces placed that fill a host."""
        nodes, searcher = self.nodes, self.searcher
        end, node = searcher.budget.spent + _LONGEST * searcher.short_work, self._near(start)
        while node and (weights := nodes.without_host(node)).any() and searcher.budget.spent < end:
            node = None if searcher.done else self._deeper(node, int(weights.argmax()))
        return node and self.reduced.lift(nodes.outline(node))

    def _near(self, start: Assignment) -> Node | None:
        """The plans whose lengths are within random limits, which make each dive another."""
        nodes, shards, random = self.nodes, self.nodes.shards, self.searcher.random
        choice = self.reduced.lower(start, self.space.prices.cheapest).choice
        root, mean = nodes.root(), shards.mean_loads(choice)
        slack, is_phase = 1 + _MOST_SLACK * random.random(len(mean)), shards.weight > 0
        high = np.where(is_phase, slack * np.maximum(mean, shards.peak[choice].max(axis=0)), 1.0)
        root = root._replace(allowed=root.allowed & (shards.peak <= high).all(axis=1))
        if not (node := self._with_fewer_setups(root, nodes.needs[choice].any(axis=0))):
            return None
        fill = random.uniform(np.clip(mean, _LEAST_FILL, 1), 1)
        return nodes.solved(node._replace(high=np.where(is_phase, np.maximum(high, slack * node.mix.lengths), fill)))

    def _with_fewer_setups(self, root: Node, paid: Flags) -> Node | None:
        """Does without each setup that gains little, as a search cannot close one that several items use."""
        nodes, random = self.nodes, self.searcher.random

        def paying(setups: Flags, mix: Mix) -> Node | None:
            allowed = root.allowed & ~nodes.needs[:, ~(setups | root.paid)].any(axis=1)
            return nodes.solved(root._replace(allowed=allowed, paid=setups | root.paid, mix=mix))

        best = paying(paid, root.mix)
        for setup in random.permutation(np.flatnonzero(paid & ~root.paid)):
            fewer = best and paying(best.paid & (np.arange(len(paid)) != setup), best.mix)
            if best and fewer and fewer.cost < best.cost + nodes.setup_cost[setup] * random.random():
                best = fewer
        return best

    def _deeper(self, node: Node, candidate: int) -> Node | None:
        """Tries first the host that the mix favours."""
        children, random, best = list(self.nodes.on_each_host(node, candidate)), self.searcher.random, None
        hosts = sum(child.homes != node.homes for child in children)
        order = dict.fromkeys([node.mix.joined[candidate] % hosts, *random.permutation(hosts), len(children) - 1])
        for child in filter(None, (self.nodes.solved(children[index]) for index in order)):
            if best is None or child.cost < best.cost + _GOOD_ENOUGH * random.normal():
                best = child
            if best.cost < node.cost + _GOOD_ENOUGH:
                break
        return best
