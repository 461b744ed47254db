"""The rung that counts the large pieces on each rank or host."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, combinations

import numpy as np

from optplan.models.common.arrays import Ints
from optplan.solvers.bounds.pooled import GAP
from optplan.solvers.bounds.subsolver import Relaxation, Subsolver
from optplan.solvers.program.counts import MOST_CELLS, Count, add_counts, counts_worth_trying
from optplan.solvers.program.program import EngineLimits, total

_MOST_CANDIDATES = 700
_WORK_PER_CANDIDATE = 5e-3  # with less, the engine hardly leaves its root, where it cannot be stopped
_WORTH_PROVING = 2e-3  # a rise of the bound by less is not worth an engine's time
_AIM = 0.25  # of the gap may be left: cutting off the rest of the tree is what lets the engine finish
_COUNTS_AT_ONCE = (2, 4, 6)
_WHOLE_KINDS = 8  # the weightiest. Branching on the others proves little that the counts do not.


def solve_counted(subsolver: Subsolver, pooled: Relaxation, work: float) -> None:
    """Refines a pooled relaxation that has been solved, with one set of counts after another."""
    searcher, incumbent = subsolver.searcher, subsolver.searcher.incumbent
    if searcher.done or not incumbent.assignment or incumbent.objective < incumbent.bound * (1 + 2 * _WORTH_PROVING):
        return
    if pooled.values is None or work < _WORK_PER_CANDIDATE * len(pooled.formulation.uses):
        return
    aim, end = incumbent.objective - _AIM * (incumbent.objective - incumbent.bound), searcher.budget.spent + work
    chosen = np.flatnonzero(pooled.values[pooled.formulation.uses] > 0.5)
    in_use = np.union1d(chosen, pooled.reduced.kept_of(incumbent.assignment.choice))
    pooled = _with_few_setups(subsolver, replace(pooled, valid_up_to=aim), in_use, work / 3)
    if pooled.values is None or len(pooled.formulation.uses) > _MOST_CANDIDATES:
        return
    counts = counts_worth_trying(pooled.formulation, pooled.values, pooled.reduced.kept_of(incumbent.assignment.choice))
    problem, footprint = pooled.formulation.problem, pooled.formulation.footprint
    light = np.argsort(-np.minimum.reduceat(footprint.mean_cost, problem.first_candidate[:-1]))[_WHOLE_KINDS:]
    is_light = np.isin(problem.candidates.kind, light)
    for some in _sets_to_try(counts, problem.ranks):
        if (
            searcher.done
            or searcher.budget.spent >= end
            or incumbent.bound * (1 + _WORTH_PROVING) >= pooled.valid_up_to
        ):
            return
        relaxation = replace(pooled, formulation=copy.deepcopy(pooled.formulation))
        relaxation.formulation.program.relaxed[relaxation.formulation.uses[is_light]] = True
        add_counts(relaxation.formulation, some)
        cutoff = pooled.valid_up_to / pooled.formulation.scale
        subsolver.prove(relaxation, EngineLimits(end - searcher.budget.spent, _WORTH_PROVING, cutoff=cutoff, lean=True))


def _with_few_setups(subsolver: Subsolver, whole: Relaxation, in_use: Ints, work: float) -> Relaxation:
    """The pooled program with only the setups of these candidates, if it proves that any other setup costs much."""
    problem, least = whole.reduced.problem, subsolver.searcher.incumbent.bound
    is_kept = np.append(problem.setup_cost == 0, True)
    is_kept[problem.candidates.setups[in_use]] = True
    keep = np.all(is_kept[problem.candidates.setups], axis=1)
    if keep.mean() > 0.8:
        return whole
    others = copy.deepcopy(whole.formulation)
    others.program.add(-total(others.uses[~keep]) <= -1)
    limits = EngineLimits(work, GAP, cutoff=whole.valid_up_to / others.scale, lean=True)
    bound = subsolver.solve(others, limits, lambda _: None).bound * others.scale
    if bound < (least + whole.valid_up_to) / 2:
        return whole
    fewer = subsolver.pooled_relaxation(whole.reduced.only(keep), bound)
    for cut in whole.formulation.cuts:
        fewer.formulation.chunks_are_whole(cut, problem.ranks)
    subsolver.prove(fewer, EngineLimits(work / 4, _WORTH_PROVING / 4, lean=True))
    return fewer


def _sets_to_try(counts: list[Count], ranks: int) -> Iterator[list[Count]]:
    """Where each cell is one block, more counts only add. Elsewhere only the first tells in full, so each leads."""
    for span in dict.fromkeys(count.span for count in counts):
        own = list({count.chunks: count for count in reversed(counts) if count.span == span}.values())[::-1]
        own.sort(key=lambda count: -count.weight)
        if ranks // span <= MOST_CELLS:
            yield from (own[:size] for size in sorted({min(size, len(own)) for size in _COUNTS_AT_ONCE}))
        else:
            yield from ([count] for count in own[:3])
            yield from map(list, chain(combinations(own[:3], 2), combinations(own[:3], 3)))
