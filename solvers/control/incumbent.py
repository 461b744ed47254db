"""The incumbent, which is the best assignment so far, together with the best dual bound."""

import math
import threading

from optplan.models.problem.problem import Assignment, Problem
from optplan.solvers.control.settings import OPTIMAL_GAP

_MARGIN = 0.99  # so that rounding in the final pricing cannot undo a proof


class Incumbent:
    """Keeps the best `assignment` and `bound` that it is offered, and passes both on to its `parent`.

    Threads may share one. Until an assignment fits, `closest` is the one that overflows least.
    """

    def __init__(self, problem: Problem, parent: "Incumbent | None" = None) -> None:
        self.problem, self.parent = problem, parent
        self.assignment: Assignment | None = None
        self.objective = math.inf
        self.bound = 0.0
        self.closest: Assignment | None = None
        self.hints: list[Assignment] = []  # from an engine: good choices of candidates, perhaps only partly placed
        self._overflow = math.inf
        self._lock = threading.Lock()

    @property
    def proved(self) -> bool:
        """Whether the assignment is optimal, or there can be none."""
        return self.is_within(OPTIMAL_GAP)

    def is_within(self, gap: float) -> bool:
        return self.objective <= self.bound * (1 + _MARGIN * gap)

    def offer(self, assignment: Assignment, objective: float | None = None) -> None:
        """Takes a fully placed assignment of `problem`, which need not fit."""
        objective = self.problem.objective(assignment) if objective is None else objective
        with self._lock:
            if objective < self.objective:
                self.assignment, self.objective = assignment, objective
            elif self.assignment is None:
                overflow = (self.problem.load_of(assignment)[self.problem.phases :] - self.problem.capacity).max()
                if overflow < self._overflow:
                    self.closest, self._overflow = assignment, overflow
        if self.parent:
            self.parent.offer(assignment, objective)

    def prove(self, bound: float) -> None:
        with self._lock:
            self.bound = max(self.bound, float(bound))
        if self.parent:
            self.parent.prove(bound)

    def hint(self, assignment: Assignment) -> None:
        self.hints.append(assignment)
        if self.parent:
            self.parent.hint(assignment)
