"""Programs that say where pieces go: on which host, or on which rank, which is the whole program."""

import numpy as np

from optplan.models.problem import Problem
from optplan.solvers.exact.cuts import large_piece_cuts
from optplan.solvers.exact.oracle import Oracle
from optplan.solvers.exact.pooled import tighten
from optplan.solvers.exact.program import Effort, Outcome
from optplan.solvers.presolve import Reduced, without_memory
from optplan.solvers.restarts import search_from_hint

IMPROVEMENT = 2e-5  # these programs look only for assignments that are better by this part
_MOST_HOST_VARIABLES, _MOST_RANK_VARIABLES = 2500, 1200  # beyond these, engines add nothing in seconds


def solve_placed(oracle: Oracle, work: float, *, by_rank: bool) -> Outcome:
    """First without memory, which often does not matter, and has far fewer candidates."""
    lane = oracle.lane
    if not lane.done and lane.record.assignment and len((reduced := lane.reduced()).problem.capacity):
        outcome = _solve(oracle, without_memory(reduced), work, by_rank)
        if outcome is not Outcome.SOLVED or not by_rank:
            return outcome
    return Outcome.STOPPED if lane.done else _solve(oracle, lane.reduced(), work, by_rank)


def _host_size(problem: Problem) -> int:
    span = problem.candidates.span
    return int(span[span < problem.ranks].max(initial=1))


def _solve(oracle: Oracle, reduced: Reduced, work: float, by_rank: bool) -> Outcome:
    lane, problem, host = oracle.lane, reduced.problem, _host_size(reduced.problem)
    cell = 1 if by_rank else host
    variables = (problem.ranks // np.maximum(problem.candidates.span, cell)).sum()
    if variables > (_MOST_RANK_VARIABLES if by_rank else _MOST_HOST_VARIABLES) or not (by_rank or host > 1):
        return Outcome.STOPPED
    question = oracle.question(reduced, lane.record.objective)
    tighten(oracle, question, work / 4)
    formulation = question.formulation
    formulation.add_cells(cell)
    for cut in large_piece_cuts(formulation) if cell > 1 else []:
        formulation.add_cut(cut, cell)
    if host > 1:
        formulation.order_hosts(host)
    if lane.record.assignment:
        question.proves = lane.record.objective * (1 - IMPROVEMENT)
        formulation.add_cutoff(question.proves)
    solution = oracle.ask(question, Effort(work, IMPROVEMENT))
    if solution.values is not None:
        search_from_hint(lane, lane.record.hints[-1])
    return solution.outcome
