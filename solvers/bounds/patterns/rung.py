"""Grows the tree of patterns for a searcher, and searches from the choices that it finds."""

import numpy as np

from optplan.models.problem.problem import Assignment, Problem
from optplan.solvers.bounds.patterns.tree import Node, Tree
from optplan.solvers.heuristics.restarts import probe
from optplan.solvers.search.searcher import Searcher

_MOST_KINDS = 400  # the simplex has a row for each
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
        return self.tree is not None and bool(self.tree.fills_host.any())

    def climb(self, work: float) -> bool:
        """Returns whether the bound is still rising. If not, it goes on finding choices that are worth a search."""
        searcher, incumbent, budget = self.searcher, self.searcher.incumbent, self.searcher.budget
        if searcher.done or len(searcher.problem.kind_count) > _MOST_KINDS or not incumbent.bound:
            return False
        if self.tree is None:
            self.reduced, self.scale = searcher.reduced(), min(incumbent.objective, _HIGHEST * incumbent.bound)
            self.tree = Tree(self.reduced.problem, self.scale, budget)
        tree, problem, end = self.tree, self.reduced.problem, budget.spent + work
        before = incumbent.bound
        while not searcher.done and budget.spent < end:
            tree.cutoff = min(incumbent.objective / self.scale, 1.0)
            node = tree.grow(max(_WORK_PER_HINT * budget.work, searcher.short_work / 2))
            incumbent.prove(tree.bound * self.scale * (1 - _ROUNDING))
            if node is None:
                return False
            hint = self.reduced.lift(_outline(problem, node, tree.host))
            incumbent.hint(hint)
            probe(searcher, hint)
            if tree.is_settled:
                return False
        return incumbent.bound > before + _WORTH_GOING_ON * (self.scale * tree.cutoff - before)


def _outline(problem: Problem, node: Node, host: int) -> Assignment:
    """The candidates of a node's mix, with the pieces placed that have a host."""
    choice, starts = problem.choice_near(node.mix.uses), np.full(problem.first_slot[-1], -1)
    for candidate, home in node.homes:
        item = np.argmax(problem.item_kind == problem.candidates.kind[candidate])
        own = starts[problem.first_slot[item] :]
        choice[item], own[own.argmin()] = candidate, home * host
    return Assignment(choice, starts)
