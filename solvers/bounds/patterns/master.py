"""The compiled bound for one node of the tree, by column generation.

A linear program gives each rank a pattern, in fractions, so that every item is held. Small shards need no pattern, and
count only in the mean loads. A rank whose load is above the low end of a length's range raises that length by its
share of the excess. Any duals give a true bound, so that does not rest on the precision of the simplex.

The rows are the kinds, the side rows, each length's excess, each length's range, and the number of ranks in each
class. The columns are a slack and a surplus for each row, the lengths above their low ends, the small candidates, and
each pattern in each class.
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
    """The plans that use only `allowed` candidates, and whose lengths lie from `low` to `high`.

    The ranks fall into classes. Each rank holds its class's `bases`, which are within `low`, and a pattern on top.
    """

    allowed: Flags
    is_large: Flags
    low: Floats
    high: Floats
    bases: Floats  # classes x resources
    ranks: Floats  # in each class
    most_steps: int  # of one search for a pattern


class Mix(NamedTuple):
    """The best solution of the linear program so far. `top` has the greatest loads of its `patterns`."""

    uses: Floats
    lengths: Floats
    top: Floats
    patterns: Ints  # padded with -1 to the number of rows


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
    shards: Shards, region: Region, pool: Pool, mix: Mix, start: Mix, known: float, enough: float, tolerance: float
) -> tuple[float, float, float]:
    """Returns a bound without the setups, the cost of `mix`, and the operations that it took.

    It begins with the small candidates and the patterns of `start`. It ends once the bound is `enough`, or the mix is
    within `tolerance` of the bound or of what is `known`, or the search for a pattern is too long.
    """
    rows, candidates, classes = len(mix.patterns), len(shards.cost), len(region.ranks)
    simplex = _Simplex(
        np.zeros((rows, rows)), np.zeros(rows, np.int64), np.zeros(rows), np.zeros(rows), np.zeros(rows), np.zeros(rows)
    )
    prices = _Prices(np.zeros(candidates), np.zeros(candidates), np.zeros(len(region.low)))
    cost, bound, operations = _begin(shards, region, start.uses, simplex), -np.inf, 0.0
    # Each pattern in each class where it fits, of which the simplex looks only at the first `active`.
    usable, scratch = np.empty(classes * len(pool.load), np.int64), np.zeros(len(pool.load), np.int64)
    usables, active = _list_usable(region, pool, start.patterns, usable, scratch)
    for _ in range(_PIVOTS_PER_ROW * rows):
        gain, entering = _price(shards, region, pool, simplex.duals, prices, usable[:active])
        operations += rows * rows / 4 + candidates * (len(shards.limit) + 6) + 15 * active
        if gain > tolerance / shards.ranks / 8:
            _load_column(shards, region, pool, entering, simplex.column)
            cost -= gain * _pivot(simplex, entering, gain)
            continue
        if cost < known + tolerance:
            break
        margin, before = tolerance / shards.ranks / 4, active
        active = _activate(region, pool, prices, simplex.duals, margin, usable[:usables], active)
        operations += 15 * usables
        if active > before:
            continue
        proved = _lagrangian(shards, region, simplex.duals, prices)
        for own in range(classes):
            first, beat = pool.added[0], margin - simplex.duals[own - classes]
            low, high = region.low - region.bases[own], region.high - region.bases[own]
            best, steps = best_pattern(shards, prices.value, prices.penalty, low, high, beat, pool, region.most_steps)
            proved, operations = proved - region.ranks[own] * max(best, 0.0), operations + steps
            for number in range(first, min(pool.added[0], first + len(usable) - usables)):
                usable[usables] = usable[active]
                usable[active] = number % len(pool.load) * classes + own
                usables, active = usables + 1, active + 1
        bound = max(bound, proved)
        if bound >= min(enough, cost - tolerance) or active == before:
            break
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
def _begin(shards: Shards, region: Region, uses: Floats, simplex: _Simplex) -> float:
    """Starts from the basis that holds only the small candidates with the most `uses`, and returns its cost."""
    (sides, _, ranges), values, cost = _first_rows(shards), simplex.values, 0.0
    smalls = _first_columns(shards, len(values))[1]
    for kind in range(sides):
        values[kind] = shards.items[kind]
    for side in range(len(shards.limit)):
        values[sides + side] = shards.limit[side]
        for resource in range(len(region.low)):
            values[sides + side] -= shards.side_of_length[resource, side] * region.low[resource]
    for resource in range(len(region.low)):
        values[ranges + resource] = region.high[resource] - region.low[resource]
        cost += shards.weight[resource] * region.low[resource]
    for own in range(len(region.ranks)):
        values[own - len(region.ranks)] = region.ranks[own]
    for row in range(len(values)):
        values[row] += 1e-8 * (1 + row * 0.618 % 1)  # against cycling
    for candidate in range(len(uses)):
        kind = shards.kind[candidate]
        if region.allowed[candidate] and not region.is_large[candidate] and uses[candidate] > 0.6 * shards.items[kind]:
            simplex.basis[kind], cost = smalls + candidate, cost + shards.cost[candidate] * values[kind]
            for side in range(len(shards.limit)):
                values[sides + side] -= shards.side[candidate, side] * values[kind]
    for row in range(len(values) - 1, -1, -1):  # a kind's dual follows from those of the side rows
        sign, candidate = 1.0 if values[row] >= 0 else -1.0, simplex.basis[row] - smalls
        simplex.inverse[row, row] = sign
        if candidate >= 0:
            simplex.duals[row] = shards.cost[candidate]
            for side in range(sides, sides + len(shards.limit)):
                simplex.inverse[row, side] = -simplex.inverse[side, side] * shards.side[candidate, side - sides]
                simplex.duals[row] -= simplex.duals[side] * shards.side[candidate, side - sides]
            continue
        simplex.basis[row] = 2 * row + (sign < 0)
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
        is_start[pattern] |= pattern >= 0
    for pattern in range(min(pool.added[0], len(pool.load))):
        is_allowed, place = True, 0
        while is_allowed and pool.members[pattern, place] >= 0:
            is_allowed, place = region.allowed[pool.members[pattern, place]], place + 1
        for own in range(len(region.ranks) * is_allowed):
            fits = True
            for resource in range(len(region.high)):
                fits &= region.bases[own, resource] + pool.load[pattern, resource] <= region.high[resource]
            if fits:
                usable[usables] = pattern * len(region.ranks) + own
                if is_start[pattern]:
                    usable[usables], usable[active] = usable[active], usable[usables]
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
    for entry in active:
        best = _better(best, _gain(region, pool, prices, duals, entry), patterns + entry)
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
def _gain(region: Region, pool: Pool, prices: _Prices, duals: Floats, entry: int) -> float:
    """What a pattern in a class is worth, less the price of a rank."""
    pattern, own = divmod(entry, len(region.ranks))
    gain, place = duals[own - len(region.ranks)], 0
    while pool.members[pattern, place] >= 0:
        gain, place = gain + prices.value[pool.members[pattern, place]], place + 1
    for resource in range(len(region.low)):
        excess = region.bases[own, resource] + pool.load[pattern, resource] - region.low[resource]
        gain -= prices.penalty[resource] * max(excess, 0.0)
    return gain


@_inlined
def _activate(
    region: Region, pool: Pool, prices: _Prices, duals: Floats, beat: float, usable: Ints, active: int
) -> int:
    """Adds to the active patterns some of the best that gain more than `beat`, and returns their number."""
    best = beat
    for index in range(active, len(usable)):
        gain = _gain(region, pool, prices, duals, usable[index])
        if gain > (beat + best) / 2:
            usable[index], usable[active] = usable[active], usable[index]
            best, active = max(best, gain), active + 1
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
        pattern, own = divmod(entering - patterns, len(region.ranks))
        for candidate in pool.members[pattern]:
            if candidate >= 0:
                _add_uses(shards, candidate, 1 / shards.number[candidate], column)
        for resource in range(len(region.low)):
            excess = region.bases[own, resource] + pool.load[pattern, resource] - region.low[resource]
            column[excesses + resource] = max(excess, 0.0) / shards.ranks
        column[own - len(region.ranks)] = 1.0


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
            pattern, own = divmod(column - patterns, len(region.ranks))
            mix.patterns[count], count = pattern, count + 1
            for candidate in pool.members[pattern]:
                if candidate >= 0:
                    mix.uses[candidate] += value / shards.number[candidate]
            for resource in range(len(region.low) if value > 1e-5 else 0):
                mix.top[resource] = max(mix.top[resource], region.bases[own, resource] + pool.load[pattern, resource])
