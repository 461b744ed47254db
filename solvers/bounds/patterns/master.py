"""The compiled bound for one node of the tree, by column generation.

A linear program gives each rank a pattern, in fractions, so that every item is held. Small shards need no pattern, and
count only in the mean loads. A rank whose load is above the low end of a length's range raises that length by its
share of the excess. Any duals give a true bound, so that does not rest on the precision of the simplex.

The rows are the kinds, the side rows, each length's excess, each length's range, and the number of ranks. The columns
are a slack and a surplus for each row, the lengths above their low ends, the small candidates, and the patterns.
"""

from typing import NamedTuple

import numpy as np
from numba import njit

from optplan.models.common.arrays import Flags, Floats, Ints
from optplan.models.common.compiling import cached_njit
from optplan.solvers.bounds.patterns.knapsack import Pool, best_pattern
from optplan.solvers.bounds.patterns.shards import Shards

_VIOLATION_COST = 10.0
_PIVOTS_PER_ROW = 100
_inlined = njit(forceinline=True, _nrt=False, error_model="numpy", fastmath={"reassoc", "contract"})


class Region(NamedTuple):
    """The plans that use only `allowed` candidates, and whose lengths lie from `low` to `high`."""

    allowed: Flags
    is_large: Flags
    low: Floats
    high: Floats
    most_steps: int  # of one search for a pattern


class Mix(NamedTuple):
    """The best solution of the linear program so far. `top` has the greatest loads of its `patterns`."""

    uses: Floats
    lengths: Floats
    top: Floats
    patterns: Ints  # padded with -1


class _Simplex(NamedTuple):
    inverse: Floats  # of the basis, by columns
    basis: Ints
    values: Floats
    duals: Floats
    column: Floats
    direction: Floats


class _Prices(NamedTuple):
    profit: Floats  # of one use of each candidate
    value: Floats  # of one of its shards
    penalty: Floats  # on a rank's load above the low end


@cached_njit(nogil=True, error_model="numpy")
def bound_region(
    shards: Shards, region: Region, pool: Pool, mix: Mix, start: Ints, known: float, enough: float, tolerance: float
) -> tuple[float, float, float]:
    """Returns a bound without the setups, the cost of `mix`, and the operations that it took.

    It begins with the patterns of `start`. It ends once the bound is `enough`, or the mix is within `tolerance` of the
    bound or of what is `known`, or the search for a pattern is too long.
    """
    rows, candidates = len(shards.items) + len(shards.limit) + 2 * len(region.low) + 1, len(shards.cost)
    simplex = _Simplex(
        np.zeros((rows, rows)), np.zeros(rows, np.int64), np.zeros(rows), np.zeros(rows), np.zeros(rows), np.zeros(rows)
    )
    prices = _Prices(np.zeros(candidates), np.zeros(candidates), np.zeros(len(region.low)))
    cost, bound, operations = _begin(shards, region, simplex), -np.inf, 0.0
    # The patterns that fit the region, of which the simplex looks only at the first `active`.
    usable, scratch = np.zeros(len(pool.load), np.int64), np.zeros(len(pool.load), np.int64)
    usables, active = _list_usable(region, pool, start, usable, scratch)
    for _ in range(_PIVOTS_PER_ROW * rows):
        gain, entering = _price(shards, region, pool, simplex.duals, prices, usable[:active])
        operations += rows * rows / 4 + candidates * (len(shards.limit) + 6) + 15 * active
        if gain > tolerance / shards.ranks / 8:
            _load_column(shards, region, pool, entering, simplex.column)
            cost -= gain * _pivot(simplex, entering, gain)
            continue
        if cost < known + tolerance:
            break
        beat, before = tolerance / shards.ranks / 4 - simplex.duals[-1], active
        active = _activate(region, pool, prices, beat, usable[:usables], active)
        operations += 15 * usables
        if active > before:
            continue
        first, rest = pool.added[0], _lagrangian(shards, region, simplex.duals, prices)
        best, steps = best_pattern(
            shards, prices.value, prices.penalty, region.low, region.high, beat, pool, region.most_steps
        )
        bound, operations = max(bound, rest - shards.ranks * max(best, 0.0)), operations + steps
        if (
            bound >= min(enough, cost - tolerance)
            or pool.added[0] == first
            or usables + pool.added[0] - first > len(usable)
        ):
            break
        for number in range(first, pool.added[0]):
            usable[usables] = usable[active]
            usable[active] = number % len(pool.load)
            usables, active = usables + 1, active + 1
    _read(shards, region, pool, simplex, mix)
    return bound, cost, operations


@_inlined
def _first_rows(shards: Shards) -> tuple[int, int, int]:
    """Where the side rows begin, those of the excesses, and those of the ranges."""
    sides = len(shards.items)
    return sides, sides + len(shards.limit), sides + len(shards.limit) + len(shards.weight)


@_inlined
def _first_columns(shards: Shards, rows: int) -> tuple[int, int, int]:
    """Where the lengths begin, the candidates, and the patterns."""
    return 2 * rows, 2 * rows + len(shards.weight), 2 * rows + len(shards.weight) + len(shards.cost)


@_inlined
def _begin(shards: Shards, region: Region, simplex: _Simplex) -> float:
    """Starts from the basis that holds nothing, and returns its cost."""
    (sides, _, ranges), values, cost = _first_rows(shards), simplex.values, 0.0
    for kind in range(sides):
        values[kind] = shards.items[kind]
    for side in range(len(shards.limit)):
        values[sides + side] = shards.limit[side]
        for resource in range(len(region.low)):
            values[sides + side] -= shards.side_of_length[resource, side] * region.low[resource]
    for resource in range(len(region.low)):
        values[ranges + resource] = region.high[resource] - region.low[resource]
        cost += shards.weight[resource] * region.low[resource]
    values[-1] = shards.ranks
    for row in range(len(values)):
        values[row] += 1e-8 * (1 + row * 0.618 % 1)  # against cycling
        sign = 1.0 if values[row] >= 0 else -1.0
        simplex.inverse[row, row], simplex.basis[row] = sign, 2 * row + (sign < 0)
        if row < sides or sign < 0:
            simplex.duals[row] = sign * _VIOLATION_COST
            cost += simplex.duals[row] * values[row]
        values[row] *= sign
    return cost


@_inlined
def _list_usable(region: Region, pool: Pool, start: Ints, usable: Ints, is_start: Ints) -> tuple[int, int]:
    """Lists the patterns that fit, those of `start` first. Returns how many there are of all, and of those."""
    usables = active = 0
    for pattern in start:
        is_start[pattern] = 1
    for pattern in range(min(pool.added[0], len(pool.load))):
        fits, place = True, 0
        for resource in range(len(region.high)):
            fits &= pool.load[pattern, resource] <= region.high[resource]
        while fits and pool.members[pattern, place] >= 0:
            fits, place = region.allowed[pool.members[pattern, place]], place + 1
        if fits:
            usable[usables] = pattern
            if is_start[pattern]:
                usable[usables], usable[active] = usable[active], pattern
                active += 1
            usables += 1
    return usables, active


@_inlined
def _price(
    shards: Shards, region: Region, pool: Pool, duals: Floats, prices: _Prices, active: Ints
) -> tuple[float, int]:
    """Fills in the prices, and returns the greatest gain with its column."""
    (sides, excesses, ranges), (lengths, smalls, patterns) = _first_rows(shards), _first_columns(shards, len(duals))
    best = 0.0, -1
    for row in range(len(duals)):
        best = _better(best, duals[row] - _VIOLATION_COST * (row < sides), 2 * row)
        best = _better(best, -duals[row] - _VIOLATION_COST * (row >= sides), 2 * row + 1)
    for resource in range(len(region.low)):
        prices.penalty[resource] = -duals[excesses + resource] / shards.ranks
        gain = duals[ranges + resource] - duals[excesses + resource] - shards.weight[resource]
        for side in range(len(shards.limit)):
            gain += duals[sides + side] * shards.side_of_length[resource, side]
        best = _better(best, gain, lengths + resource)
    _price_candidates(shards, region, duals, prices)
    for candidate in range(len(shards.cost)):
        if not region.is_large[candidate]:
            best = _better(best, prices.profit[candidate], smalls + candidate)
    for pattern in active:
        best = _better(best, _worth(region, pool, prices, pattern) + duals[-1], patterns + pattern)
    return best


@_inlined
def _better(best: tuple[float, int], gain: float, column: int) -> tuple[float, int]:
    return (gain, column) if gain > best[0] else best


@_inlined
def _price_candidates(shards: Shards, region: Region, duals: Floats, prices: _Prices) -> None:
    for candidate in range(len(shards.cost)):
        if region.allowed[candidate]:
            profit = duals[shards.kind[candidate]] - shards.cost[candidate]
            for side in range(len(shards.limit)):
                profit += duals[len(shards.items) + side] * shards.side[candidate, side]
            prices.profit[candidate], prices.value[candidate] = profit, profit / shards.number[candidate]


@_inlined
def _worth(region: Region, pool: Pool, prices: _Prices, pattern: int) -> float:
    worth, place = 0.0, 0
    while pool.members[pattern, place] >= 0:
        worth, place = worth + prices.value[pool.members[pattern, place]], place + 1
    for resource in range(len(region.low)):
        worth -= prices.penalty[resource] * max(pool.load[pattern, resource] - region.low[resource], 0.0)
    return worth


@_inlined
def _activate(region: Region, pool: Pool, prices: _Prices, beat: float, usable: Ints, active: int) -> int:
    """Adds to the active patterns some of the best that are worth more than `beat`, and returns their number."""
    best = beat
    for index in range(active, len(usable)):
        worth = _worth(region, pool, prices, usable[index])
        if worth > (beat + best) / 2:
            usable[index], usable[active] = usable[active], usable[index]
            best, active = max(best, worth), active + 1
    return active


@njit(error_model="numpy")
def _lagrangian(shards: Shards, region: Region, duals: Floats, prices: _Prices) -> float:
    """The bound at these duals, but for what the ranks' patterns are worth. It leaves values only on large shards."""
    (sides, excesses, _), duals, bound = _first_rows(shards), duals.copy(), 0.0
    for side in range(len(shards.limit)):
        duals[sides + side] = min(duals[sides + side], 0.0)
        bound += duals[sides + side] * shards.limit[side]
    for resource in range(len(region.low)):
        excess_price = max(-duals[excesses + resource], 0.0)
        slope, prices.penalty[resource] = shards.weight[resource] - excess_price, excess_price / shards.ranks
        for side in range(len(shards.limit)):
            slope -= duals[sides + side] * shards.side_of_length[resource, side]
        bound += slope * (region.low if slope > 0 else region.high)[resource] + excess_price * region.low[resource]
    _price_candidates(shards, region, duals, prices)
    small_profit = np.zeros(sides)
    for candidate, kind in enumerate(shards.kind):
        if not region.is_large[candidate]:
            small_profit[kind], prices.value[candidate] = max(small_profit[kind], prices.profit[candidate]), 0.0
    for kind in range(sides):
        bound += (duals[kind] - small_profit[kind]) * shards.items[kind]
    return bound


@_inlined
def _load_column(shards: Shards, region: Region, pool: Pool, entering: int, column: Floats) -> None:
    (sides, excesses, ranges), (lengths, smalls, patterns) = _first_rows(shards), _first_columns(shards, len(column))
    for row in range(len(column)):
        column[row] = 0.0
    if entering < lengths:
        column[entering // 2] = -1.0 if entering % 2 else 1.0
    elif entering < smalls:
        column[ranges + entering - lengths], column[excesses + entering - lengths] = 1.0, -1.0
        for side in range(len(shards.limit)):
            column[sides + side] = shards.side_of_length[entering - lengths, side]
    elif entering < patterns:
        _add_uses(shards, entering - smalls, 1.0, column)
    else:
        for candidate in pool.members[entering - patterns]:
            if candidate >= 0:
                _add_uses(shards, candidate, 1 / shards.number[candidate], column)
        for resource in range(len(region.low)):
            excess = pool.load[entering - patterns, resource] - region.low[resource]
            column[excesses + resource] = max(excess, 0.0) / shards.ranks
        column[-1] = 1.0


@_inlined
def _add_uses(shards: Shards, candidate: int, uses: float, column: Floats) -> None:
    column[shards.kind[candidate]] += uses
    for side in range(len(shards.limit)):
        column[len(shards.items) + side] += uses * shards.side[candidate, side]


@_inlined
def _pivot(simplex: _Simplex, entering: int, gain: float) -> float:
    """Brings `simplex.column` into the basis, and returns its value there."""
    inverse, basis, values, duals, column, direction = simplex
    for place in range(len(basis)):
        direction[place] = 0.0
    for row in range(len(basis)):
        for place in range(len(basis) if column[row] else 0):
            direction[place] += inverse[row, place] * column[row]
    leaving, step = -1, np.inf
    for place in range(len(basis)):
        if direction[place] > 1e-7 and max(values[place], 0.0) < step * direction[place]:
            leaving, step = place, max(values[place], 0.0) / direction[place]
    if leaving < 0:
        return 0.0
    for row in range(len(basis)):
        values[row] -= step * direction[row]
        factor = inverse[row, leaving] / direction[leaving]
        for place in range(len(basis) if factor else 0):
            inverse[row, place] -= factor * direction[place]
        inverse[row, leaving] = factor
        duals[row] -= gain * factor
    values[leaving], basis[leaving] = step, entering
    return step


@_inlined
def _read(shards: Shards, region: Region, pool: Pool, simplex: _Simplex, mix: Mix) -> None:
    (lengths, smalls, patterns), count = _first_columns(shards, len(simplex.basis)), 0
    for place, column in enumerate(simplex.basis):
        value = simplex.values[place]
        if lengths <= column < smalls:
            mix.lengths[column - lengths] += value
        elif smalls <= column < patterns:
            mix.uses[column - smalls] += value
        elif column >= patterns:
            mix.patterns[count], count = column - patterns, count + 1
            for candidate in pool.members[column - patterns]:
                if candidate >= 0:
                    mix.uses[candidate] += value / shards.number[candidate]
            for resource in range(len(region.low) if value > 1e-5 else 0):
                mix.top[resource] = max(mix.top[resource], pool.load[column - patterns, resource])
