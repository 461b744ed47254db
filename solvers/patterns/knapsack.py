"""The compiled search for the pattern that is worth most, which is a knapsack problem in several resources."""

from typing import NamedTuple

import numpy as np
from numba import njit

from optplan.models.common.arrays import Floats, Ints
from optplan.solvers.patterns.shards import Shards

_STEPS_AFTER_A_FIND = 1000  # a step looks at one shard
_OPERATIONS_PER_STEP = 20
_inlined = njit(forceinline=True, _nrt=False, error_model="numpy")


class Pool(NamedTuple):
    """The patterns found so far. Once it is full, a new one replaces the oldest."""

    members: Ints  # patterns x places: the candidate of each shard, and then -1
    load: Floats
    added: Ints  # one number


class _Path(NamedTuple):
    """A depth-first search, with a row for each depth. The `options` of a depth run from its `position` to the end."""

    chosen: Ints
    worth: Floats
    load: Floats
    position: Ints
    options: Ints
    gains: Floats
    bounds: Floats  # on what an option and those after it can add
    copies: Ints  # for each candidate
    tally: Floats


@njit(error_model="numpy")
def best_pattern(
    shards: Shards, value: Floats, penalty: Floats, low: Floats, high: Floats, beat: float, pool: Pool, most_steps: int
) -> tuple[float, int]:
    """Returns what no pattern within `high` is worth more than, or `beat` if that is more, and its operations.

    A pattern is worth the `value` of its shards, less a `penalty` on its load above `low`. Each that beats all before
    it joins the pool. The search ends soon after the first of those, or after `most_steps`.
    """
    depths, rest = pool.members.shape[1], _most_valuable_first(value)
    count, chosen, worth, position = len(rest), np.full(depths, -1), np.zeros(depths), np.zeros(depths, np.int64)
    options, gains, bounds = np.zeros((depths, count), np.int64), np.zeros((depths, count)), np.zeros((depths, count))
    load, copies, tally = np.zeros((depths, len(low))), np.zeros(len(value), np.int64), np.zeros((6, len(low)))
    path = _Path(chosen, worth, load, position, options, gains, bounds, copies, tally)
    depth = first = steps = 0
    while True:
        _list_options(shards, value, penalty, low, high, path, depth, options[depth - 1, first:] if depth else rest)
        steps += count - first + 4
        if position[depth] == count and worth[depth] > beat:
            beat, most_steps = worth[depth], min(most_steps, 2 * steps + _STEPS_AFTER_A_FIND)
            _keep(pool, path, depth)
        if steps > most_steps or depth == depths - 1:
            for level in range(depth + 1):
                if position[level] < count:
                    beat = max(beat, worth[level] + bounds[level, position[level]])
            return beat, steps * _OPERATIONS_PER_STEP
        while position[depth] == count or worth[depth] + bounds[depth, position[depth]] <= beat:
            if depth == 0:
                return beat, steps * _OPERATIONS_PER_STEP
            depth -= 1
            copies[chosen[depth]] -= 1
        first = position[depth]
        chosen[depth], worth[depth + 1] = options[depth, first], worth[depth] + gains[depth, first]
        for resource in range(len(low)):
            load[depth + 1, resource] = load[depth, resource] + shards.size[chosen[depth], resource]
        copies[chosen[depth]] += 1
        position[depth] += 1
        depth += 1


@njit
def _most_valuable_first(value: Floats) -> Ints:
    """The candidates of any value, by insertion. They are few, and numba's own sort takes seconds to compile."""
    order, count = np.zeros(len(value), np.int64), 0
    for candidate in range(len(value)):
        if value[candidate] > 0:
            place, count = count, count + 1
            while place and value[order[place - 1]] < value[candidate]:
                order[place], place = order[place - 1], place - 1
            order[place] = candidate
    return order[:count]


@_inlined
def _list_options(
    shards: Shards, value: Floats, penalty: Floats, low: Floats, high: Floats, path: _Path, depth: int, rest: Ints
) -> None:
    """Keeps those of `rest` that still fit and gain, and bounds them.

    Each shard counts only in the resource of whose room it takes the greatest share. The shards of one resource gain
    at most their best rate, their sum, and their best gain times as many as fit.
    """
    tally, load, last = path.tally, path.load[depth], path.chosen[depth - 1] if depth else -1
    per_room, rate, summed, best, least, bound = tally[0], tally[1], tally[2], tally[3], tally[4], tally[5]
    for resource in range(len(low)):
        per_room[resource], least[resource] = (1 - 1e-9) / max(high[resource] - load[resource], 1e-12), 1.0
        rate[resource] = summed[resource] = best[resource] = bound[resource] = 0.0
    taken_kind = shards.kind[last] if depth and shards.items[shards.kind[last]] == 1 else -1
    position, total = path.options.shape[1], 0.0
    for index in range(len(rest) - 1, -1, -1):
        option = rest[index]
        left = shards.most[option] - path.copies[option]
        if left == 0 or (option != last and shards.kind[option] == taken_kind):
            continue
        gain, share, own = value[option], 0.0, 0
        for resource in range(len(low)):
            size = shards.size[option, resource]
            gain -= penalty[resource] * min(max(load[resource] + size - low[resource], 0.0), size)
            if size * per_room[resource] > share:
                share, own = size * per_room[resource], resource
        if share > 1 or gain <= 0:
            continue
        rate[own], best[own], least[own] = max(rate[own], gain / share), max(best[own], gain), min(least[own], share)
        summed[own] += gain * min(left, np.floor(1 / share))
        before, bound[own] = bound[own], min(rate[own], summed[own], best[own] * np.floor(1 / least[own]))
        position, total = position - 1, total + bound[own] - before
        path.options[depth, position], path.gains[depth, position], path.bounds[depth, position] = option, gain, total
    path.position[depth] = position


@_inlined
def _keep(pool: Pool, path: _Path, depth: int) -> None:
    pattern = pool.added[0] % len(pool.load)
    for place in range(pool.members.shape[1]):
        pool.members[pattern, place] = path.chosen[place] if place < depth else -1
    for resource in range(pool.load.shape[1]):
        pool.load[pattern, resource] = path.load[depth, resource]
    pool.added[0] += 1
