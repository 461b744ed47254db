"""A relaxation in which pieces may be split freely, but each rank holds a whole number of the large ones.

A rank with one more large piece than the others has less room for small pieces, in every resource. The pooled program
cannot see that, and the whole program drowns in the choice of which large piece goes where. Here the ranks are sorted
by their counts, which is no loss as they are alike, and cut into a few cells.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from optplan.models.common.arrays import Floats, Ints
from optplan.solvers.program.formulation import Formulation
from optplan.solvers.program.program import each, total

MOST_CELLS = 8
_SMALLEST = 1 / 7  # of a resource's length or capacity: smaller pieces are not worth counting
_SHORTEST = 1e-3  # of the objective: a phase counts as at least this long
_NEARLY = 0.85  # a piece of this part of a size counts as one of it, or a solver would switch to it
_SIZES_PER_RESOURCE = 3
_MEMORY_WEIGHT = 0.2  # a piece that fills a memory, against one as long as the objective


class Count(NamedTuple):
    """Counts the chunks of one size in one resource, on each block of `span` ranks."""

    span: int
    weight: float
    most: int
    chunks: tuple[int, ...]  # in one piece of each candidate


def counts_worth_trying(formulation: Formulation, values: Floats, also: Ints) -> list[Count]:
    """The sizes of the large pieces in a pooled solution, or of these other candidates, the weightiest first."""
    problem, load = formulation.problem, _least_loads(formulation)
    span, used = problem.candidates.span, np.union1d(np.flatnonzero(values[formulation.uses] > 0.01), also)
    limit = np.append(values[formulation.length].clip(_SHORTEST), np.ones(len(problem.capacity)))
    ceiling = np.append(formulation.longest, problem.capacity.max(axis=1) / formulation.unit[problem.phases :])
    counts = []
    for block in np.unique(span[used][span[used] < problem.ranks]).tolist():
        for resource in range(problem.resources):
            sizes: list[float] = []
            for size in np.unique(load[used[span[used] == block], resource])[::-1].tolist():
                if size > _SMALLEST * limit[resource] and (not sizes or size < 0.8 * sizes[-1]):
                    sizes.append(size)
            for size in sizes[:_SIZES_PER_RESOURCE]:
                chunks = np.floor(load[:, resource] / (size * _NEARLY)) * (span >= block) * (span < problem.ranks)
                weight = size * (1 if resource < problem.phases else _MEMORY_WEIGHT)
                most = int(ceiling[resource] / (size * _NEARLY) + 1e-6)
                counts.append(Count(block, weight, most, tuple(chunks.astype(int).tolist())))
    return sorted(counts, key=lambda count: -count.weight)


def add_counts(formulation: Formulation, counts: Sequence[Count]) -> None:
    """Adds the cells, and makes these counts whole. All must be for blocks of one size."""
    problem, program, candidates = formulation.problem, formulation.program, formulation.problem.candidates
    blocks = problem.ranks // counts[0].span
    ranks = np.array([len(part) for part in np.array_split(range(blocks), min(blocks, MOST_CELLS))]) * counts[0].span
    cell, movable = np.arange(len(ranks)), np.flatnonzero(candidates.span < problem.ranks)
    shards = (candidates.pieces * candidates.span)[movable]
    most = shards * problem.kind_count[candidates.kind[movable]]
    placed = program.add_variables(most.repeat(len(cell)), relaxed=True).reshape(-1, len(cell))
    program.add(total(placed, by=np.arange(len(movable))[:, None]).equals(each(formulation.uses[movable], shards)))

    load, everywhere = _least_loads(formulation), np.flatnonzero(candidates.span == problem.ranks)
    for resource in range(problem.resources):
        shared = (load[everywhere, resource] * candidates.pieces[everywhere])[:, None]
        mean = total(placed, load[movable, resource, None] / ranks, by=cell)
        mean += total(formulation.uses[everywhere, None], shared, by=cell)
        if resource < problem.phases:
            program.add(mean <= each(np.full(len(cell), formulation.length[resource])))
        else:
            room = problem.capacity[resource - problem.phases].max() / formulation.unit[resource]
            program.add(mean <= np.full(len(cell), room))

    key, highest = np.zeros(len(movable)), 0
    for number, count in enumerate(counts):
        chunks = np.array(count.chunks)[movable]
        if blocks <= MOST_CELLS:  # each cell is one block, so each count is whole
            whole = program.add_variables(np.full(blocks, count.most))
            program.add(total(placed, chunks[:, None] / ranks, by=cell).equals(each(whole)))
            if not number:
                program.add(each(whole[1:]) <= each(whole[:-1]))
            continue
        # Blocks fall in this count within equal earlier ones, so a cell's mean lies between those of its two edges.
        key, highest = key * (count.most + 1) + chunks, highest * (count.most + 1) + count.most
        edges, mean = (
            program.add_variables(np.full(len(cell) + 1, highest)),
            total(placed, key[:, None] / ranks, by=cell),
        )
        program.add(each(edges[1:]) <= mean)
        program.add(mean <= each(edges[:-1]))


def _least_loads(formulation: Formulation) -> Floats:
    """What a piece is sure to add to each of its ranks, as candidates x resources, in the program's units."""
    footprint, problem = formulation.footprint, formulation.problem
    load = np.zeros((len(problem.candidates.kind), problem.resources))
    load[footprint.candidate, footprint.resource] = footprint.least / formulation.unit[footprint.resource]
    return load
