"""The compiled bound for one node of the tree, by column generation.

A linear program gives each rank a pattern, in fractions, so that every item is held. Small shards need no pattern, and
count only in the mean loads, of the cluster and of the class of ranks that they join. A rank whose load is above the
low end of a length's range raises that length by its share of the excess. Any duals give a true bound, so that does
not rest on the precision of the simplex.

The rows are the kinds, the side rows, each length's excess, each length's range, each class's mean loads if there are
several, and the number of ranks in each class. The columns are a slack and a surplus for each row, the lengths above
their low ends, each small candidate in each class, and each pattern in each class.
"""

from typing import NamedTuple

import numpy as np
from numba import njit

from optplan.models.common.arrays import Flags, Floats, Ints
from optplan.models.common.compiling import cached_njit
from optplan.solvers.patterns.knapsack import Pool, best_pattern
from optplan.solvers.patterns.shards import Shards

_VIOLATION_COST = 100.0  # so dear that a node which breaks a row is cut off
_PIVOTS_PER_ROW = 100
_USED = 1e-5
_ROUNDING = 1e-9
_inlined = njit(forceinline=True, _nrt=False, error_model="numpy", fastmath={"reassoc", "contract"})


class Region(NamedTuple):
    """The plans that use only `allowed` candidates, and whose lengths lie from `low` to `high`.

    The ranks fall into classes. Each rank holds its class's `bases`, which are within `low`, and a pattern on top.
    """

    allowed: Flags
    is_large: Flags
    number: Floats  # of shards in one use of a candidate, less those that are in the bases
    low: Floats
    high: Floats
    bases: Floats  # classes x resources
    ranks: Floats  # in each class
    most_steps: int  # of one search for a pattern


class Mix(NamedTuple):
    """The best solution of the linear program so far. `top` has the greatest loads that it needs on a rank."""

    uses: Floats
    joined: Ints  # for each small candidate in use, its class. The last is -1, which it remains as others are added.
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
    """Candidates are the last axis, along which the compiler vectorises."""

    profit: Floats  # of one use of each candidate
    value: Floats  # of one of its shards
    penalty: Floats  # on a rank's load above the low end
    rent: Floats  # classes x resources: what a shard pays for its load in a class
    small_profit: Floats  # classes x candidates: the profit less the rent
    barred: Floats  # likewise: zero for a small candidate that fits on the class's bases, and else infinity
    load: Floats  # resources x candidates: of all the shards of one use


def empty_mix(shards: Shards, region: Region) -> Mix:
    """What `bound_region` fills in."""
    candidates, resources, classes = len(shards.cost), len(region.low), len(region.ranks)
    rows = len(shards.items) + len(shards.limit) + resources * (2 + classes * (classes > 1)) + classes
    return Mix(np.zeros(candidates), np.full(candidates, -1), region.low.copy(), np.zeros(resources), np.full(rows, -1))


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
    prices, value = _blank_prices(shards, region), np.zeros(candidates)
    cost, bound, operations = _begin(shards, region, prices, start, simplex), -np.inf, 0.0
    # Each pattern in each class where it fits, of which the simplex looks only at the first `active`.
    usable, scratch = np.empty(classes * len(pool.load), np.int64), np.zeros(len(pool.load), np.int64)
    usables, active = _list_usable(region, pool, start.patterns, usable, scratch)
    for _ in range(_PIVOTS_PER_ROW * rows):
        gain, entering = _price(shards, region, pool, simplex.duals, prices, usable[:active])
        operations += rows * rows / 4 + candidates * (4 + 2 * classes) + 15 * active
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
            for candidate in range(candidates):
                rent = _rent(prices, own, shards.size[candidate])
                value[candidate] = (prices.value[candidate] - rent) * region.is_large[candidate]
            best, steps = best_pattern(shards, value, prices.penalty, low, high, beat, pool, region.most_steps)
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


@njit
def _blank_prices(shards: Shards, region: Region) -> _Prices:
    (classes, resources), candidates = region.bases.shape, len(shards.cost)
    barred, load = np.zeros((classes, candidates)), np.zeros((resources, candidates))
    for candidate in range(candidates):
        for own in range(classes):
            joins = region.allowed[candidate] and not region.is_large[candidate]
            for resource in range(resources if region.number[candidate] else 0):
                size = shards.size[candidate, resource]
                joins &= region.bases[own, resource] + size <= region.high[resource] + _ROUNDING
                load[resource, candidate] = region.number[candidate] * size
            barred[own, candidate] = 0.0 if joins else np.inf
    profit, value, penalty = np.zeros(candidates), np.zeros(candidates), np.zeros(resources)
    return _Prices(profit, value, penalty, np.zeros((classes, resources)), barred.copy(), barred, load)


@_inlined
def _first_rows(shards: Shards) -> tuple[int, int, int, int]:
    """Where the side rows begin, those of the excesses, those of the ranges, and those of the classes' loads."""
    sides, excesses = len(shards.items), len(shards.items) + len(shards.limit)
    return sides, excesses, excesses + len(shards.weight), excesses + 2 * len(shards.weight)


@_inlined
def _class_rows(region: Region) -> int:
    """One class has no rows of its own, since the side rows say more."""
    return region.bases.size if len(region.ranks) > 1 else 0


@_inlined
def _first_columns(region: Region, rows: int) -> tuple[int, int, int]:
    """Where the lengths begin, the candidates, and the patterns."""
    return 2 * rows, 2 * rows + len(region.low), 2 * rows + len(region.low) + len(region.allowed) * len(region.ranks)


@_inlined
def _begin(shards: Shards, region: Region, prices: _Prices, start: Mix, simplex: _Simplex) -> float:
    """Starts from the basis that holds only the small candidates that `start` uses most, and returns its cost."""
    (sides, _, ranges, loads), values, column, cost = _first_rows(shards), simplex.values, simplex.column, 0.0
    smalls, classes = _first_columns(region, len(values))[1], len(region.ranks)
    for kind in range(sides):
        values[kind] = shards.items[kind]
    for side in range(len(shards.limit)):
        values[sides + side] = shards.limit[side]
        for resource in range(len(region.low)):
            values[sides + side] -= shards.side_of_length[side, resource] * region.low[resource]
    for resource in range(len(region.low)):
        values[ranges + resource] = region.high[resource] - region.low[resource]
        cost += shards.weight[resource] * region.low[resource]
    for row in range(_class_rows(region)):
        own, resource = divmod(row, len(region.low))
        values[loads + row] = region.low[resource] - region.bases[own, resource]
    for own in range(classes):
        values[own - classes] = region.ranks[own]
    for row in range(len(values)):
        values[row] += 1e-8 * (1 + row * 0.618 % 1)  # against cycling
    for candidate in range(len(start.uses)):
        kind, own = shards.kind[candidate], start.joined[candidate] % classes
        if not prices.barred[own, candidate] and start.uses[candidate] > 0.6 * shards.items[kind]:
            simplex.basis[kind] = smalls + candidate * classes + own
            cost += shards.cost[candidate] * values[kind]
            _load_small(shards, region, candidate, own, column)
            for row in range(sides, len(values)):
                values[row] -= column[row] * values[kind]
    for row in range(len(values) - 1, -1, -1):  # a kind's dual follows from those of the other rows
        sign = 1.0 if values[row] >= 0 else -1.0
        simplex.inverse[row, row] = sign
        if simplex.basis[row]:
            candidate, own = divmod(simplex.basis[row] - smalls, classes)
            _load_small(shards, region, candidate, own, column)
            simplex.duals[row] = shards.cost[candidate]
            for other in range(sides, len(values)):
                simplex.inverse[row, other] = -simplex.inverse[other, other] * column[other]
                simplex.duals[row] -= simplex.duals[other] * column[other]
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
            member, place = pool.members[pattern, place], place + 1
            is_allowed = region.allowed[member] and region.number[member] > 0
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
    (sides, excesses, ranges, _), (lengths, smalls, patterns) = _first_rows(shards), _first_columns(region, len(duals))
    _price_candidates(shards, region, duals, prices)
    best = 0.0, -1
    for row in range(len(duals)):
        best = _better(best, duals[row] - _VIOLATION_COST * (row < sides), 2 * row)
        best = _better(best, -duals[row] - _VIOLATION_COST * (row >= sides), 2 * row + 1)
    for resource in range(len(region.low)):
        prices.penalty[resource] = -duals[excesses + resource] / shards.ranks
        gain = duals[ranges + resource] - duals[excesses + resource] - shards.weight[resource]
        for side in range(len(shards.limit)):
            gain += duals[sides + side] * shards.side_of_length[side, resource]
        best = _better(best, gain + _total_rent(region, prices, resource), lengths + resource)
    for own in range(len(region.ranks)):
        profits = prices.small_profit[own]
        for candidate in range(len(profits)):
            if profits[candidate] > best[0]:
                best = profits[candidate], smalls + candidate * len(region.ranks) + own
    for entry in active:
        best = _better(best, _gain(region, pool, prices, duals, entry), patterns + entry)
    return best


@_inlined
def _better(best: tuple[float, int], gain: float, column: int) -> tuple[float, int]:
    return (gain, column) if gain > best[0] else best


@_inlined
def _price_candidates(shards: Shards, region: Region, duals: Floats, prices: _Prices) -> None:
    for row in range(_class_rows(region)):
        own, resource = divmod(row, len(region.low))
        prices.rent[own, resource] = -duals[_first_rows(shards)[3] + row] / region.ranks[own]
    profit = prices.profit
    for candidate in range(len(profit)):
        profit[candidate] = duals[shards.kind[candidate]] - shards.cost[candidate]
    for side in range(len(shards.limit)):
        _add(profit, duals[len(shards.items) + side], shards.side[side])
    for candidate in range(len(profit)):
        prices.value[candidate] = profit[candidate] / max(region.number[candidate], 1.0)
    for own in range(len(region.ranks)):
        small_profit, barred = prices.small_profit[own], prices.barred[own]
        for candidate in range(len(profit)):
            small_profit[candidate] = profit[candidate] - barred[candidate]
        for resource in range(len(region.low)):
            _add(small_profit, -prices.rent[own, resource], prices.load[resource])


@_inlined
def _add(total: Floats, factor: float, row: Floats) -> None:
    for index in range(len(total) if factor else 0):
        total[index] += factor * row[index]


@_inlined
def _rent(prices: _Prices, own: int, load: Floats) -> float:
    rent = 0.0
    for resource in range(len(load)):
        rent += prices.rent[own, resource] * load[resource]
    return rent


@_inlined
def _total_rent(region: Region, prices: _Prices, resource: int) -> float:
    """What all ranks would pay for one more unit of a length."""
    rent = 0.0
    for own in range(len(region.ranks)):
        rent += prices.rent[own, resource] * region.ranks[own]
    return rent


@_inlined
def _gain(region: Region, pool: Pool, prices: _Prices, duals: Floats, entry: int) -> float:
    """What a pattern in a class is worth, less the price of a rank."""
    pattern, own = divmod(entry, len(region.ranks))
    gain, place = duals[own - len(region.ranks)] - _rent(prices, own, pool.load[pattern]), 0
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
    """The bound at these duals, but for what the ranks' patterns are worth."""
    (sides, excesses, _, loads), duals, bound = _first_rows(shards), duals.copy(), 0.0
    for side in range(len(shards.limit)):
        duals[sides + side] = min(duals[sides + side], 0.0)
        bound += duals[sides + side] * shards.limit[side]
    for row in range(loads, loads + _class_rows(region)):
        duals[row] = min(duals[row], 0.0)
    _price_candidates(shards, region, duals, prices)
    for own in range(len(region.ranks)):
        bound += region.ranks[own] * _rent(prices, own, region.bases[own])
    for resource in range(len(region.low)):
        excess_price = max(-duals[excesses + resource], 0.0)
        prices.penalty[resource] = excess_price / shards.ranks
        slope = shards.weight[resource] - excess_price - _total_rent(region, prices, resource)
        for side in range(len(shards.limit)):
            slope -= duals[sides + side] * shards.side_of_length[side, resource]
        bound += slope * (region.low if slope > 0 else region.high)[resource] + excess_price * region.low[resource]
    small_profit = np.zeros(sides)
    for candidate, kind in enumerate(shards.kind):
        for own in range(len(region.ranks)):
            small_profit[kind] = max(small_profit[kind], prices.small_profit[own, candidate])
    for kind in range(sides):
        bound += (duals[kind] - small_profit[kind]) * shards.items[kind]
    return bound


@_inlined
def _load_column(shards: Shards, region: Region, pool: Pool, entering: int, column: Floats) -> None:
    sides, excesses, ranges, loads = _first_rows(shards)
    lengths, smalls, patterns = _first_columns(region, len(column))
    if smalls <= entering < patterns:
        candidate, own = divmod(entering - smalls, len(region.ranks))
        _load_small(shards, region, candidate, own, column)
        return
    for row in range(len(column)):
        column[row] = 0.0
    if entering < lengths:
        column[entering // 2] = -1.0 if entering % 2 else 1.0
    elif entering < smalls:
        column[ranges + entering - lengths], column[excesses + entering - lengths] = 1.0, -1.0
        for side in range(len(shards.limit)):
            column[sides + side] = shards.side_of_length[side, entering - lengths]
        for row in range(entering - lengths, _class_rows(region), len(region.low)):
            column[loads + row] = -1.0
    else:
        pattern, own = divmod(entering - patterns, len(region.ranks))
        for candidate in pool.members[pattern]:
            if candidate >= 0:
                _add_uses(shards, region, candidate, own, 1 / region.number[candidate], column)
        for resource in range(len(region.low)):
            excess = region.bases[own, resource] + pool.load[pattern, resource] - region.low[resource]
            column[excesses + resource] = max(excess, 0.0) / shards.ranks
        column[own - len(region.ranks)] = 1.0


@_inlined
def _load_small(shards: Shards, region: Region, candidate: int, own: int, column: Floats) -> None:
    for row in range(len(column)):
        column[row] = 0.0
    _add_uses(shards, region, candidate, own, 1.0, column)


@_inlined
def _add_uses(shards: Shards, region: Region, candidate: int, own: int, uses: float, column: Floats) -> None:
    (sides, _, _, loads), on_a_rank = _first_rows(shards), uses * region.number[candidate] / region.ranks[own]
    column[shards.kind[candidate]] += uses
    for side in range(len(shards.limit)):
        column[sides + side] += uses * shards.side[side, candidate]
    for resource in range(len(region.low) if _class_rows(region) else 0):
        column[loads + own * len(region.low) + resource] += on_a_rank * shards.size[candidate, resource]


@_inlined
def _pivot(simplex: _Simplex, entering: int, gain: float) -> float:
    """Brings `simplex.column` into the basis, and returns its value there."""
    inverse, basis, values, duals, column, direction = simplex
    for place in range(len(basis)):
        direction[place] = 0.0
    for row in range(len(basis)):
        _add(direction, column[row], inverse[row])
    leaving, step = -1, np.inf
    for place in range(len(basis)):
        if direction[place] > 1e-7 and max(values[place], 0.0) < step * direction[place]:
            leaving, step = place, max(values[place], 0.0) / direction[place]
    if leaving < 0:
        return 0.0
    for row in range(len(basis)):
        values[row] -= step * direction[row]
        factor = inverse[row, leaving] / direction[leaving]
        _add(inverse[row], -factor, direction)
        inverse[row, leaving] = factor
        duals[row] -= gain * factor
    values[leaving], basis[leaving] = step, entering
    return step


@_inlined
def _read(shards: Shards, region: Region, pool: Pool, simplex: _Simplex, mix: Mix) -> None:
    (lengths, smalls, patterns), count = _first_columns(region, len(simplex.basis)), 0
    for place, column in enumerate(simplex.basis):
        value = simplex.values[place]
        if lengths <= column < smalls:
            mix.lengths[column - lengths] += value
        elif smalls <= column < patterns:
            candidate, own = divmod(column - smalls, len(region.ranks))
            if value > mix.uses[candidate]:
                mix.joined[candidate] = own if own + 1 < len(region.ranks) else -1
            mix.uses[candidate] += value
            if value > _USED and region.number[candidate]:
                _raise_top(mix, region.bases[own], shards.size[candidate])
        elif column >= patterns:
            pattern, own = divmod(column - patterns, len(region.ranks))
            mix.patterns[count], count = pattern, count + 1
            for candidate in pool.members[pattern]:
                if candidate >= 0:
                    mix.uses[candidate] += value / region.number[candidate]
            if value > _USED:
                _raise_top(mix, region.bases[own], pool.load[pattern])


@_inlined
def _raise_top(mix: Mix, bases: Floats, load: Floats) -> None:
    for resource in range(len(load)):
        mix.top[resource] = max(mix.top[resource], bases[resource] + load[resource])
