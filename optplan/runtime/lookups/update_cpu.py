"""The optimizers as one compiled loop, for what FBGEMM's CPU kernels lack or do slowly.

Rows are reached by their addresses, since an array would cost a count of references for each row.
"""

import numpy as np
from numba import carray

from optplan.models.common.arrays import Ints
from optplan.models.common.compiling import cached_njit
from optplan.runtime.comm.compiled import (
    AHEAD,
    compiled,
    distinct,
    floats_at,
    from_half,
    halves_at,
    inlined,
    to_half,
    touch_bytes_soon,
)

SGD, ADAGRAD, ROWWISE_ADAGRAD, ADAM = range(4)
NO_WEIGHTS = np.empty(0, np.float32)


@compiled
def group_by_row(
    ids: np.ndarray, offsets: np.ndarray, weights: np.ndarray, bags: int, first_column: int, width: int, stride: int
) -> tuple[Ints, Ints, Ints, np.ndarray]:
    """Lists the distinct rows among one table's ids and, for each, where its bags' gradients start and their weights.

    The second result has the start of each row's entries in the last two. `weights` is empty for an unweighted table.
    """
    first = offsets[0]
    rows, places = distinct(ids[first : offsets[-1]])
    starts = np.zeros(len(rows) + 2, np.int64)
    for place in places:
        starts[place + 2] += 1
    starts = np.cumsum(starts)
    sources, factors = np.empty(len(places), np.int64), np.ones(len(places), np.float32)
    for feature in range((len(offsets) - 1) // bags):
        for bag in range(bags):
            for index in range(offsets[feature * bags + bag], offsets[feature * bags + bag + 1]):
                entry = starts[places[index - first] + 1]
                starts[places[index - first] + 1] += 1
                sources[entry] = bag * stride + first_column + feature * width
                if len(weights):
                    factors[entry] = weights[index]
    return rows, starts, sources, factors


@compiled
def sum_entries(entries: tuple[Ints, Ints, Ints, np.ndarray], gradient: np.ndarray, width: int) -> np.ndarray:
    """The gradient of each row of `entries`, which are as `group_by_row` gives them."""
    rows, starts, sources, factors = entries
    totals, address = np.empty((len(rows), width), np.float32), np.int64(gradient.ctypes.data)
    for index in range(len(rows)):
        total = np.int64(totals.ctypes.data) + 4 * width * index
        for entry in range(starts[index], starts[index + 1]):
            _add_row(total, address + 4 * sources[entry], factors[entry], width, entry == starts[index])
    return totals


@compiled
def table_gradients(
    totals: np.ndarray, features: Ints, ids: np.ndarray, offsets: np.ndarray, weights: np.ndarray, gradient: np.ndarray
) -> None:
    """Fills a flat buffer with the gradients of whole tables. `features` has their starts, ends and widths there."""
    column, bags, stride, cleared = np.int64(gradient.ctypes.data), len(gradient), gradient.strides[0], 0
    for feature, (start, stop, width) in enumerate(features):
        totals[cleared:stop], cleared = 0, stop  # table by table, so that each is still in the cache
        table = np.int64(totals.ctypes.data) + 4 * start
        for bag in range(bags):
            touch_bytes_soon(column + (bag + AHEAD) * stride, 4 * width)
            for index in range(offsets[feature * bags + bag], offsets[feature * bags + bag + 1]):
                weight = weights[index] if len(weights) else np.float32(1)
                _add_row(table + 4 * width * ids[index], column + bag * stride, weight, width, False)
        column += 4 * width


@compiled
def step_tables(
    tables: Ints,
    first_features: Ints,
    ids: np.ndarray,
    offsets: np.ndarray,
    weights: np.ndarray,
    gradient: np.ndarray,
    kind: int,
    constants: np.ndarray,
) -> None:
    """Takes one step on the rows that were looked up. Each of the `tables` is as `step_rows` takes it."""
    (bags, stride), column = gradient.shape, 0
    for number, table in enumerate(tables):
        first, last, width = first_features[number], first_features[number + 1], table[0]
        entries = group_by_row(ids, offsets[first * bags : last * bags + 1], weights, bags, column, width, stride)
        step_rows(table, entries, np.int64(gradient.ctypes.data), kind, constants)
        column += (last - first) * width


@compiled
def step_rows(
    table: Ints, entries: tuple[Ints, Ints, Ints, np.ndarray], gradient: int, kind: int, constants: np.ndarray
) -> None:
    """Takes one step on each row of `entries`, which are as `group_by_row` gives them.

    Args:
        table: Its padded and true widths, the bytes of a weight, the addresses of the weights and of two states, and
            the seed for rounding.
    """
    width, true_width, itemsize, weights, firsts, seconds, key = table
    rows, starts, sources, factors = entries
    rate, decay, penalty, eps, mean_rate, square_rate, mean_bias, square_bias = constants
    scratch, state_width = np.empty(width, np.float32), 0 if kind == SGD else 1 if kind == ROWWISE_ADAGRAD else width
    sums = np.int64(scratch.ctypes.data)
    total = carray(floats_at(sums), width)
    for index in range(len(rows)):
        row, later = rows[index], min(index + AHEAD, len(rows) - 1)
        if rows[later] - row != AHEAD:  # the processor follows consecutive rows by itself
            touch_bytes_soon(weights + itemsize * width * rows[later], itemsize * width)
            touch_bytes_soon(gradient + 4 * sources[starts[later]], 4 * width)
            if kind != SGD:
                touch_bytes_soon(firsts + 4 * state_width * rows[later], 4 * state_width)
            if kind == ADAM:
                touch_bytes_soon(seconds + 4 * width * rows[later], 4 * width)
        for entry in range(starts[index], starts[index + 1]):
            _add_row(sums, gradient + 4 * sources[entry], factors[entry], width, entry == starts[index])
        full, half = floats_at(weights + 4 * width * row), halves_at(weights + 2 * width * row)
        first, second = floats_at(firsts + 4 * state_width * row), floats_at(seconds + 4 * width * row)
        if penalty:
            for column in range(width):
                total[column] += penalty * (full[column] if itemsize == 4 else from_half(half[column]))
        if kind == ADAGRAD:
            for column in range(width):
                first[column] += total[column] * total[column]
                total[column] /= np.sqrt(first[column]) + eps
        elif kind == ROWWISE_ADAGRAD:
            first[0] += _sum_of_squares(total) / np.float32(true_width)
            factor = np.float32(1) / (np.sqrt(first[0]) + eps)
            for column in range(width):
                total[column] *= factor
        elif kind == ADAM:
            for column in range(width):
                first[column] += mean_rate * (total[column] - first[column])
                second[column] += square_rate * (total[column] * total[column] - second[column])
                total[column] = first[column] / (mean_bias * (np.sqrt(second[column] / square_bias) + eps))
        if itemsize == 4:
            for column in range(width):
                full[column] = decay * full[column] - rate * total[column]
        else:
            for column in range(width):
                total[column] = decay * from_half(half[column]) - rate * total[column]
            for column in range(width):  # noise follows a row's place in the batch, since a cache renumbers the rows
                half[column] = _round_at_random(total[column], key + index * width + column)
    scratch[0] = 0  # keeps it alive, since only its address is used above


@inlined
def _add_row(target: int, source: int, factor: np.float32, width: int, overwrites: bool) -> None:
    written, read = floats_at(target), floats_at(source)
    if overwrites:
        for column in range(width):
            written[column] = factor * read[column]
    else:
        for column in range(width):
            written[column] += factor * read[column]


@cached_njit(nogil=True, fastmath={"reassoc"})
def _sum_of_squares(values: np.ndarray) -> np.float32:
    total = np.float32(0)
    for index in range(len(values)):
        total += values[index] * values[index]
    return total


@inlined
def _round_at_random(value: np.float32, counter: int) -> np.uint16:
    """Rounds to one of the two nearest FP16 numbers, with the chances that keep the mean. The noise is MurmurHash3."""
    bits = np.uint32(counter)
    bits = np.uint32(np.uint32(bits ^ bits >> 16) * 0x85EBCA6B)
    bits = np.uint32(np.uint32(bits ^ bits >> 13) * 0xC2B2AE35)
    power = np.uint32(np.float32(value).view(np.uint32) & 0x7F800000).view(np.float32)
    spacing = min(max(power, np.float32(2.0**-14)), np.float32(2**15)) * np.float32(2.0**-10)
    below = np.floor(value / spacing)
    is_up = np.float32(np.int32(bits >> 8)) * np.float32(2.0**-24) < value / spacing - below
    return to_half((below + np.float32(is_up)) * spacing)
