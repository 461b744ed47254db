"""The cache's compiled loops. They release the GIL, so that a prefetch runs beside the step.

Every loop jumps about a large array, and so asks the processor for the memory that it needs a few turns later.
"""

from typing import Any

import numpy as np
from llvmlite import ir  # type: ignore[import-untyped]
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from optplan.models.common.arrays import Ints

Bytes = NDArray[np.uint8]

NOWHERE = -1

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
_LINE_BYTES = 64
_AHEAD = 12
_MOST_BYTES_AHEAD = 1024  # the processor follows a longer row by itself

_compiled = njit(cache=True, nogil=True, error_model="numpy")


@intrinsic
def _touch_soon(_: Any, address: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, arguments: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = builder.module.declare_intrinsic("llvm.prefetch", [cgutils.voidptr_t], kind)
        for_reading, keep_close, is_data = (cgutils.int32_t(flag) for flag in (0, 3, 1))
        builder.call(function, [builder.inttoptr(arguments[0], cgutils.voidptr_t), for_reading, keep_close, is_data])

    return types.void(types.int64), emit


@intrinsic
def _copy_bytes(_: Any, target: Any, source: Any, count: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, arguments: Any) -> None:
        addresses = (builder.inttoptr(address, cgutils.voidptr_t) for address in arguments[:2])
        cgutils.raw_memcpy(builder, *addresses, arguments[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit


@_compiled
def _address(array: NDArray[Any], row: int) -> int:
    return np.int64(array.ctypes.data) + row * array.strides[0]  # type: ignore[return-value]


@_compiled
def _touch_row_soon(array: NDArray[Any], row: int) -> None:
    start = _address(array, row)
    for address in range(start & -_LINE_BYTES, start + min(array.strides[0], _MOST_BYTES_AHEAD), _LINE_BYTES):
        _touch_soon(address)


@_compiled
def _hash(value: int) -> int:
    """Returns a Fibonacci hash of 32 bits."""
    return np.int64(np.uint64(value) * _GOLDEN_RATIO >> np.uint64(32))  # type: ignore[return-value]


@_compiled
def distinct(ids: NDArray[Any]) -> tuple[Ints, NDArray[np.int32]]:
    """The distinct ids in order of first use, and the place of each id among them."""
    size = 16
    while size < 2 * len(ids):
        size *= 2
    buckets = np.full(size, NOWHERE, np.int32)
    rows, places = np.empty(len(ids), np.int64), np.empty(len(ids), np.int32)
    count = 0
    for index in range(len(ids)):
        row = ids[index]
        bucket = _hash(row) * size >> 32
        while buckets[bucket] != NOWHERE and rows[buckets[bucket]] != row:
            bucket = (bucket + 1) & (size - 1)
        if buckets[bucket] == NOWHERE:
            buckets[bucket], rows[count] = count, row
            count += 1
        places[index] = buckets[bucket]
    return rows[:count], places


@_compiled
def spread(slots: Ints, places: NDArray[np.int32], ids: NDArray[Any]) -> None:
    """Writes into `ids` the cache slot of each id, from the places that `distinct` found."""
    for index in range(len(places)):
        ids[index] = slots[places[index]]


@_compiled
def _sets_of(rows: Ints, sets: int) -> Ints:
    """Each run of `sets` rows covers every set once, so a full-size cache never conflicts. Its start is hashed, so
    ids with a common stride do not either."""
    chosen = np.empty(len(rows), np.int64)
    for index in range(len(rows)):
        run = np.int64(np.uint64(rows[index]) // np.uint64(sets))
        shifted = rows[index] - run * sets + (_hash(_hash(run) ^ run) * sets >> 32)
        chosen[index] = shifted - sets * (shifted >= sets)
    return chosen


@_compiled
def find(rows: Ints, tags: Ints) -> Ints:
    """The slot of each row, or `NOWHERE`. `tags` has the row in each way of each set."""
    slots, ways = _sets_of(rows, len(tags)), tags.shape[1]
    for index in range(len(rows)):
        _touch_row_soon(tags, slots[min(index + _AHEAD, len(rows) - 1)])
        home, row, found = slots[index], rows[index], 0
        for way in range(ways):
            found += (way + 1) * (tags[home, way] == row)
        slots[index] = home * ways + found - 1 if found else NOWHERE
    return slots


@_compiled
def claim(rows: Ints, last_used: NDArray[np.uint32], pins: Bytes, now: int) -> Ints:
    """Pins and returns the least recently used free slot in each row's set, or `NOWHERE` if it has none.

    The last batch's slots count as pinned, as they are during a prefetch, so the same rows miss with and without one.
    """
    slots, ways = _sets_of(rows, len(last_used)), last_used.shape[1]
    for index in range(len(rows)):
        coming = slots[min(index + _AHEAD, len(rows) - 1)]
        _touch_row_soon(last_used, coming)
        _touch_row_soon(pins, coming)
        home, oldest = slots[index], 0
        for way in range(ways):
            age = (now - last_used[home, way]) & 0xFFFFFFFF
            oldest = max(oldest, (age << 8 | way) * ((pins[home, way] == 0) & (age > 1)))
        if oldest:
            pins[home, oldest & 255] = 1
        slots[index] = home * ways + (oldest & 255) if oldest else NOWHERE
    return slots


@_compiled
def look_up(index: NDArray[Any], has_page: NDArray[np.bool_], rows_per_page: int, rows: Ints) -> Ints:
    """The entry of each row, or `NOWHERE`. `index` counts from 1, and its missing pages must not be read."""
    entries = np.empty(len(rows), np.int64)
    for place in range(len(rows)):
        _touch_soon(_address(index, rows[min(place + 2 * _AHEAD, len(rows) - 1)]))
        row = rows[place]
        entries[place] = np.int64(index[row]) - 1 if has_page[np.uint64(row) // np.uint64(rows_per_page)] else NOWHERE
    return entries


@_compiled
def transfer(entries: Bytes, positions: Ints, arrays: tuple[Bytes, ...], slots: Ints, to_entries: bool) -> None:
    """Copies between entries and the rows of `arrays`. An entry is one row of each array, end to end."""
    for index in range(len(positions)):
        coming = min(index + _AHEAD, len(positions) - 1)
        _touch_row_soon(entries, positions[coming])
        part = _address(entries, positions[index])
        for array in arrays:
            _touch_row_soon(array, slots[coming])
            row = _address(array, slots[index])
            _copy_bytes(part if to_entries else row, row if to_entries else part, array.shape[1])
            part += array.shape[1]
