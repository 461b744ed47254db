"""A problem as shards that any rank may hold. Hosts, groups and the ranks that a table may use are left out."""

from typing import NamedTuple

import numpy as np

from optplan.models.common.arrays import Floats, Ints
from optplan.models.problem.problem import Problem
from optplan.solvers.presolve.prices import Footprint

_ALIKE = 0.06  # phases whose shares of the candidates differ by less than this in all are added up


class Shards(NamedTuple):
    """Times are in units of the objective's scale, and memories in units of the largest rank's.

    A resource's length is the most that a rank holds of it, beyond what all ranks hold alike. The rows that are not
    about single ranks say `side @ uses + side_of_length @ lengths <= limit`.
    """

    ranks: int
    items: Floats  # of each kind
    kind: Ints  # of each candidate
    cost: Floats
    most: Ints  # of a candidate's shards on one rank
    size: Floats  # candidates x resources: the least that a shard takes
    peak: Floats  # likewise: what some rank is sure to get
    everywhere: Floats  # likewise: what every rank gets of a memory
    weight: Floats  # of each length in the objective: one for a phase, and zero for a memory
    side: Floats
    side_of_length: Floats
    limit: Floats

    @classmethod
    def of(cls, problem: Problem, scale: float) -> "Shards":
        footprint, candidates = Footprint.of(problem), problem.candidates
        largest = np.maximum(problem.capacity.max(axis=1), 1)
        per_load = np.append(problem.weight * ~problem.overlapped / scale, 1 / largest)
        tables = np.zeros((4, len(candidates.kind), problem.resources))
        entries = footprint.least, footprint.total / problem.ranks, footprint.peak, footprint.everywhere
        tables[:, footprint.candidate, footprint.resource] = entries * per_load[footprint.resource]
        is_used = tables[1].any(axis=0)
        phases = _alike(tables[1], np.flatnonzero(is_used[: problem.phases]))
        memories = np.flatnonzero(is_used[problem.phases :])
        resources = [*phases, *(problem.phases + memories[:, None])]
        least, mean, peak, base = (
            tables @ np.reshape([np.isin(range(len(is_used)), own) for own in resources], (-1, len(is_used))).T
        )

        spans_all, is_phase = (candidates.span == problem.ranks)[:, None], np.arange(len(resources)) < len(phases)
        identity = np.eye(len(resources))
        # A length is at least the mean load. A memory holds its length on top of the base, and its total too.
        side = np.hstack([mean - base, base[:, ~is_phase], mean[:, ~is_phase]])
        side_of_length = np.hstack([-identity, identity[:, ~is_phase], 0 * identity[:, ~is_phase]])
        room = problem.capacity.mean(axis=1) / largest
        shards = cls(
            ranks=problem.ranks,
            items=problem.kind_count.astype(np.float64),
            kind=candidates.kind,
            cost=candidates.cost / scale + base @ is_phase,
            most=candidates.pieces * problem.kind_count[candidates.kind],
            size=least * ~spans_all,
            peak=peak - base,
            everywhere=base * ~is_phase,
            weight=is_phase.astype(np.float64),
            side=side.T,
            side_of_length=side_of_length.T,
            limit=np.concatenate([np.zeros(len(resources)), np.ones(len(memories)), room[memories]]),
        )
        return cls._make(np.require(v, None, ["C", "W"]) if isinstance(v, np.ndarray) else v for v in shards)

    def mean_loads(self, choice: Ints) -> Floats:
        return self.side[: len(self.weight), choice].sum(axis=1)

    def with_row(self, coefficients: Floats, limit: float) -> "Shards":
        """The same, where also `coefficients @ uses <= limit`."""
        return self._replace(
            side=np.vstack([self.side, coefficients]),
            side_of_length=np.vstack([self.side_of_length, 0 * self.weight]),
            limit=np.append(self.limit, limit),
        )


def _alike(mean: Floats, phases: Ints) -> list[list[int]]:
    """Sets of nearly proportional phases. Two phases last at least as long as their sum, which takes one branch."""
    sets: list[list[int]] = []
    for phase in phases.tolist():
        for own in sets:
            if abs(mean[:, phase] / mean[:, phase].sum() - mean[:, own[0]] / mean[:, own[0]].sum()).sum() < _ALIKE:
                own.append(phase)
                break
        else:
            sets.append([phase])
    return sets
