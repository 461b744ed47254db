"""Puts programs to an engine, and enters the answers in a searcher's incumbent."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from optplan.models.common.arrays import Floats
from optplan.solvers.engines.processes import Engine, EngineDied, EngineProcess
from optplan.solvers.presolve.reductions import Reduced
from optplan.solvers.program.formulation import Formulation
from optplan.solvers.program.program import EngineLimits, Outcome, Solution
from optplan.solvers.search.searcher import Searcher

_MOST_PEAK_ROWS = 1500
_ENGINE_TOLERANCE = 2e-7  # taken off every bound, which an engine proves only to its own precision
_LEAST_WORK = 0.005


@dataclass
class Relaxation:
    """A program for a presolved problem. What it leaves out costs `valid_up_to` or more, which caps its bound."""

    reduced: Reduced
    formulation: Formulation
    valid_up_to: float
    values: Floats | None = None  # the last solution that an engine found


@dataclass(frozen=True)
class Subsolver:
    """An engine in its process, working for one searcher and on that searcher's budget."""

    searcher: Searcher
    process: EngineProcess
    engine: Engine

    def pooled_relaxation(self, reduced: Reduced, valid_up_to: float) -> Relaxation:
        """Builds the pooled program, to which a caller may add cuts and cells."""
        incumbent = self.searcher.incumbent
        scale = (incumbent.objective if incumbent.assignment else incumbent.bound) or 1.0
        formulation = Formulation(reduced.problem, scale, incumbent.objective)
        footprint = formulation.footprint
        peaks = footprint.peak * footprint.weight
        formulation.phases_outlast_their_pieces(peaks > np.sort(peaks)[:-_MOST_PEAK_ROWS].max(initial=0))
        return Relaxation(reduced, formulation, valid_up_to)

    def prove(self, relaxation: Relaxation, limits: EngineLimits) -> Solution:
        """Solves a relaxation. The searcher's incumbent gets its dual bound, and its solution as a hint."""

        def enter(solution: Solution, final: bool = False) -> None:
            # When progress arrives depends on the clock, so it must bypass the searcher's own incumbent.
            if incumbent := self.searcher.incumbent if final else self.searcher.incumbent.parent:
                incumbent.prove(
                    min(solution.bound * relaxation.formulation.scale, relaxation.valid_up_to) * (1 - _ENGINE_TOLERANCE)
                )
                if solution.values is not None:
                    incumbent.hint(relaxation.reduced.lift(relaxation.formulation.decode(solution.values)))

        solution = self.solve(relaxation.formulation, limits, enter)
        enter(solution, final=True)
        if solution.values is not None:
            relaxation.values = solution.values
        return solution

    def solve(self, formulation: Formulation, limits: EngineLimits, report: Callable[[Solution], None]) -> Solution:
        searcher, solution = self.searcher, None
        try:
            if self.process.alive and not searcher.done:
                limits = replace(limits, seed=searcher.seed())
                solution = self.process.solve(self.engine, formulation.program, limits, report, searcher.budget.halted)
        except EngineDied as death:
            warnings.warn(f"{death}; going on without it", RuntimeWarning, stacklevel=1)
        solution = solution or Solution(Outcome.STOPPED, -np.inf)
        searcher.budget.spent += max(solution.work, _LEAST_WORK)
        return solution
