"""Programs that say where pieces go: on which host, or on which rank, which is the whole program."""

import copy
from dataclasses import replace

import numpy as np

from optplan.models.common.arrays import Flags, Floats
from optplan.solvers.bounds.pooled import memory_is_roomy, solve_with_cuts
from optplan.solvers.bounds.subsolver import Subsolver
from optplan.solvers.heuristics.restarts import search_from_hint
from optplan.solvers.presolve.reductions import Reduced
from optplan.solvers.presolve.without_memory import without_memory
from optplan.solvers.program.cuts import large_piece_cuts
from optplan.solvers.program.formulation import Formulation
from optplan.solvers.program.program import EngineLimits, Outcome
from optplan.solvers.program.symmetry import order_hosts, order_ranks

IMPROVEMENT = 2e-5  # these programs look only for assignments that are better by this part
_MOST_VARIABLES, _MOST_DIVISIBLE = 2500, 1200  # beyond these, engines add nothing in seconds
_LARGE_ON_A_HOST = 0.1  # smaller pieces balance so well that placing them on hosts proves nothing new
_FEW_VARIABLES = 40
# Branching on small pieces drowns an engine in ties, so at first only those above a part of the longest phase are whole
_WHOLE_FROM = (1 / 3, 1 / 8, 0)


def solve_placed(subsolver: Subsolver, work: float, *, by_rank: bool) -> None:
    """Solves without memory first where that is roomy, as far fewer candidates remain without it."""
    searcher = subsolver.searcher
    if len(searcher.problem.kind_count) > _MOST_VARIABLES:
        return
    if (
        not searcher.done
        and memory_is_roomy(searcher.incumbent)
        and len((reduced := searcher.reduced()).problem.capacity)
    ):
        finished = _climb(subsolver, without_memory(reduced), work, by_rank)
        if not (finished and by_rank):
            return
    if not searcher.done:
        _climb(subsolver, searcher.reduced(), work, by_rank)


def _climb(subsolver: Subsolver, reduced: Reduced, work: float, by_rank: bool) -> bool:
    """Solves ever stricter programs for as long as the engine finishes them, and returns whether it finished all."""
    searcher, problem = subsolver.searcher, reduced.problem
    span, host = problem.candidates.span, problem.host_span
    cell = 1 if by_rank else host
    variables = (problem.ranks // np.maximum(span, cell)).sum()
    divides = by_rank and subsolver.engine.takes_fractions
    if variables > (_MOST_DIVISIBLE if divides else _MOST_VARIABLES) or not (by_rank or host > 1):
        return False
    pooled = subsolver.pooled_relaxation(reduced, searcher.incumbent.objective)
    solve_with_cuts(subsolver, pooled, work / 4)
    if (values := pooled.values) is None:
        return False
    search_from_hint(searcher, searcher.incumbent.hints[-1])
    footprint = pooled.formulation.footprint
    size = np.zeros(len(span))
    np.maximum.at(size, footprint.candidate, footprint.piece * footprint.weight)
    longest = values[pooled.formulation.length].max(initial=0) * pooled.formulation.scale
    if not by_rank and size[span == host].max() < _LARGE_ON_A_HOST * longest:
        return False
    shares = _WHOLE_FROM if divides and variables > _FEW_VARIABLES else (0,)
    rungs = {
        large.tobytes(): large for share in shares if (large := size >= share * longest)[span == 1].any() or not share
    }

    for large in rungs.values():
        relaxation = replace(pooled, formulation=copy.deepcopy(pooled.formulation))
        _add_detail(relaxation.formulation, cell, host, size, large)
        if searcher.incumbent.assignment:
            relaxation.valid_up_to = searcher.incumbent.objective * (1 - IMPROVEMENT)
            relaxation.formulation.objective_is_at_most(relaxation.valid_up_to)
        solution = subsolver.prove(relaxation, EngineLimits(work, IMPROVEMENT))
        if solution.values is not None:
            search_from_hint(searcher, searcher.incumbent.hints[-1])
        if solution.outcome is not Outcome.SOLVED:
            return False
    return True


def _add_detail(formulation: Formulation, cell: int, host: int, size: Floats, large: Flags) -> None:
    candidates = formulation.problem.candidates
    formulation.place_pieces(cell, divisible=~large & (candidates.span == 1) & ~candidates.one_host)
    if host > 1:
        order_hosts(formulation, host)
    if cell == 1:
        order_ranks(formulation, host, size, large)
    for cut in large_piece_cuts(formulation) if cell > 1 else []:
        formulation.chunks_are_whole(cut, cell)
