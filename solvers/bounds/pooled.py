"""The pooled relaxation: no ranks, only their totals. It gives a bound and a choice of candidates."""

import numpy as np

from optplan.solvers.bounds.modules import solve_by_modules
from optplan.solvers.bounds.subsolver import Relaxation, Subsolver
from optplan.solvers.control.incumbent import Incumbent
from optplan.solvers.presolve.prices import Footprint, price_memory
from optplan.solvers.presolve.without_memory import without_memory
from optplan.solvers.program.cuts import violated_cuts, whole_unit_cuts
from optplan.solvers.program.program import EngineLimits

_CUT_ROUNDS, _LEAST_GAIN = 8, 0.03
GAP = 2e-5
_FEW_KINDS = 80  # an engine is too slow for more
_MOST_KINDS = 15_000  # with more, loads balance so well that the quick bound is as good
_ROOMY = 0.9


def solve_pooled(subsolver: Subsolver, work: float) -> Relaxation | None:
    """Returns the relaxation, unless the problem has too many kinds for an engine."""
    searcher = subsolver.searcher
    if searcher.done or len(searcher.problem.kind_count) > _MOST_KINDS:
        return None
    reduced = searcher.reduced()
    is_large, incumbent, relaxation = len(reduced.problem.kind_count) > _FEW_KINDS, searcher.incumbent, None
    relaxed = without_memory(reduced) if memory_is_roomy(incumbent) else reduced
    solve_by_modules(searcher, relaxed, work if is_large else work / 4)
    if not (is_large or searcher.done):
        relaxation = subsolver.pooled_relaxation(reduced, incumbent.objective)
        for cut in whole_unit_cuts(relaxation.formulation):
            relaxation.formulation.chunks_are_whole(cut, reduced.problem.ranks)
        solve_with_cuts(subsolver, relaxation, work, least_gain=_LEAST_GAIN)
    return relaxation


def solve_with_cuts(subsolver: Subsolver, relaxation: Relaxation, work: float, least_gain: float = -np.inf) -> None:
    """Solves, adds the cuts that the solution violates, and repeats while a round closes `least_gain` of the gap."""
    formulation, incumbent, before = relaxation.formulation, subsolver.searcher.incumbent, 0.0
    for _ in range(_CUT_ROUNDS):
        solution = subsolver.prove(relaxation, EngineLimits(work / 2, GAP, lean=True))
        work, bound = work - solution.work, solution.bound * formulation.scale
        if solution.values is None or work <= 0:
            return
        if incumbent.assignment and bound - before < least_gain * (incumbent.objective - before):
            return
        if not (new := sorted(set(violated_cuts(formulation, solution.values)) - set(formulation.cuts))):
            return
        for cut in new:
            formulation.chunks_are_whole(cut, formulation.problem.ranks)
        before = bound


def memory_is_roomy(incumbent: Incumbent) -> bool:
    """Whether the best plan leaves room, and so would the cheapest candidates. A poor plan may offload too much."""
    problem = incumbent.problem
    if incumbent.assignment is None:
        return False
    used = problem.load_of(incumbent.assignment)[problem.phases :]
    if (used.sum(axis=1) > _ROOMY * problem.capacity.sum(axis=1)).any():
        return False
    footprint = Footprint.of(problem)
    return not price_memory(footprint, footprint.mean_cost).memory.any()
