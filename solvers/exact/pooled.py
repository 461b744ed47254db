"""The pooled relaxation: no ranks, only their totals. It gives a bound and a choice of candidates."""

import numpy as np

from optplan.models.shard_batch import Flags
from optplan.solvers.exact.cuts import violated_cuts
from optplan.solvers.exact.formulation import Cut
from optplan.solvers.exact.oracle import Oracle, Question
from optplan.solvers.exact.program import Effort
from optplan.solvers.exact.worker import Engine
from optplan.solvers.presolve import Reduced, without_memory
from optplan.solvers.prices import Footprint, price_memory
from optplan.solvers.restarts import search_from_hint

_CUT_ROUNDS = 8
_GAP, _LARGE_GAP = 2e-5, 1e-3
_MAJOR_KINDS = 60
_MOST_CANDIDATES = 150_000  # PuLP takes seconds to pass more on
_ROOMY = 0.9


def solve_pooled(oracle: Oracle, work: float) -> None:
    lane = oracle.lane
    reduced, cutoff = lane.reduced(), lane.record.objective
    minor = _minor_candidates(reduced)
    if not minor.any():
        tighten(oracle, oracle.question(reduced, cutoff), work)
    elif oracle.engine is Engine.HIGHS and len(minor) <= _MOST_CANDIDATES:
        _solve_large(oracle, reduced, work)
    else:
        _choose_major(oracle, reduced, minor, work)


def tighten(oracle: Oracle, question: Question, work: float, gap: float = _GAP) -> None:
    """Solves, adds the cuts that the solution violates, and repeats. The last choice is then placed."""
    lane, formulation = oracle.lane, question.formulation
    cuts: set[Cut] = set()
    hints = len(lane.record.hints)
    for _ in range(_CUT_ROUNDS):
        solution = oracle.ask(question, Effort(work / 3, gap))
        work -= solution.work
        new = [] if solution.values is None else sorted(set(violated_cuts(formulation, solution.values)) - cuts)
        if not new or work <= 0:
            break
        for cut in new:
            formulation.add_cut(cut, formulation.problem.ranks)
        cuts.update(new)
    if len(lane.record.hints) > hints:
        search_from_hint(lane, lane.record.hints[-1])


def _solve_large(oracle: Oracle, reduced: Reduced, work: float) -> None:
    """First all in fractions, which is quick. Then only the major kinds are whole, and memory is left out if it is roomy."""
    lane = oracle.lane
    question = oracle.question(reduced, lane.record.objective, relaxed=True)
    values = oracle.ask(question, Effort(work, _LARGE_GAP)).values
    if values is None:
        return
    search_from_hint(lane, lane.record.hints[-1])
    fill = question.formulation.footprint.memory_share @ values[question.formulation.x]
    reduced = without_memory(lane.reduced()) if (fill < _ROOMY).all() else lane.reduced()
    tighten(oracle, oracle.question(reduced, lane.record.objective, _minor_candidates(reduced)), work, _LARGE_GAP)


def _choose_major(oracle: Oracle, reduced: Reduced, minor: Flags, work: float) -> None:
    """For an engine without fractions, or a huge problem: minor kinds keep one candidate, so this proves nothing."""
    lane, problem = oracle.lane, reduced.problem
    footprint = Footprint.of(problem)
    cheapest = price_memory(footprint, footprint.mean_cost).cheapest
    best = lane.record.assignment
    in_use = reduced.lower(best, cheapest).choice if best else cheapest
    keep = ~minor | np.isin(np.arange(len(minor)), in_use)
    tighten(oracle, oracle.question(reduced.only(keep), proves=0), work, _LARGE_GAP)


def _minor_candidates(reduced: Reduced) -> Flags:
    """Those of all but the weightiest kinds."""
    problem = reduced.problem
    footprint = Footprint.of(problem)
    prices = price_memory(footprint, footprint.mean_cost)
    weight = footprint.solo_cost[prices.cheapest] + prices.priced_cost[prices.cheapest]
    place = np.argsort(np.argsort(-weight, kind="stable"))
    return (place >= _MAJOR_KINDS)[problem.candidates.kind]
