"""Finds the slot that holds an id. Raw ids and the row cache both use it, each with its own choice of slots."""

from typing import Any

import numpy as np
from llvmlite import ir  # type: ignore[import-untyped]
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from optplan.models.common.arrays import Ints
from optplan.runtime.comm.compiled import FAR_AHEAD, NOWHERE, address_of, compiled, ints_at, longs_at, touch_later
from optplan.runtime.comm.hashing import mixed

Buckets = NDArray[np.int32]
"""A bucket is a line of the processor's cache, with seven entries.

Its first half has their tags, which are odd parts of their ids' hashes. Its second half has their slots plus one, and
then minus the number of ids that found it full and went on to the next. All else is zero.
"""

_NONE = 7  # the place after the entries
_SLOTS, _PASSED, _SLOTS_PER_BUCKET, _LINE_BYTES = 8, 15, 3, 64


class IdMap:
    """A hash table in which nearly every search reads one bucket, with no branch. Removals never make it slower.

    Attributes:
        records: A row for no slot, and then one for each slot. It has the id, and then as many `notes` as the caller
            wants, which share its line of the cache.
    """

    def __init__(self, slots: int, notes: int = 0) -> None:
        self.records, count = _zeros((slots + 1) * (1 + notes)).reshape(slots + 1, -1), slots // _SLOTS_PER_BUCKET + 1
        self.buckets = _zeros(count * _LINE_BYTES // 8).view(np.int32).reshape(count, -1)

    def __len__(self) -> int:
        return len(self.records) - 1

    @property
    def ids(self) -> Ints:
        """The id in each slot. It means nothing for a vacant one."""
        return self.records[1:, 0]

    def find(self, ids: Ints) -> Ints:
        """The slot of each id, or `NOWHERE`."""
        return _find(self.buckets, self.records, ids)

    def insert(self, ids: Ints, slots: Ints) -> None:
        """Puts distinct ids that it lacks into vacant slots."""
        insert_ids(self.buckets, self.records, ids, slots)

    def remove(self, slots: Ints) -> None:
        """Empties these slots, whether or not they are in use."""
        remove_ids(self.buckets, self.ids[slots], slots)

    def clear(self) -> None:
        self.buckets.fill(0)

    def slots_in_use(self) -> Ints:
        entries = self.buckets[:, _SLOTS:]
        return np.sort(entries[entries > 0].astype(np.int64) - 1)

    def grown(self, slots: int) -> "IdMap":
        """A copy with this many slots, and without the notes."""
        larger, used = IdMap(slots), self.slots_in_use()
        larger.insert(self.ids[used], used)
        return larger


def _zeros(count: int) -> Ints:
    """They start on a line of the cache. Unlike `np.zeros`, `np.full` asks Linux for huge pages."""
    memory = np.full(count + 7, 0)
    return memory[-memory.ctypes.data % _LINE_BYTES // 8 :][:count]


@intrinsic
def _place_of(_: Any, address: Any, value: Any) -> Any:
    """The first of seven numbers of 32 bits that has a value, or `_NONE`, in one comparison."""

    def emit(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        lanes, byte = ir.VectorType(cgutils.int32_t, 8), ir.IntType(8)
        given = builder.insert_element(lanes(None), arguments[1], cgutils.int32_t(0))
        numbers = builder.load(builder.inttoptr(arguments[0], lanes.as_pointer()), align=4)
        equal = builder.icmp_unsigned("==", numbers, builder.shuffle_vector(given, given, lanes([0] * 8)))
        bits = builder.or_(builder.zext(builder.bitcast(equal, byte), ir.IntType(64)), ir.IntType(64)(1 << _NONE))
        return builder.cttz(bits, cgutils.true_bit)

    return types.uint64(types.int64, types.int32), emit


@compiled
def _homes_and_tags(ids: Ints, buckets: int) -> tuple[NDArray[np.uint32], NDArray[np.int32]]:
    """More homes follow, for a loop to look ahead into."""
    homes, tags = np.empty(len(ids) + FAR_AHEAD, np.uint32), np.empty(len(ids), np.int32)
    for index in range(len(ids)):
        hashed = mixed(ids[index])
        homes[index] = np.uint64(np.uint32(hashed)) * np.uint64(buckets) >> np.uint64(32)
        tags[index] = hashed >> np.uint64(31) | np.uint64(1)
    homes[len(ids) :] = 0
    return homes, tags


@compiled
def _next(bucket: np.uint32, buckets: int) -> np.uint32:
    return np.uint32(bucket + 1 if bucket + 1 < buckets else 0)


@compiled
def likely_slots(buckets: Buckets, ids: Ints) -> Ints:
    """The first pass of a search, which trusts the tags. More slots follow, for the second to look ahead into."""
    (homes, tags), slots = _homes_and_tags(ids, len(buckets)), np.empty(len(ids) + FAR_AHEAD, np.int64)
    lines, ahead, slots[len(ids) :] = address_of(buckets, 0), homes[FAR_AHEAD:], 0
    for index in range(len(ids)):
        touch_later(lines + _LINE_BYTES * ahead[index])
        slot = slots[index] = _slot_in(lines + _LINE_BYTES * homes[index], tags[index])
        if slot < NOWHERE:
            slots[index] = _slot_beyond(lines, len(buckets), homes[index], tags[index])
    return slots


@compiled
def _slot_in(line: int, tag: np.int32) -> int:
    """If the bucket lacks the tag, it is `NOWHERE`, less the number of ids that went on."""
    return ints_at(line + 4 * _SLOTS)[np.int64(_place_of(line, tag))] - 1


@compiled
def _slot_beyond(lines: int, buckets: int, bucket: np.uint32, tag: np.int32) -> int:
    for _ in range(buckets):
        bucket = _next(bucket, buckets)
        slot = _slot_in(lines + _LINE_BYTES * bucket, tag)
        if slot >= NOWHERE:
            return slot
    return NOWHERE


@compiled
def _find(buckets: Buckets, records: Ints, ids: Ints) -> Ints:
    """The second pass checks the ids. Apart, neither pass waits for memory."""
    slots, first, size = likely_slots(buckets, ids), address_of(records, 1), records.strides[0]
    ahead, no_slot = slots[FAR_AHEAD:], longs_at(first - size)
    for index in range(len(ids)):
        touch_later(first + size * ahead[index])
        wanted = no_slot[0] = ids[index]  # so that no branch asks whether it was found, which nothing predicts
        if longs_at(first + size * slots[index])[0] != wanted:
            slots[index] = search(buckets, records, wanted)
    return slots[: len(ids)]


@compiled
def search(buckets: Buckets, records: Ints, wanted: int) -> int:
    """The slow way, for an id that shares its tag with another."""
    bucket = _homes_and_tags(np.full(1, wanted), len(buckets))[0][0]
    for _ in range(len(buckets)):
        for place in range(_SLOTS, _SLOTS + _NONE):
            if buckets[bucket, place] and records[buckets[bucket, place], 0] == wanted:
                return buckets[bucket, place] - 1
        if not buckets[bucket, _PASSED]:
            break
        bucket = _next(bucket, len(buckets))
    return NOWHERE


@compiled
def insert_ids(buckets: Buckets, records: Ints, ids: Ints, slots: Ints) -> None:
    (homes, tags), lines = _homes_and_tags(ids, len(buckets)), address_of(buckets, 0)
    for index in range(len(ids)):
        touch_later(lines + _LINE_BYTES * homes[index + FAR_AHEAD])
        bucket = homes[index]
        while _place_of(lines + _LINE_BYTES * bucket, np.int32(0)) == _NONE:
            buckets[bucket, _PASSED] -= 1
            bucket = _next(bucket, len(buckets))
        place = _place_of(lines + _LINE_BYTES * bucket, np.int32(0))
        buckets[bucket, place], buckets[bucket, np.uint64(_SLOTS) + place] = tags[index], slots[index] + 1
        records[slots[index] + 1, 0] = ids[index]


@compiled
def remove_ids(buckets: Buckets, ids: Ints, slots: Ints) -> None:
    (homes, _), lines = _homes_and_tags(ids, len(buckets)), address_of(buckets, 0)
    for index in range(len(ids)):
        touch_later(lines + _LINE_BYTES * homes[index + FAR_AHEAD])
        home, entry, tries = homes[index], np.int32(slots[index] + 1), len(buckets)
        bucket, place = home, _place_of(lines + _LINE_BYTES * home + 4 * _SLOTS, entry)
        while buckets[bucket, _PASSED] * (place == _NONE) * tries:
            bucket, tries = _next(bucket, len(buckets)), tries - 1
            place = _place_of(lines + _LINE_BYTES * bucket + 4 * _SLOTS, entry)
        if place != _NONE:
            buckets[bucket, place] = buckets[bucket, np.uint64(_SLOTS) + place] = 0
            while home != bucket:
                buckets[home, _PASSED] += 1
                home = _next(home, len(buckets))
