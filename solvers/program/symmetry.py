"""Where ranks or hosts are interchangeable, an engine needs to look at only one of each set of mirror images."""

import numpy as np

from optplan.models.common.arrays import Flags, Floats
from optplan.solvers.program.formulation import Formulation
from optplan.solvers.program.program import total

_KINDS_PINNED = 3


def order_hosts(formulation: Formulation, host: int) -> None:
    """Hosts fall in the load of the pieces that fill them."""
    problem = formulation.problem
    if _interchangeable(formulation, host):
        footprint = formulation.footprint
        load = footprint.by_candidate(footprint.piece * footprint.weight * (footprint.resource == 0))
        _in_falling_order(formulation, problem.candidates.span == host, load, np.arange(problem.ranks // host - 1))


def order_ranks(formulation: Formulation, host: int, size: Floats, large: Flags) -> None:
    """The largest items take the first ranks, or if they come in numbers, a host's ranks fall in large pieces."""
    problem, candidates = formulation.problem, formulation.problem.candidates
    on_one_rank = (candidates.span == 1) & (formulation.first_placed >= 0)
    if not _interchangeable(formulation, 1) or candidates.one_host.any():
        return
    largest = np.argsort(-np.maximum.reduceat(size * on_one_rank, problem.first_candidate[:-1]), kind="stable")
    if host > 1 or problem.kind_count[largest[0]] > 1:
        ranks = np.arange(problem.ranks - 1)
        _in_falling_order(formulation, on_one_rank & large, size, ranks[(ranks + 1) % host > 0] if host > 1 else ranks)
        return
    taken = 0
    for kind in largest[:_KINDS_PINNED]:
        own = np.flatnonzero(on_one_rank & (candidates.kind == kind))
        reach = taken + candidates.pieces[own] * problem.kind_count[kind]
        for first, ranks_allowed in zip(formulation.first_placed[own], reach, strict=True):
            formulation.program.upper[first + ranks_allowed : first + problem.ranks] = 0
        taken = reach.max(initial=taken)


def _interchangeable(formulation: Formulation, block: int) -> bool:
    """Whether blocks of this many ranks look alike to every piece that spans several."""
    problem, footprint = formulation.problem, formulation.footprint
    lopsided = (problem.candidates.span[footprint.candidate] > block) & (footprint.least < footprint.piece)
    return not (lopsided.any() or problem.candidates.mask.any() or np.ptp(problem.capacity, axis=1).any())


def _in_falling_order(formulation: Formulation, counted: Flags, size: Floats, places: np.ndarray) -> None:
    """Each of these places holds at least as much of the counted candidates as the next."""
    chosen = np.flatnonzero(counted & (formulation.first_placed >= 0))
    placed, row = formulation.first_placed[chosen] + places[:, None], np.arange(len(places))[:, None]
    weights = size[chosen] / formulation.scale
    formulation.program.add(total(placed + 1, weights, by=row) <= total(placed, weights, by=row))
