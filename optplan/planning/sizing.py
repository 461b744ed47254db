"""Chooses the capacities of tables of raw ids, from the miss-rate curves of a profile."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from optplan.models.common.arrays import Floats
from optplan.models.common.enums import Optimizer
from optplan.models.common.errors import Infeasible, InvalidInput
from optplan.models.common.limits import MAX_TABLES
from optplan.models.common.text_files import FilePath
from optplan.models.common.units import format_bytes, parse_bytes
from optplan.models.common.validation import choice, listed, number
from optplan.models.costs.memory import stored_bytes_per_row
from optplan.models.inputs.job import DEFAULT_BATCH_SIZE, sorted_tables, table_ids
from optplan.models.inputs.profile import RAW_ROWS, Profile
from optplan.models.inputs.table import Table

_MOST_ROWS = RAW_ROWS // 16  # nearer to its end, a curve falls only because it must reach zero there


class _Curve(NamedTuple):
    """The part of a table's ids that miss at each capacity, from one row up. It is straight between these points."""

    rows: Floats
    rates: Floats

    def at(self, rows: float) -> float:
        return float(np.interp(rows, self.rows, self.rates))


class _Growth(NamedTuple):
    """From one corner of the convex hull of a table's curve to the next. `gain` is the misses saved for each byte."""

    gain: float
    table: int
    stop: int


def size_tables(
    tables: Iterable[Table],
    profile: Profile | FilePath,
    *,
    miss_rate: float | None = None,
    memory: int | str | None = None,
    optimizer: Optimizer | str = Optimizer.ROWWISE_ADAGRAD,
    batch_size: int = DEFAULT_BATCH_SIZE,
) -> list[Table]:
    """Returns the tables in their order, with a new capacity for each that has raw ids.

    A miss is a lookup of an id that has no row, the first lookup of each id included. The rates are predicted for
    a full table that admits every id and evicts the least recently used.
    Beyond the ids of the sample they are extrapolated.

    Args:
        profile: Of samples of the raw ids, in the order of training.
        miss_rate: Each table gets the fewest rows with which at most this part of its ids miss.
        memory: Or else all the tables together, ordinary ones too, take at most this much for weights, optimizer state
            and maps of ids, and miss least within that.
        optimizer: Of the tables that have none of their own.
        batch_size: Weighs tables that have `batch_sizes` of their own against the others.

    Raises:
        Infeasible: No capacities reach this miss rate, or fit in this memory.
    """
    given = listed("tables", tables, MAX_TABLES)
    by_name = {table.name: table for table in sorted_tables(given)}
    if (miss_rate is None) == (memory is None):
        raise InvalidInput("give either miss_rate or memory")
    profile = profile if isinstance(profile, Profile) else Profile.load(profile)
    raw = [table for table in by_name.values() if table.is_raw]
    if not raw:
        raise InvalidInput('no table has ids="raw", and the rows of any other are fixed by its ids')
    curves = [_curve_of(table, profile) for table in raw]
    if memory is None:
        target = number("miss_rate", miss_rate, 0, 1)
        rows = [_rows_for(table, curve, target) for table, curve in zip(raw, curves, strict=True)]
    else:
        kind = choice("optimizer", optimizer, Optimizer)
        fixed = sum(stored_bytes(table, kind) for table in by_name.values() if not table.is_raw)
        row_bytes = [stored_bytes(table, kind) // table.rows for table in raw]
        ids = [table_ids(_profiled(table, profile), batch_size) for table in raw]
        if (room := parse_bytes("memory", memory) - fixed - sum(row_bytes)) < 0:
            least = format_bytes(fixed + sum(row_bytes))
            raise Infeasible(f"memory is too small: the tables take {least} with one row for each that has raw ids")
        rows = _fewest_misses(curves, ids, row_bytes, room)
    by_name |= {table.name: replace(table, rows=count) for table, count in zip(raw, rows, strict=True)}
    return [by_name[table.name] for table in given]


def predicted_miss_rate(table: Table, profile: Profile) -> float:
    """The part of the ids of a full table of raw ids that find no row."""
    return _curve_of(table, profile).at(table.rows)


def stored_bytes(table: Table, optimizer: Optimizer) -> int:
    """A whole table's weights, optimizer state and map of ids."""
    return table.rows * stored_bytes_per_row(table, table.optimizer or optimizer)


def _profiled(table: Table, profile: Profile) -> Table:
    return profile.by_name[table.name].at_capacity_of(table).applied_to(table)


def _curve_of(table: Table, profile: Profile) -> _Curve:
    measured = profile.by_name.get(table.name)
    if measured is None or measured.rows != RAW_ROWS or not measured.miss_curves:
        raise InvalidInput(f"the profile has no miss-rate curve of the raw ids of table {table.name!r}")
    [curve] = measured.miss_curves
    rows = np.array([1, *(size for size in curve.cache_rows if 1 < size < _MOST_ROWS), _MOST_ROWS], np.float64)
    return _Curve(rows, np.interp(rows, curve.cache_rows, curve.miss_rates))


def _rows_for(table: Table, curve: _Curve, target: float) -> int:
    if curve.rates[-1] > target:
        raise Infeasible(
            f"table {table.name!r} misses {curve.rates[-1]:.2%} of its ids at any capacity, as new ones keep coming"
        )
    last = int(np.argmax(curve.rates <= target))
    piece = [last, max(last - 1, 0)]
    return math.ceil(np.interp(target, curve.rates[piece], curve.rows[piece])) if last else 1


def _fewest_misses(curves: Sequence[_Curve], ids: Sequence[float], row_bytes: Sequence[int], room: int) -> list[int]:
    """The linear program over the curves' convex hulls is a fractional knapsack: the best growth comes first.

    Its one fractional growth may end before a cliff, where a hull promises what the curve does not keep. So that growth
    is also left out in favour of later ones, and the better result is taken.
    """
    growths = sorted(
        (
            _Growth(ids[table] * (curve.at(start) - curve.at(stop)) / (stop - start) / row_bytes[table], table, stop)
            for table, curve in enumerate(curves)
            for start, stop in pairwise(_hull(curve))
        ),
        key=lambda growth: (-growth.gain, growth.stop),
    )
    rows, stopped, results = [1] * len(curves), set(), []
    for gain, table, stop in growths:
        if gain <= 0 or table in stopped:
            continue
        if (stop - rows[table]) * row_bytes[table] <= room:
            room, rows[table] = room - (stop - rows[table]) * row_bytes[table], stop
        else:
            stopped.add(table)
            results.append([count + room // row_bytes[table] * (each == table) for each, count in enumerate(rows)])

    def misses(counts: list[int]) -> float:
        return sum(weight * curve.at(count) for weight, curve, count in zip(ids, curves, counts, strict=True))

    return min([*results, rows], key=misses)


def _hull(curve: _Curve) -> list[int]:
    """The capacities at the corners of a curve's lower convex hull."""
    corners: list[tuple[float, float]] = []
    for rows, rate in zip(curve.rows.tolist(), curve.rates.tolist(), strict=True):
        while len(corners) > 1:
            (first, high), (middle, between) = corners[-2:]
            if (between - high) * (rows - first) < (rate - high) * (middle - first):
                break
            corners.pop()
        corners.append((rows, rate))
    return [int(rows) for rows, _ in corners]
