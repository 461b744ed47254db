"""Cuts a problem into the parts that `lagrangian.py` solves: one for each module, and one for what they share."""

from typing import NamedTuple

import numpy as np

from optplan.models.common.arrays import Flags, Floats, Ints
from optplan.solvers.bounds.lagrangian_kernel import Part
from optplan.solvers.presolve.prices import Footprint

_MOST_SETUPS = 62  # of a part: the cheaper ones are left out
_CHUNK_SIZES = 2  # of a phase
_LARGE_PIECE = 0.3  # of a memory; a base seldom stands in the way of a smaller one


class Module(NamedTuple):
    """A part, where its candidates are in the problem, and lengths that its phases have in any case."""

    part: Part
    candidates: Ints
    least_lengths: Floats


def split(footprint: Footprint, module_of_kind: Ints, scale: float) -> tuple[Module, list[Module]]:
    """The shared part, which has every candidate, and the modules. Several modules share the memories."""
    problem = footprint.problem
    module = module_of_kind[problem.candidates.kind]
    users = np.zeros((problem.resources, module.max() + 1), bool)
    users[footprint.resource, module[footprint.candidate]] = True
    is_shared = (users.sum(axis=1) > 1) | ((np.arange(problem.resources) >= problem.phases) & module.any())
    # A setup that modules share is charged only to the one with the most candidates that need it.
    needs = np.zeros((len(problem.setup_cost) + 1, users.shape[1]))
    np.add.at(needs, (problem.candidates.setups, module[:, None]), 1)
    payer = np.where(needs.any(axis=1), needs.argmax(axis=1), -1)[:-1]
    modules = [
        _module(footprint, module_of_kind == number, users[:, number] & ~is_shared, payer == number, scale)
        for number in np.unique(module).tolist()
    ]
    return _module(footprint, module_of_kind >= 0, is_shared, np.zeros(len(payer), bool), scale), modules


def _module(footprint: Footprint, has_kind: Flags, has_resource: Flags, has_setup: Flags, scale: float) -> Module:
    problem = footprint.problem
    kinds, candidates = np.flatnonzero(has_kind), np.flatnonzero(has_kind[problem.candidates.kind])
    per_load = np.append(problem.weight * ~problem.overlapped / scale, 1 / np.maximum(problem.capacity.mean(axis=1), 1))
    resources = np.flatnonzero(has_resource & (per_load > 0))
    is_phase, is_own = resources < problem.phases, np.isin(footprint.resource, resources)
    is_own &= has_kind[problem.candidates.kind[footprint.candidate]]
    row = np.searchsorted(candidates, footprint.candidate[is_own])
    column = np.searchsorted(resources, footprint.resource[is_own])

    def table(entries: Floats) -> Floats:
        dense = np.zeros((len(candidates), len(resources)))
        dense[row, column] = entries[is_own]
        return dense * per_load[resources]

    unit = footprint.common_unit[resources] * per_load[resources] * is_phase
    phase, chunk, chunks = _chunks(table(footprint.least), unit)
    shards = (problem.candidates.pieces * problem.candidates.span)[candidates, None]
    means = np.hstack([table(footprint.total), chunks * chunk * shards]) / problem.ranks
    bases, on_top = _bases(footprint, resources[~is_phase])
    none = np.zeros(bases.shape[1])
    setup_cost = problem.setup_cost * ~problem.overlapped_setups / scale
    charged = np.flatnonzero(has_setup & (setup_cost > 0))
    charged = charged[np.argsort(-setup_cost[charged], kind="stable")[:_MOST_SETUPS]]
    bit = np.zeros(len(setup_cost) + 1, np.int64)
    bit[charged] = 1 << np.arange(len(charged))
    part = Part(
        first=np.append(0, np.cumsum(np.diff(problem.first_candidate)[kinds])),
        items=problem.kind_count[kinds].astype(np.float64),
        cost=problem.candidates.cost[candidates] / scale,
        mean=np.ascontiguousarray(np.hstack([means, bases[candidates]])),
        peak=np.ascontiguousarray(np.hstack([table(footprint.peak) * is_phase, 0 * chunks, on_top[candidates]])),
        setups=np.bitwise_or.reduce(bit[problem.candidates.setups[candidates]], axis=1),
        setup_cost=setup_cost[charged],
        weight=np.concatenate([is_phase, 0 * chunk, none]),
        unit=np.concatenate([unit, chunk, none]),
        phase=np.concatenate([np.arange(len(resources)), phase, means.shape[1] + np.arange(len(none))]),
        is_base=np.arange(means.shape[1] + len(none)) >= means.shape[1],
    )
    # No phase is shorter than the least that one item, or one group, puts on a rank.
    leader = np.zeros(len(problem.kind_count), np.int64)
    leader[problem.item_kind] = problem.leader
    by_group = np.zeros((len(problem.leader), len(part.weight)))
    np.add.at(by_group, leader[kinds], np.minimum.reduceat(part.peak, part.first[:-1]))
    return Module(part, candidates, by_group.max(axis=0) * ~part.is_base)


def _bases(footprint: Footprint, memories: Ints) -> tuple[Floats, Floats]:
    """What each candidate adds to every rank, and else to one, as parts of the largest of each memory that has both."""
    problem, candidate = footprint.problem, footprint.candidate
    tables = np.zeros((2, len(problem.candidates.kind), problem.resources))
    spans_all = problem.candidates.span[candidate] == problem.ranks
    tables[:, candidate, footprint.resource] = footprint.everywhere, footprint.peak * ~spans_all
    tables = tables[:, :, memories] / np.maximum(problem.capacity[memories - problem.phases].max(axis=1), 1)
    base, on_top = tables[:, :, tables[0].any(axis=0) & (tables[1].max(axis=0) > _LARGE_PIECE)]
    return base, on_top


def _chunks(pieces: Floats, unit: Floats) -> tuple[Ints, Floats, Floats]:
    """For the commonest sizes of piece above a phase's unit: the phase, the size, and how often each piece holds it."""
    phases, sizes = [], []
    for phase in np.flatnonzero(unit).tolist():
        units = np.round(pieces[:, phase] / unit[phase])
        seen, times = np.unique(units[units > 1], return_counts=True)
        for size in seen[np.argsort(-times, kind="stable")[:_CHUNK_SIZES]]:
            phases.append(phase)
            sizes.append(size * unit[phase])
    return np.array(phases, np.int64), np.array(sizes), np.floor(pieces[:, phases] / sizes + 1e-9)
