"""The optimizers as one compiled loop, for what FBGEMM's CPU kernels lack or do slowly."""

import numpy as np

from optplan.models.common.arrays import Ints
from optplan.models.common.compiling import cached_njit
from optplan.runtime.comm.compiled import AHEAD, compiled, distinct, from_half, to_half, touch_row_soon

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
    totals = np.empty((len(rows), width), np.float32)
    for index in range(len(rows)):
        _sum_row(totals[index], starts[index], starts[index + 1], sources, factors, gradient)
    return totals


@compiled
def add_to_tables(
    totals: np.ndarray, features: Ints, ids: np.ndarray, offsets: np.ndarray, weights: np.ndarray, gradient: np.ndarray
) -> None:
    """Adds the gradient of each bag to its rows in a flat buffer. `features` has their starts there and widths."""
    first_column = 0
    for feature, (start, width) in enumerate(features):
        for bag in range(len(gradient)):
            source, place = gradient[bag, first_column : first_column + width], feature * len(gradient) + bag
            for index in range(offsets[place], offsets[place + 1]):
                first, weight = np.uint64(start + ids[index] * width), weights[index] if len(weights) else np.float32(1)
                for column in range(np.uint64(width)):
                    totals[first + column] += weight * source[column]
        first_column += width


@compiled
def step_rows(
    values: tuple[np.ndarray, ...],
    entries: tuple[Ints, Ints, Ints, np.ndarray],
    gradient: np.ndarray,
    kind: int,
    constants: np.ndarray,
    key: int,
) -> None:
    """Takes one step on each row of `entries`, which are as `group_by_row` gives them.

    `values` are the FP32 weights, the FP16 weights as bits, and two states. Those that do not exist have no rows.
    """
    full, half, first, second = values
    rows, starts, sources, factors = entries
    rate, decay, penalty, eps, true_width, mean_rate, square_rate, mean_bias, square_bias = constants
    width = max(full.shape[1], half.shape[1])
    total, widened = np.empty(width, np.float32), np.empty(width, np.float32)
    for index in range(len(rows)):
        row, coming = np.uint64(rows[index]), rows[min(index + AHEAD // 2, len(rows) - 1)]
        if coming - rows[index] != AHEAD // 2:  # the processor follows consecutive rows by itself
            touch_row_soon(full, coming)
            touch_row_soon(half, coming)
            touch_row_soon(first, coming)
            touch_row_soon(second, coming)
        _sum_row(total, starts[index], starts[index + 1], sources, factors, gradient)
        if penalty:
            for column in range(width):
                total[column] += penalty * (full[row, column] if len(full) else from_half(half[row, column]))
        if kind == ADAGRAD:
            for column in range(width):
                first[row, column] += total[column] * total[column]
                total[column] /= np.sqrt(first[row, column]) + eps
        elif kind == ROWWISE_ADAGRAD:
            first[row, 0] += _sum_of_squares(total) / true_width
            factor = np.float32(1) / (np.sqrt(first[row, 0]) + eps)
            for column in range(width):
                total[column] *= factor
        elif kind == ADAM:
            for column in range(width):
                first[row, column] += mean_rate * (total[column] - first[row, column])
                second[row, column] += square_rate * (total[column] * total[column] - second[row, column])
                total[column] = first[row, column] / (mean_bias * (np.sqrt(second[row, column] / square_bias) + eps))
        if len(full):
            for column in range(width):
                full[row, column] = decay * full[row, column] - rate * total[column]
        else:
            for column in range(width):
                widened[column] = decay * from_half(half[row, column]) - rate * total[column]
            for column in range(width):  # noise follows a row's place in the batch, since a cache renumbers the rows
                half[row, column] = _round_at_random(widened[column], key + index * width + column)


@cached_njit(nogil=True, inline="always")
def _sum_row(
    total: np.ndarray, start: int, stop: int, sources: Ints, factors: np.ndarray, gradient: np.ndarray
) -> None:
    source, factor = np.uint64(sources[start]), factors[start]
    for column in range(len(total)):
        total[column] = factor * gradient[source + np.uint64(column)]
    for entry in range(start + 1, stop):
        source, factor = np.uint64(sources[entry]), factors[entry]
        for column in range(len(total)):
            total[column] += factor * gradient[source + np.uint64(column)]


@cached_njit(nogil=True, fastmath={"reassoc"})
def _sum_of_squares(values: np.ndarray) -> np.float32:
    total = np.float32(0)
    for index in range(len(values)):
        total += values[index] * values[index]
    return total


@compiled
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
