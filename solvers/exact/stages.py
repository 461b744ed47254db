"""What an engine is asked: first the pooled relaxation, and then ever more of the whole program."""

import warnings
from dataclasses import replace

import numpy as np

from optplan.models.problem import Assignment
from optplan.models.shard_batch import Flags
from optplan.solvers.exact.cuts import large_piece_cuts, violated_cuts
from optplan.solvers.exact.formulation import Cut, Formulation
from optplan.solvers.exact.program import Effort, Outcome, Solution
from optplan.solvers.exact.worker import Engine, EngineDied, Worker
from optplan.solvers.lane import Lane
from optplan.solvers.presolve import Reduced, without_memory
from optplan.solvers.prices import Footprint, price_memory
from optplan.solvers.restarts import search_from_hint

_CUT_ROUNDS = 8
_MOST_PEAK_ROWS = 1500
_MOST_INTEGER_KINDS = 60
_MOST_VARIABLES = {"hosts": 2500, "ranks": 1200}
_IMPROVEMENT = 2e-5  # the whole program looks only for assignments that are better by this part
_ENGINE_TOLERANCE = 2e-7  # taken off every bound, which the engine proves only to its own precision


class Stages:
    def __init__(self, lane: Lane, worker: Worker) -> None:
        self.lane, self.worker = lane, worker

    def formulate(self, reduced: Reduced, relaxed: Flags | bool = False) -> Formulation:
        record = self.lane.record
        scale = (record.objective if record.assignment else record.bound) or 1.0
        formulation = Formulation(reduced.problem, scale, record.objective, relaxed)
        peaks = formulation.footprint.peak * formulation.footprint.weight
        formulation.add_peaks(peaks > np.sort(peaks)[:-_MOST_PEAK_ROWS].max(initial=0))
        return formulation

    def ask(
        self, engine: Engine, reduced: Reduced, formulation: Formulation, effort: Effort, proves: float
    ) -> Solution:
        """`proves` is the most that this program's bound can prove: what it leaves out costs at least that."""
        lane = self.lane

        def bound_of(solution: Solution) -> float:
            return min(solution.bound * formulation.scale, proves) * (1 - _ENGINE_TOLERANCE)

        def report(solution: Solution) -> None:  # when these arrive depends on the clock, so the lane must not see them
            if shared := lane.record.parent:
                shared.prove(bound_of(solution))
                if solution.values is not None:
                    shared.hint(reduced.lift(formulation.decode(solution.values)))

        solution = None
        try:
            if self.worker.alive and not lane.done:
                effort = replace(effort, seed=lane.seed())
                solution = self.worker.solve(engine, formulation.program, effort, report, lane.budget.halted)
        except EngineDied as death:
            warnings.warn(f"{death}; going on without it", RuntimeWarning, stacklevel=1)
        solution = solution or Solution(Outcome.STOPPED, -np.inf)
        lane.budget.spent += solution.work
        lane.record.prove(bound_of(solution))
        return solution

    def pooled(self, engine: Engine, work: float) -> None:
        """No ranks, only their totals, tightened by rounds of cuts. It gives a bound and a choice of candidates."""
        lane = self.lane
        reduced, cutoff = lane.reduced(), lane.record.objective
        minor = _minor_candidates(reduced)
        self._cut_rounds(engine, reduced, self.formulate(reduced, minor), work, cutoff)

    def _cut_rounds(
        self, engine: Engine, reduced: Reduced, formulation: Formulation, work: float, proves: float
    ) -> list[Cut]:
        lane = self.lane
        cuts: list[Cut] = []
        hint: Assignment | None = None
        for _ in range(_CUT_ROUNDS):
            solution = self.ask(engine, reduced, formulation, Effort(work / 3, gap=2e-5), proves)
            if solution.values is None:
                break
            lane.record.hint(hint := reduced.lift(formulation.decode(solution.values)))
            new = [cut for cut in violated_cuts(formulation, solution.values) if cut not in cuts]
            work -= solution.work
            if not new or work <= 0:
                break
            for cut in new:
                formulation.add_cut(cut, formulation.problem.ranks)
            cuts += new
        if hint:
            search_from_hint(lane, hint)
        return cuts

    def placed(self, engine: Engine, level: str, work: float) -> None:
        """Pieces are placed on hosts, or on ranks, which is the whole program. It is tried without memory first."""
        for memory in (False, True):
            if self.lane.done:
                return
            reduced = self.lane.reduced()
            if not memory:
                if not len(reduced.problem.capacity) or not self.lane.record.assignment:
                    continue
                reduced = without_memory(reduced)
            if self._placed(engine, reduced, level, work) is not Outcome.SOLVED:
                return

    def _placed(self, engine: Engine, reduced: Reduced, level: str, work: float) -> Outcome:
        lane, problem = self.lane, reduced.problem
        span = problem.candidates.span
        host = int(span[span < problem.ranks].max(initial=1))
        cell = host if level == "hosts" else 1
        size = (problem.ranks // np.maximum(span, cell)).sum()
        if size > _MOST_VARIABLES[level] or (level == "hosts" and host == 1):
            return Outcome.STOPPED
        formulation = self.formulate(reduced)
        for cut in self._cut_rounds(engine, reduced, formulation, work / 4, lane.record.objective):
            pass
        formulation.add_cells(cell, np.ones(len(span), bool))
        for cut in large_piece_cuts(formulation) if cell > 1 else []:
            formulation.add_cut(cut, cell)
        if host > 1:
            formulation.order_hosts(host)
        cutoff = lane.record.objective * (1 - _IMPROVEMENT)
        if lane.record.assignment:
            formulation.add_cutoff(cutoff)
        solution = self.ask(engine, reduced, formulation, Effort(work, gap=_IMPROVEMENT), cutoff)
        if solution.values is not None:
            lane.record.hint(hint := reduced.lift(formulation.decode(solution.values)))
            search_from_hint(lane, hint)
        return solution.outcome


def _minor_candidates(reduced: Reduced) -> Flags:
    """Those of all but the weightiest kinds. Fractions of them hardly change the bound."""
    problem = reduced.problem
    footprint = Footprint.of(problem)
    prices = price_memory(footprint, footprint.mean_cost)
    weight = (
        np.minimum.reduceat(footprint.solo_cost, problem.first_candidate[:-1]) + prices.priced_cost[prices.cheapest]
    )
    place = np.argsort(np.argsort(-weight, kind="stable"))
    return (place >= _MOST_INTEGER_KINDS)[problem.candidates.kind]
