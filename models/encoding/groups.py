"""The candidates of tables that must sit whole on one rank: each is a mix of one split for every table."""

import math
from dataclasses import replace
from itertools import product

import numpy as np

from optplan.models.common.arrays import Ints
from optplan.models.encoding.split_loads import SplitLoads
from optplan.models.problem.problem import Loads, Problem, tidy_loads

_MOST_MIXES = 2500


def has_too_many_mixes(split_counts: list[int]) -> bool:
    return len(split_counts) > 1 and math.prod(split_counts) > _MOST_MIXES


def mixes(split_counts: list[int], sizes: list[int]) -> Ints:
    """Mixes x tables. If there are too many, each alternative, such as offloading, goes to the largest tables."""
    if len(split_counts) == 1:
        return np.arange(split_counts[0])[:, None]
    if not has_too_many_mixes(split_counts):
        return np.array(list(product(*map(range, split_counts))))
    size_rank = np.argsort(np.argsort(np.negative(sizes), kind="stable"))
    how_many = np.unique(np.geomspace(1, len(sizes), 64).round())
    last = np.array(split_counts) - 1
    return np.unique(
        [np.minimum(pick, last) * (size_rank < n) for pick in range(last.max() + 1) for n in how_many], axis=0
    )


def below_every_mix(problem: Problem, priced: SplitLoads, groups: dict[int, list[range]]) -> Problem:
    """A relaxation in which each of these kinds has one candidate, that is nowhere dearer than any mix.

    `groups[kind]` has, for each of a kind's tables, its splits in `priced`.
    """
    listed = ~np.isin(problem.candidates.kind, list(groups))
    keep = listed | (np.diff(problem.candidates.kind, prepend=-1) > 0)
    relaxed, listed = problem.only(keep), listed[keep]
    loads, split_loads = relaxed.loads.take(listed[relaxed.loads.candidate]), tidy_loads(priced.loads)
    cost, resources = relaxed.candidates.cost * listed, np.arange(problem.resources)
    for kind, tables in groups.items():
        candidate, least = relaxed.first_candidate[kind], np.zeros(problem.resources)
        for splits in tables:
            own = split_loads.take(np.arange(*np.searchsorted(split_loads.candidate, [splits.start, splits.stop])))
            amounts = np.zeros((len(splits), problem.resources))
            amounts[own.candidate - splits.start, own.resource] = own.amount
            least += amounts.min(axis=0)
            cost[candidate] += priced.cost[0, splits].min()
        loads = loads.joined(Loads(0 * resources + candidate, resources, 0 * resources, 0 * resources + 1, least))
    setups = np.where(listed[:, None], relaxed.candidates.setups, -1)
    return replace(
        relaxed,
        candidates=replace(relaxed.candidates, cost=cost, overlapped_cost=0 * cost, setups=setups),
        loads=tidy_loads(loads),
    )
