"""Lists the ids of a batch that have no row, in an order that does not depend on the batch's."""

import numpy as np
from numpy.typing import NDArray

from optplan.models.common.arrays import Ints
from optplan.runtime.comm.compiled import compiled
from optplan.runtime.comm.hashing import mixed


@compiled
def newcomers(ids: Ints, absent: Ints) -> tuple[Ints, Ints]:
    """The distinct ones of the `absent` ids by their hashes, and the place of each among those.

    A hash table that is probed from the hashes' high bits, and never wraps, leaves an insertion sort next to nothing.
    """
    size, count = 3 * len(absent), np.uint32(0)
    table, found = np.zeros(size + len(absent), np.uint32), np.empty(len(absent), np.uint32)
    hashes, new = np.empty(len(absent) + 1, np.uint64), np.empty(len(absent) + 1, np.int64)
    for index in range(len(absent)):
        # The halves change places, since the ids of one holder have their high bits in common.
        each = ids[np.uint64(absent[index])]
        hashed = hashes[0] = mixed(each) << np.uint64(32) | mixed(each) >> np.uint64(32)  # an empty entry matches
        entry = (hashed >> np.uint64(32)) * np.uint64(size) >> np.uint64(32)
        while hashes[table[entry]] != hashed:
            entry += np.uint64(1)
        is_new = np.uint32(table[entry] == 0)
        count = np.uint32(count + is_new)
        found[index] = table[entry] = number = np.uint32(table[entry] + is_new * count)
        hashes[number], new[number] = hashed, each
    order, ranks = _in_order(table, hashes, count), np.empty(count + 1, np.int64)
    for rank in range(count):
        ranks[order[rank]] = rank
    return new[order], ranks[found]


@compiled
def _in_order(table: NDArray[np.uint32], hashes: NDArray[np.uint64], count: np.uint32) -> NDArray[np.uint32]:
    """Gathers the table's entries at its start, and sorts them."""
    filled = np.uint64(0)
    for entry in range(len(table)):
        number = table[filled] = table[entry]
        filled += np.uint64(number > 0)
    for end in range(1, count):
        number, place = table[end], np.uint64(end)
        while place and hashes[table[place - np.uint64(1)]] > hashes[number]:
            table[place], place = table[place - np.uint64(1)], place - np.uint64(1)
        table[place] = number
    return table[:count]
