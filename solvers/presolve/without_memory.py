"""The relaxation that ignores memory. Most candidates only save memory, so it is far smaller."""

from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from optplan.models.common.arrays import Floats, Ints
from optplan.models.problem.problem import Problem
from optplan.solvers.presolve.prices import Footprint
from optplan.solvers.presolve.reductions import Reduced, merge_phases, merge_setups


def without_memory(reduced: Reduced) -> Reduced:
    """Drops the memories, and each candidate that is then nowhere cheaper than the cheapest of its kind and shape."""
    problem = reduced.problem
    problem = replace(
        problem, capacity=problem.capacity[:0], loads=problem.loads.take(problem.loads.resource < problem.phases)
    )
    candidates, loads, footprint = problem.candidates, problem.loads, Footprint.of(problem)
    alike = np.where(candidates.larger > 0, np.cumsum(candidates.larger > 0) + len(problem.kind_count), candidates.kind)
    shape = _numbered(alike, candidates.pieces, candidates.span, candidates.one_host, candidates.mask)
    order = np.lexsort((footprint.mean_cost, shape))
    cheapest = order[np.searchsorted(shape[order], shape)]

    def is_below(candidate: Ints, place: Ints, own: Floats, rivals: Floats) -> csr_array:
        """Marks, as candidates x places, where a candidate's own amount is below that of the cheapest."""
        size = len(shape), place.max(initial=0) + 1
        mine, theirs = (csr_array((amounts, (candidate, place)), shape=size) for amounts in (own, rivals))
        return mine < theirs[cheapest]

    # A candidate is no faster in a phase if that shows either run by run, or from its least load and the other's most.
    run = _numbered(loads.resource, loads.start, loads.stop)
    in_a_run = is_below(loads.candidate, run, loads.amount, loads.amount)
    at_least = is_below(footprint.candidate, footprint.resource, footprint.least, footprint.piece)
    run_in_phase = csr_array((np.ones(len(run)), (run, loads.resource)), shape=(in_a_run.shape[1], at_least.shape[1]))
    is_slower = (in_a_run @ run_in_phase * at_least).sum(axis=1) == 0
    for cost in (candidates.cost, candidates.overlapped_cost):
        is_slower &= cost[cheapest] <= cost
    problem = _with_setups_shared(problem, candidates.setups[is_slower], candidates.setups[cheapest[is_slower]])
    user, column = np.nonzero(np.append(problem.setup_cost, 0)[problem.candidates.setups] > 0)
    once = np.ones(len(user))
    is_dominated = is_slower & (is_below(user, problem.candidates.setups[user, column], once, once).sum(axis=1) == 0)
    fewer = Reduced(problem, reduced.keep).only(~is_dominated | (cheapest == np.arange(len(shape))))
    return Reduced(merge_setups(merge_phases(fewer.problem)), fewer.keep)


def _with_setups_shared(problem: Problem, ones: Ints, others: Ints) -> Problem:
    """Where two candidates differ in one setup of equal cost, makes those one. Or its TBE would keep each kernel in."""
    count, is_overlapped = len(problem.setup_cost), np.append(problem.overlapped_setups, False)
    cost = np.append(problem.setup_cost, 0)
    is_pair = (cost[ones] > 0) & (cost[ones] == cost[others]) & (is_overlapped[ones] == is_overlapped[others])
    is_pair &= np.sum(ones != others, axis=1, keepdims=True) == 1
    pairs = csr_array((np.ones(is_pair.sum()), (ones[is_pair], others[is_pair])), shape=(count, count))
    family = connected_components(pairs, directed=False)[1]
    order = np.lexsort((problem.setup_cost, family))
    setups = np.sort(np.append(order[np.searchsorted(family[order], family)], -1)[problem.candidates.setups])
    setups[:, 1:][setups[:, 1:] == setups[:, :-1]] = -1
    return replace(problem, candidates=replace(problem.candidates, setups=setups))


def _numbered(*columns: np.ndarray) -> Ints:
    """Gives equal rows of these columns of whole numbers one number."""
    sizes = [int(column.max(initial=0)) + 1 for column in columns]
    return np.unique(np.ravel_multi_index([c.astype(np.int64) for c in columns], sizes), return_inverse=True)[1]
