"""A profile as arrays: what share of the ids any range of rows gets, and how many rows its cache fetches in a step.

Misses follow from the footprint F(w), the distinct rows among w consecutive ids, whose slope is the miss rate of an
LRU cache of F(w) rows (Denning and Schwartz, 1972; Xiang and others, 2013). A cache that holds the last k steps of n
ids has F(kn) rows, and the next step fetches F(kn + n) - F(kn).
"""

from collections.abc import Callable, Sequence

import numpy as np

from optplan.models.common.arrays import Floats, Ints
from optplan.models.common.limits import MAX_ROWS
from optplan.models.inputs.profile import MissCurve, TableProfile

_STEPS_HELD = np.unique(np.append(0, np.round(2 ** np.arange(0, 40, 1 / 2))))
_NORMAL_QUARTILE_MEANS = np.array([-1.271, -0.325, 0.325, 1.271])
_TINY = 1e-200
_UNKNOWN = TableProfile("unknown", 1)


class _RunningTotals:
    """Holds quantities that add up over each table's rows. They are known at some edges, and linear between them."""

    def __init__(self, edges: Sequence[Sequence[int]], totals: Sequence[Floats]) -> None:
        self._keys = np.concatenate([_key(table, np.array(rows)) for table, rows in enumerate(edges)])
        self._totals = np.concatenate(totals)
        self.is_linear = np.array([len(rows) == 2 for rows in edges])

    def over(self, table: Ints, first_row: Ints, rows: Ints) -> Callable[[Ints | int], Floats]:
        """Returns a function from a column of the totals to its amount in each of these ranges of rows."""
        start = _key(table, first_row * ~self.is_linear[table])  # so that equal shards agree to the last bit
        keys = np.stack([start, start + rows])
        left = np.minimum(np.searchsorted(self._keys, keys, side="right"), len(self._keys) - 1) - 1
        part = (keys - self._keys[left]) / (self._keys[left + 1] - self._keys[left])

        def amounts(column: Ints | int) -> Floats:
            before, through = (1 - part) * self._totals[left, column] + part * self._totals[left + 1, column]
            return np.maximum(through - before, 0)

        return amounts


class Traffic:
    """Predicts the ids and the cache misses of shards from their tables' profiles.

    The methods take arrays with one element for each shard: its table's position, its first row and its rows. They
    give zero for a table without `has_shares` or `has_curves`. Two shards of equal size differ only where their table
    `is_skewed`.
    """

    def __init__(self, profiles: Sequence[TableProfile | None], ids_per_step: Sequence[float]) -> None:
        tables = [profile or _UNKNOWN for profile in profiles]
        self.has_shares = np.array([bool(table.row_edges) for table in tables])
        self.has_curves = np.array([bool(table.miss_curves) for table in tables])
        self._shares = _RunningTotals(
            [table.row_edges or (0, MAX_ROWS) for table in tables],
            [np.array(table.id_shares or (0.0, 0.0))[:, None] for table in tables],
        )
        edges = [table.curve_edges if table.miss_curves else (0, MAX_ROWS) for table in tables]
        held, fetched = zip(*map(_step_curves, tables, ids_per_step), strict=True)
        self._held, self._fetched = _RunningTotals(edges, held), _RunningTotals(edges, fetched)
        self.is_skewed = ~(self._shares.is_linear & self._held.is_linear)

    def id_share(self, table: Ints, first_row: Ints, rows: Ints) -> Floats:
        return self._shares.over(table, first_row, rows)(0)

    def distinct_rows(self, table: Ints, first_row: Ints, rows: Ints) -> Floats:
        """Returns how many distinct rows of each shard one step looks up."""
        return self._fetched.over(table, first_row, rows)(0)

    def misses(
        self, table: Ints, first_row: Ints, rows: Ints, slots: Floats, ways: int, *, has_scratch_pad: bool
    ) -> Floats:
        """Counts the rows that a warm cache of this many slots, in sets of `ways`, fetches in one step."""
        # The shards of a row split mostly repeat their neighbours.
        is_new = np.diff([table, first_row * ~self._held.is_linear[table], rows, slots], prepend=-1).any(axis=0)
        table, first_row, rows, slots = table[is_new], first_row[is_new], rows[is_new], slots[is_new]
        held, fetched = self._held.over(table, first_row, rows), self._fetched.over(table, first_row, rows)
        # Chance gives some sets more than their share of the busy rows, so each acts as a cache of another size.
        spread = np.sqrt(np.maximum(1 - slots / np.maximum(rows, 1), 0) / ways)
        sizes = slots * (1 + spread * _NORMAL_QUARTILE_MEANS[:, None])
        if has_scratch_pad:  # all of the last step is held, and of the one before it the part that entered the sets
            one_step, two_steps = held(1), held(2)
            sizes = np.maximum(sizes, one_step + (two_steps - one_step) * sizes / np.maximum(two_steps, _TINY))
        misses = np.mean([_lru_misses(held, fetched, size) for size in sizes], axis=0)
        return (misses * (slots < rows))[np.cumsum(is_new) - 1]


def miss_rates(table: TableProfile, load_factors: Sequence[float]) -> Floats:
    """Returns the part of a table's ids that a fully associative cache of each size misses, one id at a time."""
    held, fetched = _step_curves(table, ids=1)
    return np.interp(np.multiply(load_factors, table.rows), held[-1], fetched[-1])


def _key(table: Ints | int, row: Ints) -> Ints:
    return table * 2 * MAX_ROWS + row


def _lru_misses(held: Callable[[Ints], Floats], fetched: Callable[[Ints], Floats], slots: Floats) -> Floats:
    """Interpolates each shard's curve at its own size, after a binary search."""
    low, high = np.zeros(len(slots), np.int64), np.full(len(slots), len(_STEPS_HELD) - 1)
    while (high - low > 1).any():
        middle = (low + high) // 2
        fits = held(middle) <= slots
        low, high = np.where(fits, middle, low), np.where(fits, high, middle)
    part = np.clip((slots - held(low)) / np.maximum(held(high) - held(low), _TINY), 0, 1)
    return (1 - part) * fetched(low) + part * fetched(high)


def _step_curves(table: TableProfile, ids: float) -> tuple[Floats, Floats]:
    """Returns the rows held and fetched, with a column for each size of cache and a running total over the curves."""
    totals = np.zeros((2, max(len(table.miss_curves), 1) + 1, len(_STEPS_HELD)))
    for index, (curve, rows) in enumerate(zip(table.miss_curves, np.diff(table.curve_edges), strict=True)):
        held, held_after = footprint(curve, int(rows), np.stack([_STEPS_HELD, _STEPS_HELD + 1]) * ids)
        points = np.stack([held, np.maximum(held_after - held, 0)])
        totals[:, index + 1] = totals[:, index] + points
    return totals[0], totals[1]


def footprint(curve: MissCurve, rows: int, windows: Floats) -> Floats:
    """Solves dF/dw = miss rate(F), which is an exponential on each straight piece of the curve."""
    points = {**dict(zip(curve.cache_rows, curve.miss_rates, strict=True)), rows: 0.0}
    sizes, rates = np.array(list(points), np.float64), np.array(list(points.values())) + _TINY
    drops = np.maximum(-np.diff(rates), rates[1:] * 1e-12)
    slopes = drops / np.diff(sizes)
    starts = np.append(0, np.cumsum(np.log1p(drops / rates[1:]) / slopes)[:-1])
    piece = np.searchsorted(starts, windows, side="right") - 1
    grown = -np.expm1(-slopes[piece] * (windows - starts[piece])) * rates[piece] / slopes[piece]
    return np.minimum(sizes[piece] + grown, sizes[piece + 1])
