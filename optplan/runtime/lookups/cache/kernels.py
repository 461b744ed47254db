"""The cache's compiled loops."""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from optplan.models.common.arrays import Ints
from optplan.runtime.comm.compiled import AHEAD, NOWHERE, address_of, compiled, hash_of, touch_row_soon, touch_soon

Bytes = NDArray[np.uint8]


@intrinsic
def _copy_bytes(_: Any, target: Any, source: Any, count: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, arguments: Any) -> None:
        addresses = (builder.inttoptr(address, cgutils.voidptr_t) for address in arguments[:2])
        cgutils.raw_memcpy(builder, *addresses, arguments[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit


@compiled
def spread(slots: Ints, places: NDArray[np.int32], ids: NDArray[Any]) -> None:
    """Writes into `ids` the cache slot of each id, from the places that `distinct` found."""
    for index in range(len(places)):
        ids[index] = slots[places[index]]


@compiled
def _sets_of(rows: Ints, sets: int) -> Ints:
    """Each run of `sets` rows covers every set once, so a full-size cache never conflicts. Its start is hashed, so
    ids with a common stride do not either."""
    chosen = np.empty(len(rows), np.int64)
    for index in range(len(rows)):
        run = np.int64(np.uint64(rows[index]) // np.uint64(sets))
        shifted = rows[index] - run * sets + (hash_of(hash_of(run) ^ run) * sets >> 32)
        chosen[index] = shifted - sets * (shifted >= sets)
    return chosen


@compiled
def claim(rows: Ints, last_used: NDArray[np.uint32], pins: Bytes, now: int) -> Ints:
    """Pins and returns the least recently used free slot in each row's set, or `NOWHERE` if it has none.

    The last batch's slots count as pinned, as they are during a prefetch, so the same rows miss with and without one.
    """
    slots, ways = _sets_of(rows, len(last_used)), last_used.shape[1]
    for index in range(len(rows)):
        coming = slots[min(index + AHEAD, len(rows) - 1)]
        touch_row_soon(last_used, coming)
        touch_row_soon(pins, coming)
        home, oldest = slots[index], 0
        for way in range(ways):
            age = (now - last_used[home, way]) & 0xFFFFFFFF
            oldest = max(oldest, (age << 8 | way) * ((pins[home, way] == 0) & (age > 1)))
        if oldest:
            pins[home, oldest & 255] = 1
        slots[index] = home * ways + (oldest & 255) if oldest else NOWHERE
    return slots


@compiled
def look_up(index: NDArray[Any], has_page: NDArray[np.bool_], rows_per_page: int, rows: Ints) -> Ints:
    """The entry of each row, or `NOWHERE`. `index` counts from 1, and its missing pages must not be read."""
    entries = np.empty(len(rows), np.int64)
    for place in range(len(rows)):
        touch_soon(address_of(index, rows[min(place + 2 * AHEAD, len(rows) - 1)]))
        row = rows[place]
        entries[place] = np.int64(index[row]) - 1 if has_page[np.uint64(row) // np.uint64(rows_per_page)] else NOWHERE
    return entries


@compiled
def transfer(entries: Bytes, positions: Ints, arrays: tuple[Bytes, ...], slots: Ints, to_entries: bool) -> None:
    """Copies between entries and the rows of `arrays`. An entry is one row of each array, end to end."""
    for index in range(len(positions)):
        coming = min(index + AHEAD, len(positions) - 1)
        touch_row_soon(entries, positions[coming])
        part = address_of(entries, positions[index])
        for array in arrays:
            touch_row_soon(array, slots[coming])
            row = address_of(array, slots[index])
            _copy_bytes(part if to_entries else row, row if to_entries else part, array.shape[1])
            part += array.shape[1]
