"""Tables that must sit whole on one rank, and the items that they make."""

import math
from collections import defaultdict
from itertools import product

import numpy as np

from optplan.models.common.arrays import Ints
from optplan.models.common.errors import InvalidInput
from optplan.models.inputs.job import Job

_MOST_MIXES = 100


def items_of(job: Job, split_counts: list[int]) -> tuple[list[list[int]], Ints]:
    """The tables of each item, and `Problem.leader`.

    A small group is one item, with a candidate for each mix of its tables' splits, which gives the tightest bounds.
    In a larger one each table is an item, and the first leads them.
    """
    items: list[list[int]] = []
    leader: list[int] = []
    for tables in _members(job):
        is_small = math.prod(split_counts[table] for table in tables) <= _MOST_MIXES
        own = [tables] if is_small else [[table] for table in tables]
        leader += [len(items)] * len(own)
        items += own
    return items, np.array(leader)


def mixes(split_counts: list[int]) -> Ints:
    """Every way to pick one split for each table, as mixes x tables."""
    if len(split_counts) == 1:
        return np.arange(split_counts[0])[:, None]
    return np.array(list(product(*map(range, split_counts))))


def allowed_ranks(job: Job) -> dict[int, set[int]]:
    """The ranks that each table may use, where its own constraints or those of its group limit them."""
    allowed: dict[int, set[int]] = {}
    for tables in _members(job):
        limits = [job.constraints_of(job.tables[table].name) for table in tables]
        if not (lists := [set(limit.ranks) for limit in limits if limit.ranks]):
            continue
        if not (common := set.intersection(*lists)):
            raise InvalidInput(f"group {limits[0].group!r}: the ranks constraints of its tables have no rank in common")
        allowed |= dict.fromkeys(tables, common)
    return allowed


def _members(job: Job) -> list[list[int]]:
    """The tables of each group. Any other table is a group of its own."""
    members = defaultdict(list)
    for index, table in enumerate(job.tables):
        members[job.constraints_of(table.name).group or index].append(index)
    return list(members.values())
