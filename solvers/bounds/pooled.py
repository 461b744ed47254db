"""The pooled relaxation: no ranks, only their totals. It gives a bound and a choice of candidates."""

import numpy as np

from optplan.models.common.arrays import Flags, Floats
from optplan.solvers.bounds.relaxation import Oracle, Question
from optplan.solvers.control.incumbent import Record
from optplan.solvers.engines.process import Engine
from optplan.solvers.heuristics.restarts import search_from_hint
from optplan.solvers.presolve.prices import Footprint, price_memory
from optplan.solvers.presolve.reductions import Reduced, without_memory
from optplan.solvers.program.cuts import violated_cuts
from optplan.solvers.program.formulation import Cut
from optplan.solvers.program.program import Effort

_CUT_ROUNDS = 8
_GAP, _LARGE_GAP = 2e-5, 1e-3
_MAJOR_KINDS = 80
_MOST_KINDS = 15_000  # with more, loads balance so well that the quick bound is as good
_MOST_WHOLE_KINDS = 200  # for CP-SAT, which has no fractions
_ROOMY = 0.9


def solve_pooled(oracle: Oracle, work: float) -> None:
    lane = oracle.lane
    if lane.done or len(lane.problem.kind_count) > _MOST_KINDS:
        return
    reduced, cutoff = lane.reduced(), lane.record.objective
    if len(reduced.problem.kind_count) <= _MAJOR_KINDS:
        tighten(oracle, oracle.question(reduced, cutoff), work)
        return
    if _memory_is_roomy(lane.record):
        reduced = without_memory(reduced)
    reduced, dust, proves = _with_dust(reduced, _MOST_KINDS if oracle.engine is Engine.HIGHS else _MOST_WHOLE_KINDS)
    if oracle.engine is Engine.HIGHS:  # all in fractions first, as that is quick and the rest may not finish
        question = oracle.question(reduced, cutoff if proves else 0, dust)
        question.formulation.program.relaxed[:] = True
        if oracle.ask(question, Effort(work, _LARGE_GAP)).values is not None:
            search_from_hint(lane, lane.record.hints[-1])
    tighten(oracle, oracle.question(reduced, cutoff if proves else 0, dust), work, _LARGE_GAP)


def tighten(oracle: Oracle, question: Question, work: float, gap: float = _GAP) -> Floats | None:
    """Solves, adds the cuts that the solution violates, and repeats. Places the last solution, and returns it."""
    lane, formulation = oracle.lane, question.formulation
    cuts: set[Cut] = set()
    values = None
    for _ in range(_CUT_ROUNDS):
        solution = oracle.ask(question, Effort(work / 3, gap))
        work -= solution.work
        if solution.values is None:
            break
        values = solution.values
        new = sorted(set(violated_cuts(formulation, values)) - cuts)
        if not new or work <= 0:
            break
        for cut in new:
            formulation.add_cut(cut, formulation.problem.ranks)
        cuts.update(new)
    if values is not None:
        search_from_hint(lane, lane.record.hints[-1])
    return values


def _memory_is_roomy(record: Record) -> bool:
    problem = record.problem
    if record.assignment is None:
        return False
    used = problem.load_of(record.assignment)[problem.phases :]
    return bool((used.sum(axis=1) <= _ROOMY * problem.capacity.sum(axis=1)).all())


def _with_dust(reduced: Reduced, most_kinds: int) -> tuple[Reduced, Flags, bool]:
    """All but the weightiest kinds become dust, which needs only the candidates whose totals no other beats.

    If that is still too much, dust keeps only its cheapest candidate, and the last value says that this proves nothing.
    """
    problem = reduced.problem
    footprint, kind = Footprint.of(problem), problem.candidates.kind
    prices = price_memory(footprint, footprint.mean_cost)
    weight = footprint.solo_cost[prices.cheapest] + prices.priced_cost[prices.cheapest]
    dust = (np.argsort(np.argsort(-weight, kind="stable")) >= _MAJOR_KINDS)[kind]
    proves = len(weight) <= most_kinds
    useful = ~_beaten_in_total(footprint) if proves else prices.cheapest[kind] == np.arange(len(kind))
    keep = useful | ~dust
    return reduced.only(keep), dust[keep], proves


def _beaten_in_total(footprint: Footprint) -> Flags:
    problem = footprint.problem
    candidates = problem.candidates
    totals = np.zeros((len(candidates.kind), problem.resources + 1))
    totals[footprint.candidate, footprint.resource], totals[:, -1] = footprint.total, candidates.cost
    setups = candidates.setups * problem.setup_cost.any()
    order = np.lexsort((footprint.mean_cost, candidates.kind))
    beaten = np.zeros(len(order), bool)
    for distance in range(1, np.diff(problem.first_candidate).max()):
        rivals = candidates.kind[distance:] == candidates.kind[:-distance]
        cheaper, dearer = order[:-distance][rivals], order[distance:][rivals]
        beats = (totals[cheaper] <= totals[dearer]).all(axis=1) & (setups[cheaper] == setups[dearer]).all(axis=1)
        beaten[dearer[beats]] = True
    return beaten
