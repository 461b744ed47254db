"""From placements to the nearest `Assignment`."""

from collections.abc import Iterable

import numpy as np

from optplan.models.common.enums import ShardingType
from optplan.models.encoding.encoding import Encoding
from optplan.models.inputs.job import Job
from optplan.models.problem.problem import Assignment
from optplan.models.sharding.candidates import ABSORBED_BY
from optplan.models.sharding.placement import Placement
from optplan.models.sharding.present import rows_in_place
from optplan.models.sharding.splits import Split, even_rows

_NO_MATCH = 1e6


def nearest_assignment(encoding: Encoding, placements: Iterable[Placement]) -> Assignment:
    """Matches placements, which may be another job's. A choice or a start that does not carry over is -1."""
    job, problem = encoding.job, encoding.problem
    by_name = {placement.table: placement for placement in placements}
    choice, starts = np.full(len(encoding.items), -1), np.full(problem.first_slot[-1], -1)
    for item, tables in enumerate(encoding.items):
        kind = problem.item_kind[item]
        known = {member: by_name[name] for member, t in enumerate(tables) if (name := job.tables[t].name) in by_name}
        distance = np.zeros(len(encoding.picks[kind]))
        for member, placement in known.items():
            distance += np.array(_distances(job, encoding.splits[tables[member]], placement))[
                encoding.picks[kind][:, member]
            ]
        if not known or distance.min() >= _NO_MATCH:
            continue
        choice[item] = candidate = problem.first_candidate[kind] + distance.argmin()
        rank, _, column = next(iter(known.values())).shards.array.T[:3]
        firsts = rank[np.diff(column, prepend=-1) > 0][: problem.candidates.pieces[candidate]]
        firsts -= firsts % problem.candidates.span[candidate]
        allowed = (firsts < problem.ranks) & problem.masks[problem.candidates.mask[candidate], firsts % problem.ranks]
        hosts = firsts // problem.ranks_per_host
        if not problem.candidates.one_host[candidate] or (allowed.all() and not np.ptp(hosts)):
            starts[problem.first_slot[item] :][: len(firsts)] = np.where(allowed, firsts, -1)
    return Assignment(choice, starts)


def _distances(job: Job, splits: tuple[Split, ...], placement: Placement) -> list[float]:
    """How unlike a placement each split is. It is least for the placement's own split, and then for its shards."""
    old, shards = placement.sharding_type, placement.shards
    stand_ins = [old, ABSORBED_BY.get(old), ShardingType.ROW_WISE if old.fills_host else None]
    width, by_rows = int(shards.widths[-1]), old is ShardingType.ROW_WISE
    was_even = by_rows and np.array_equal(shards.rows, even_rows(int(shards.rows.sum()), len(shards)))
    in_place = None
    if old.splits_rows and not shards.array[-1, 2] and any(split.row_weights for split in splits):
        in_place = tuple(rows_in_place(job, placement).tolist())

    def distance(split: Split) -> float:
        if split.sharding_type not in stand_ins or split.width != width:
            return _NO_MATCH
        shape = stand_ins.index(split.sharding_type)
        if in_place and split.row_weights == in_place:
            shape = -1
        elif by_rows:
            shape += was_even != (not (weights := split.row_weights) or weights == weights[:1] * len(weights))
        others = 10 * (split.kernel is not placement.compute_kernel) + 5 * (split.exchange is not placement.exchange)
        return shape + others + abs(split.cache_load_factor - (placement.cache_load_factor or 0))

    return list(map(distance, splits))
