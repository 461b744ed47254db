"""Grows the tree of patterns for a searcher, and searches from the choices that it finds."""

from optplan.solvers.heuristics.restarts import probe
from optplan.solvers.patterns.nodes import MOST_KINDS, Nodes
from optplan.solvers.patterns.tree import Tree
from optplan.solvers.search.searcher import Searcher

_WORK_PER_HINT = 0.01  # of the run
_HIGHEST = 3.0  # until there is a plan, the bound is sought only up to this many times the last
_WORTH_GOING_ON = 0.02  # of the gap, closed in one climb
_ROUNDING = 1e-7


class Patterns:
    """The rung's state, which lasts from one `climb` to the next."""

    def __init__(self, searcher: Searcher) -> None:
        self.searcher = searcher
        self.tree: Tree | None = None

    @property
    def places_on_hosts(self) -> bool:
        """Whether the tree has pieces to give to hosts, which keeps it gaining for longer."""
        return self.tree is not None and bool(self.tree.nodes.fills_host.any())

    @property
    def is_settled(self) -> bool:
        """Whether the tree can prove no more."""
        return self.tree is not None and self.tree.is_settled

    def climb(self, work: float) -> bool:
        """Returns whether the bound is still rising. If not, it goes on finding choices that are worth a search."""
        searcher, incumbent, budget = self.searcher, self.searcher.incumbent, self.searcher.budget
        if searcher.done or len(searcher.problem.kind_count) > MOST_KINDS or not incumbent.bound:
            return False
        if self.tree is None:
            self.reduced, self.scale = searcher.reduced(), min(incumbent.objective, _HIGHEST * incumbent.bound)
            self.tree = Tree(Nodes(self.reduced.problem, self.scale, budget))
        tree, nodes, end = self.tree, self.tree.nodes, budget.spent + work
        before = incumbent.bound
        while not searcher.done and budget.spent < end:
            nodes.cutoff = min(incumbent.objective / self.scale, 1.0)
            node = tree.grow(max(_WORK_PER_HINT * budget.work, searcher.short_work / 2))
            incumbent.prove(tree.bound * self.scale * (1 - _ROUNDING))
            if node is None:
                return False
            hint = self.reduced.lift(nodes.outline(node))
            incumbent.hint(hint)
            probe(searcher, hint)
            if tree.is_settled:
                return False
        return incumbent.bound > before + _WORTH_GOING_ON * (self.scale * nodes.cutoff - before)
