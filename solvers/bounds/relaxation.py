"""Puts programs to an engine, and enters the answers in a lane's record."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from optplan.models.common.arrays import Flags
from optplan.solvers.engines.process import Engine, EngineDied, Worker
from optplan.solvers.presolve.reductions import Reduced
from optplan.solvers.program.formulation import Formulation
from optplan.solvers.program.program import Effort, Outcome, Solution
from optplan.solvers.search.searcher import Lane

_MOST_PEAK_ROWS = 1500
_ENGINE_TOLERANCE = 2e-7  # taken off every bound, which an engine proves only to its own precision
_LEAST_WORK = 0.005


@dataclass
class Question:
    """Whatever the program leaves out costs at least `proves`, so its bound counts only up to that."""

    reduced: Reduced
    formulation: Formulation
    proves: float


@dataclass(frozen=True)
class Oracle:
    lane: Lane
    worker: Worker
    engine: Engine

    def question(self, reduced: Reduced, proves: float, dust: Flags | bool = False) -> Question:
        """The pooled program, ready for more detail."""
        record = self.lane.record
        scale = (record.objective if record.assignment else record.bound) or 1.0
        formulation = Formulation(reduced.problem, scale, record.objective, dust)
        footprint = formulation.footprint
        peaks = footprint.peak * footprint.weight * ~formulation.dust[footprint.candidate]
        formulation.add_peaks(peaks > np.sort(peaks)[:-_MOST_PEAK_ROWS].max(initial=0))
        return Question(reduced, formulation, proves)

    def ask(self, question: Question, effort: Effort) -> Solution:
        """The lane's record gets the bound, and the solution as a hint."""

        def enter(solution: Solution, final: bool = False) -> None:
            # When progress arrives depends on the clock, so it must bypass the lane's own record.
            if record := self.lane.record if final else self.lane.record.parent:
                record.prove(
                    min(solution.bound * question.formulation.scale, question.proves) * (1 - _ENGINE_TOLERANCE)
                )
                if solution.values is not None:
                    record.hint(question.reduced.lift(question.formulation.decode(solution.values)))

        solution = self.solve(question.formulation, effort, enter)
        enter(solution, final=True)
        return solution

    def solve(self, formulation: Formulation, effort: Effort, report: Callable[[Solution], None]) -> Solution:
        lane, solution = self.lane, None
        try:
            if self.worker.alive and not lane.done:
                effort = replace(effort, seed=lane.seed())
                solution = self.worker.solve(self.engine, formulation.program, effort, report, lane.budget.halted)
        except EngineDied as death:
            warnings.warn(f"{death}; going on without it", RuntimeWarning, stacklevel=1)
        solution = solution or Solution(Outcome.STOPPED, -np.inf)
        lane.budget.spent += max(solution.work, _LEAST_WORK)
        return solution
