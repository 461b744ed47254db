"""The compiled bound for one node of `lagrangian.py`'s tree, by column generation.

At any prices for the resources, each kind takes its cheapest candidate, and the sum is a bound. That choice is a
column. A small linear program mixes the columns so far, and its duals are the next prices. So the bound rests only on
the sum, and not on that program's precision.
"""

from typing import NamedTuple

import numpy as np
from numba import njit

from optplan.models.common.arrays import Flags, Floats, Ints
from optplan.models.common.compiling import cached_njit

_OVERFLOW_PRICE = 30.0
_TINY = 1e-10


class Part(NamedTuple):
    """Some kinds of a problem, with the resources and setups that are theirs alone, in units of the objective.

    A phase's length has the `weight` one. A memory's is zero, and its length is the part of it that is in use. Other
    resources of no weight count only the whole chunks of one `unit` in a phase's pieces, which that phase must hold.

    A memory may also have a *base*, which is what all ranks hold alike. Its peaks are those of the other pieces, each
    of which must fit on top of it.
    """

    first: Ints  # where each kind's candidates begin, and where the last kind's end
    items: Floats  # of each kind
    cost: Floats
    mean: Floats  # candidates x resources: the load if it were spread over all ranks
    peak: Floats  # likewise: the load that some rank is sure to get
    setups: Ints  # a bit for each setup that a candidate needs
    setup_cost: Floats
    weight: Floats
    unit: Floats  # a length is a multiple of this, unless that is zero
    phase: Ints  # whose chunks a resource counts, or else itself
    is_base: Flags


@cached_njit(nogil=True)
def bound_node(
    part: Part, ranges: Floats, banned: int, prices: Floats, enough: float, tolerance: float, choices: Ints
) -> tuple[float, Floats, int]:
    """Bounds the choices that need no `banned` setup, without setup costs.

    The rows of `ranges` are the least lengths, the greatest, and the largest peaks. It starts from `prices`, leaves the
    best there, and fills rows of `choices`. Returns the bound, how many items use each candidate in the best mix of
    those rows, and how many candidates it looked at.
    """
    low, high = ranges[0], ranges[1]
    resources, looked_at = len(prices), len(part.cost)
    allowed, first, uses = np.empty(looked_at, np.int64), np.zeros_like(part.first), np.zeros(looked_at)
    if not _list_allowed(part, ranges[2], banned, allowed, first):
        return np.inf, uses, looked_at
    # The tableau's rows are loads above `low`, loads above `high`, the shares' sum and the costs. Its columns are a
    # slack for each of the others, an excess for each load, the choices, and the right-hand side.
    rows = 2 * resources + 1
    tableau, basis = np.zeros((rows + 1, 2 * rows + len(choices))), np.arange(rows)
    for row in range(rows - 1):
        tableau[row, row], tableau[row, rows + row] = 1.0, -1.0
        tableau[row, -1] = low[row] if row < resources else high[row - resources]
        tableau[rows, rows + row] = part.weight[row] if row < resources else _OVERFLOW_PRICE
    for resource in range(resources):
        tableau[rows, -1] -= part.weight[resource] * low[resource]
    tableau[rows - 1, rows - 1] = tableau[rows - 1, -1] = 1.0
    best, trial, load = -np.inf, prices.copy(), np.zeros(resources)
    for step in range(len(choices)):
        cost = _choose(part, allowed, first, trial, choices[step], load)
        bound, column, looked_at = cost, 2 * rows - 1 + step, looked_at + first[-1]
        for resource in range(resources):
            gain = part.weight[resource] - trial[resource]
            bound += trial[resource] * load[resource] + gain * (low[resource] if gain > 0 else high[resource])
        if bound > best:
            best = bound
            for resource in range(resources):
                prices[resource] = trial[resource]
        for row in range(rows + 1):
            tableau[row, column] = tableau[row, rows - 1] + cost * (row == rows)
            for other in range(rows - 1):
                tableau[row, column] += tableau[row, other] * load[other % resources]
        pull = 0.6 if tableau[rows, column] < -tolerance or step == 0 else 0.0  # the duals alone swing widely
        if step == 0:
            _pivot(tableau, basis, rows - 1, column)
            for row in range(rows - 1):
                if tableau[row, -1] < 0:
                    _pivot(tableau, basis, row, rows + row)
        _simplex(tableau, basis)
        if best >= min(enough, -tableau[rows, -1] - tolerance):
            break
        for resource in range(resources):
            dual = max(tableau[rows, resource] + tableau[rows, resources + resource], 0.0)
            trial[resource] = dual + pull * (prices[resource] - dual)
    for row in range(rows):
        for kind in range(len(part.items) if basis[row] >= 2 * rows - 1 else 0):
            uses[choices[basis[row] - 2 * rows + 1, kind]] += tableau[row, -1] * part.items[kind]
    return best, uses, looked_at


@njit
def _list_allowed(part: Part, largest: Floats, banned: int, allowed: Ints, first: Ints) -> bool:
    """Returns whether every kind has a candidate left."""
    for kind in range(len(part.items)):
        first[kind + 1] = first[kind]
        for candidate in range(part.first[kind], part.first[kind + 1]):
            fits = (part.setups[candidate] & banned) == 0
            for resource in range(len(largest)):
                fits &= part.peak[candidate, resource] <= largest[resource]
            allowed[first[kind + 1]] = candidate
            first[kind + 1] += fits
        if first[kind + 1] == first[kind]:
            return False
    return True


@njit
def _choose(part: Part, allowed: Ints, first: Ints, prices: Floats, choice: Ints, load: Floats) -> float:
    """Fills in each kind's cheapest candidate, and their mean loads. Returns their cost without the prices."""
    total = 0.0
    for resource in range(len(prices)):
        load[resource] = 0.0
    for kind in range(len(part.items)):
        least = np.inf
        for index in range(first[kind], first[kind + 1]):
            cost = part.cost[allowed[index]]
            for resource in range(len(prices)):
                cost += prices[resource] * part.mean[allowed[index], resource]
            if cost < least:
                least, choice[kind] = cost, allowed[index]
        total += part.cost[choice[kind]] * part.items[kind]
        for resource in range(len(prices)):
            load[resource] += part.mean[choice[kind], resource] * part.items[kind]
    return total


@njit
def _simplex(tableau: Floats, basis: Ints) -> None:
    rows = len(basis)
    for _ in range(10 * rows):
        entering, leaving, least, ratio = -1, -1, -_TINY, np.inf
        for column in range(tableau.shape[1] - 1):
            if column != rows - 1 and tableau[rows, column] < least:  # the shares' sum has no slack
                entering, least = column, tableau[rows, column]
        for row in range(rows if entering >= 0 else 0):
            if tableau[row, entering] > _TINY and tableau[row, -1] / tableau[row, entering] < ratio:
                leaving, ratio = row, tableau[row, -1] / tableau[row, entering]
        if leaving < 0:
            return
        _pivot(tableau, basis, leaving, entering)


@njit
def _pivot(tableau: Floats, basis: Ints, leaving: int, entering: int) -> None:
    basis[leaving], scale = entering, 1 / tableau[leaving, entering]
    for column in range(tableau.shape[1]):
        tableau[leaving, column] *= scale
    for row in range(len(tableau)):
        factor = tableau[row, entering]
        for column in range(tableau.shape[1] if row != leaving and factor else 0):
            tableau[row, column] -= factor * tableau[leaving, column]
