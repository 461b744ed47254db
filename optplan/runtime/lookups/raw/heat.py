"""A slot's heat is one number: the forwards that have used its id, above the time of the last. A vacant slot has 0.

A time is the table's count of steps, above that of the forwards since the last step.
"""

import numpy as np

from optplan.models.common.arrays import Ints
from optplan.runtime.comm.compiled import FAR_AHEAD, address_of, compiled, longs_at, touch_later
from optplan.runtime.lookups.id_map import Buckets, insert_ids, likely_slots, remove_ids, search

STEP = 2**12
USE = 2**44
MOST_USES = 2**19 - 1
BY_TIME, BY_USES = USE - 1, 2**63 - 1
"""The part of a heat that a policy compares."""

_RECORD_BYTES = 16


@compiled
def find_and_warm(buckets: Buckets, records: Ints, ids: Ints, now: int) -> tuple[Ints, Ints]:
    """The slot of each id in a map whose one note is the heat, and where in `ids` those without one are.

    It counts one use of each id, however often that is listed.
    """
    slots, first, absent = likely_slots(buckets, ids), address_of(records, 1), np.empty(len(ids), np.int64)
    ahead, no_slot, count = slots[FAR_AHEAD:], longs_at(first - _RECORD_BYTES), np.uint64(0)
    time, hottest = np.uint64(now), np.uint64(MOST_USES * USE + now)
    for index in range(len(ids)):
        touch_later(first + _RECORD_BYTES * ahead[index])
        slot = slots[index]
        wanted = no_slot[0] = ids[index]  # as in the map's own search
        if longs_at(first + _RECORD_BYTES * slot)[0] != wanted:
            slot = slots[index] = search(buckets, records, wanted)
        record = longs_at(first + _RECORD_BYTES * slot)
        # Any time but this one leaves some bit set, which carries into the uses.
        uses = ((np.uint64(record[1]) ^ time) + np.uint64(BY_TIME)) & ~np.uint64(BY_TIME)
        record[1], absent[count] = min(uses | time, hottest), index
        count += np.uint64(slot < 0)
    return slots[: len(ids)], absent[:count]


@compiled
def replace_ids(buckets: Buckets, records: Ints, ids: Ints, slots: Ints, heat: int) -> int:
    """Gives these slots of such a map to new ids with one heat, and returns how many of them were in use."""
    old_ids, in_use, count = np.empty(len(slots), np.int64), np.empty(len(slots), np.int64), 0
    for slot in slots:
        old_ids[count], in_use[count] = records[slot + 1, 0], slot
        count += records[slot + 1, 1] > 0
        records[slot + 1, 1] = heat
    remove_ids(buckets, old_ids[:count], in_use)
    insert_ids(buckets, records, ids, slots)
    return count
