"""Lists the ids of a batch that have no row, in an order that does not depend on the batch's."""

import numpy as np

from optplan.models.common.arrays import Ints
from optplan.runtime.comm.compiled import compiled, distinct
from optplan.runtime.comm.hashing import mixed


@compiled
def newcomers(ids: Ints, absent: Ints) -> tuple[Ints, Ints]:
    """The distinct ones of the `absent` ids by their hashes, and the place of each among those."""
    new, places = distinct(ids[absent])
    order, ranks = _by_hash(new), np.empty(len(new), np.int64)
    for rank in range(len(order)):
        ranks[order[rank]] = rank
    return new[order], ranks[places]


@compiled
def _by_hash(ids: Ints) -> Ints:
    """Hashes are uniform, so a counting sort by their high bits leaves an insertion sort next to nothing."""
    hashes, bins, size = np.empty(len(ids), np.uint64), np.empty(len(ids), np.uint64), 2 * len(ids)
    for index in range(len(ids)):
        # The halves change places, since the ids of one holder have their high bits in common.
        hashes[index] = mixed(ids[index]) << np.uint64(32) | mixed(ids[index]) >> np.uint64(32)
        bins[index] = (hashes[index] >> np.uint64(32)) * np.uint64(size) >> np.uint64(32)
    cursors, order, start = np.zeros(size, np.int32), np.empty(len(ids), np.int64), 0
    for index in range(len(ids)):
        cursors[bins[index]] += 1
    for each in range(size):
        cursors[each], start = start, start + cursors[each]
    for index in range(len(ids)):
        order[cursors[bins[index]]] = index
        cursors[bins[index]] += 1
    for end in range(1, len(ids)):
        index, place = order[end], end
        while place and hashes[order[place - 1]] > hashes[index]:
            order[place], place = order[place - 1], place - 1
        order[place] = index
    return order
