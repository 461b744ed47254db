"""The pooled relaxation: no ranks, only their totals. It gives a bound and a choice of candidates."""

import numpy as np

from optplan.models.common.arrays import Flags, Floats
from optplan.solvers.bounds.subsolver import Relaxation, Subsolver
from optplan.solvers.control.incumbent import Incumbent
from optplan.solvers.heuristics.restarts import search_from_hint
from optplan.solvers.presolve.prices import Footprint, price_memory
from optplan.solvers.presolve.reductions import Reduced, without_memory
from optplan.solvers.program.cuts import violated_cuts
from optplan.solvers.program.formulation import Cut
from optplan.solvers.program.program import EngineLimits

_CUT_ROUNDS = 8
_GAP, _LARGE_GAP = 2e-5, 1e-3
_HEAVY_KINDS = 80
_MOST_KINDS = 15_000  # with more, loads balance so well that the quick bound is as good
_MOST_WHOLE_KINDS = 200  # for an engine that takes no fractions
_ROOMY = 0.9


def solve_pooled(subsolver: Subsolver, work: float) -> None:
    searcher, has_fractions = subsolver.searcher, subsolver.engine.takes_fractions
    if searcher.done or len(searcher.problem.kind_count) > _MOST_KINDS:
        return
    reduced, cutoff = searcher.reduced(), searcher.incumbent.objective
    if len(reduced.problem.kind_count) <= _HEAVY_KINDS:
        solve_with_cuts(subsolver, subsolver.pooled_relaxation(reduced, cutoff), work)
        return
    if _memory_is_roomy(searcher.incumbent):
        reduced = without_memory(reduced)
    is_relaxation = has_fractions or len(reduced.problem.kind_count) <= _MOST_WHOLE_KINDS
    reduced, aggregated = _aggregate_light_kinds(reduced, is_relaxation)
    valid_up_to = cutoff if is_relaxation else 0
    if has_fractions:  # the linear relaxation comes first, as it is quick and the rest may not finish
        relaxation = subsolver.pooled_relaxation(reduced, valid_up_to, aggregated)
        relaxation.formulation.program.relaxed[:] = True
        if subsolver.prove(relaxation, EngineLimits(work, _LARGE_GAP)).values is not None:
            search_from_hint(searcher, searcher.incumbent.hints[-1])
    solve_with_cuts(subsolver, subsolver.pooled_relaxation(reduced, valid_up_to, aggregated), work, _LARGE_GAP)


def solve_with_cuts(subsolver: Subsolver, relaxation: Relaxation, work: float, gap: float = _GAP) -> Floats | None:
    """Solves, adds the cuts that the solution violates, and repeats. Places the last solution, and returns it."""
    searcher, formulation = subsolver.searcher, relaxation.formulation
    cuts: set[Cut] = set()
    values = None
    for _ in range(_CUT_ROUNDS):
        solution = subsolver.prove(relaxation, EngineLimits(work / 3, gap))
        work -= solution.work
        if solution.values is None:
            break
        values = solution.values
        new = sorted(set(violated_cuts(formulation, values)) - cuts)
        if not new or work <= 0:
            break
        for cut in new:
            formulation.chunks_are_whole(cut, formulation.problem.ranks)
        cuts.update(new)
    if values is not None:
        search_from_hint(searcher, searcher.incumbent.hints[-1])
    return values


def _memory_is_roomy(incumbent: Incumbent) -> bool:
    problem = incumbent.problem
    if incumbent.assignment is None:
        return False
    used = problem.load_of(incumbent.assignment)[problem.phases :]
    return bool((used.sum(axis=1) <= _ROOMY * problem.capacity.sum(axis=1)).all())


def _aggregate_light_kinds(reduced: Reduced, is_relaxation: bool) -> tuple[Reduced, Flags]:
    """Marks the candidates of all but the heaviest kinds as aggregated, so that they count only in the totals.

    Such a kind needs only the candidates whose totals no other beats. Where the program need not be a relaxation, it
    keeps only its cheapest candidate, which still gives a good hint.
    """
    problem = reduced.problem
    footprint, kind = Footprint.of(problem), problem.candidates.kind
    prices = price_memory(footprint, footprint.mean_cost)
    weight = footprint.solo_cost[prices.cheapest] + prices.priced_cost[prices.cheapest]
    aggregated = (np.argsort(np.argsort(-weight, kind="stable")) >= _HEAVY_KINDS)[kind]
    useful = ~_beaten_in_total(footprint) if is_relaxation else prices.cheapest[kind] == np.arange(len(kind))
    keep = useful | ~aggregated
    return reduced.only(keep), aggregated[keep]


def _beaten_in_total(footprint: Footprint) -> Flags:
    """Marks each candidate for which another of its kind has the same setups, and no greater total of anything."""
    problem = footprint.problem
    candidates = problem.candidates
    totals = np.zeros((len(candidates.kind), problem.resources + 2))
    totals[footprint.candidate, footprint.resource] = footprint.total
    totals[:, -2], totals[:, -1] = candidates.cost, candidates.overlapped_cost
    setups = candidates.setups * problem.setup_cost.any()
    order = np.lexsort((footprint.mean_cost, candidates.kind))
    beaten = np.zeros(len(order), bool)
    for distance in range(1, np.diff(problem.first_candidate).max()):
        rivals = candidates.kind[distance:] == candidates.kind[:-distance]
        cheaper, dearer = order[:-distance][rivals], order[distance:][rivals]
        beats = (totals[cheaper] <= totals[dearer]).all(axis=1) & (setups[cheaper] == setups[dearer]).all(axis=1)
        beaten[dearer[beats]] = True
    return beaten
