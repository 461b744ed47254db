"""A slot's heat is one number: the forwards that have used its id, above the time of the last. A vacant slot has 0.

A time is the table's count of steps, above that of the forwards since the last step.
"""

import numpy as np

from optplan.models.common.arrays import Ints
from optplan.runtime.comm.compiled import address_of, compiled, touch_soon
from optplan.runtime.lookups.id_map import FAR_AHEAD, Buckets, insert_ids, likely_slots, remove_ids, search

STEP = 2**12
USE = 2**44
MOST_USES = 2**19 - 1
BY_TIME, BY_USES = USE - 1, 2**63 - 1
"""The part of a heat that a policy compares."""


@compiled
def find_and_warm(buckets: Buckets, records: Ints, ids: Ints, now: int) -> tuple[Ints, Ints]:
    """The slot of each id in a map whose one note is the heat, and where in `ids` those without one are.

    It counts one use of each id, however often that is listed.
    """
    slots, first, last = likely_slots(buckets, ids), address_of(records, 0), np.uint64(len(records) - 1)
    absent, count = np.empty(len(ids), np.int64), np.uint64(0)
    for index in range(len(ids)):
        touch_soon(first + records.strides[0] * slots[index + FAR_AHEAD])
        row, wanted = min(np.uint64(slots[index]), last), ids[index]
        records[last, 0] = wanted  # as in the map's own search
        if records[row, 0] != wanted:
            slots[index] = search(buckets, records, wanted)
            row = min(np.uint64(slots[index]), last)
        heat = records[row, 1]
        records[row, 1] = (heat & ~BY_TIME) + USE * ((heat & BY_TIME != now) & (heat < MOST_USES * USE)) + now
        absent[count] = index
        count += np.uint64(row == last)
    return slots[: len(ids)], absent[:count]


@compiled
def replace_ids(buckets: Buckets, records: Ints, ids: Ints, slots: Ints, heat: int) -> int:
    """Gives these slots of such a map to new ids with one heat, and returns how many of them were in use."""
    old_ids, in_use, count = np.empty(len(slots), np.int64), np.empty(len(slots), np.int64), 0
    for slot in slots:
        old_ids[count], in_use[count] = records[slot, 0], slot
        count += records[slot, 1] > 0
        records[slot, 1] = heat
    remove_ids(buckets, old_ids[:count], in_use)
    insert_ids(buckets, records, ids, slots)
    return count
