"""Finds the slot that holds an id. Raw ids and the row cache both use it, each with its own choice of slots."""

import numpy as np
from numpy.typing import NDArray

from optplan.models.common.arrays import Ints
from optplan.runtime.comm.compiled import AHEAD, NOWHERE, address_of, compiled, touch_soon
from optplan.runtime.comm.hashing import mixed

Buckets = NDArray[np.uint64]
"""A bucket has 32 bits of an id's hash above its slot plus one, or is zero."""

_HALF, _LOW = np.uint64(32), np.uint64(2**32 - 1)


class IdMap:
    """A hash table with linear probing, at most half full. A removal leaves no mark, so it never slows with use.

    Attributes:
        ids: The id in each slot. It means nothing for a vacant one.
    """

    def __init__(self, slots: int) -> None:
        self.ids = np.zeros(slots, np.int64)
        self._buckets = np.zeros(2 * slots + 1, np.uint64)

    def __len__(self) -> int:
        return len(self.ids)

    def find(self, ids: Ints) -> Ints:
        """The slot of each id, or `NOWHERE`."""
        return _find(self._buckets, self.ids, ids)

    def insert(self, ids: Ints, slots: Ints) -> None:
        """Puts distinct ids that it lacks into vacant slots."""
        _insert(self._buckets, self.ids, ids, slots)

    def remove(self, slots: Ints) -> None:
        """Empties these slots, whether or not they are in use."""
        _remove(self._buckets, self.ids, slots)

    def clear(self) -> None:
        self._buckets.fill(0)

    def slots_in_use(self) -> Ints:
        return np.sort((self._buckets[self._buckets > 0] & _LOW).astype(np.int64) - 1)

    def grown(self, slots: int) -> "IdMap":
        """A copy with this many slots."""
        larger, used = IdMap(slots), self.slots_in_use()
        larger.insert(self.ids[used], used)
        return larger


@compiled
def _hashes(ids: Ints) -> Buckets:
    hashes = np.empty(len(ids), np.uint64)
    for index in range(len(ids)):
        hashes[index] = mixed(ids[index]) & _LOW
    return hashes


@compiled
def _home(buckets: Buckets, hashed: np.uint64) -> np.int64:
    return np.int64(hashed * np.uint64(len(buckets)) >> _HALF)


@compiled
def _next(buckets: Buckets, bucket: int) -> int:
    return 0 if bucket + 1 == len(buckets) else bucket + 1


@compiled
def _touch_coming(buckets: Buckets, hashes: Buckets, index: int) -> None:
    address = address_of(buckets, _home(buckets, hashes[min(index + 2 * AHEAD, len(hashes) - 1)]))
    touch_soon(address)
    touch_soon(address + 24)  # a probe may run into the next line


@compiled
def _find(buckets: Buckets, held: Ints, ids: Ints) -> Ints:
    """The first pass trusts the hashes, and the second checks the ids, so that neither waits for memory."""
    hashes, slots = _hashes(ids), np.empty(len(ids), np.int64)
    for index in range(len(ids)):
        _touch_coming(buckets, hashes, index)
        bucket = _home(buckets, hashes[index])
        while (buckets[bucket] != 0) & (buckets[bucket] >> _HALF != hashes[index]):
            bucket = _next(buckets, bucket)
        slots[index] = np.int64(buckets[bucket] & _LOW) - 1
    for index in range(len(ids)):
        touch_soon(address_of(held, slots[min(index + 2 * AHEAD, len(ids) - 1)]))
        if (slots[index] != NOWHERE) & (held[slots[index]] != ids[index]):
            bucket = _home(buckets, hashes[index])
            while buckets[bucket] and held[np.int64(buckets[bucket] & _LOW) - 1] != ids[index]:
                bucket = _next(buckets, bucket)
            slots[index] = np.int64(buckets[bucket] & _LOW) - 1
    return slots


@compiled
def _insert(buckets: Buckets, held: Ints, ids: Ints, slots: Ints) -> None:
    hashes = _hashes(ids)
    for index in range(len(ids)):
        _touch_coming(buckets, hashes, index)
        bucket = _home(buckets, hashes[index])
        while buckets[bucket]:
            bucket = _next(buckets, bucket)
        buckets[bucket], held[slots[index]] = hashes[index] << _HALF | np.uint64(slots[index] + 1), ids[index]


@compiled
def _remove(buckets: Buckets, held: Ints, slots: Ints) -> None:
    """Each later entry of the run moves back into the gap, unless that would put it before its home."""
    hashes, size = _hashes(held[slots]), len(buckets)
    for index in range(len(slots)):
        _touch_coming(buckets, hashes, index)
        gap = _home(buckets, hashes[index])
        while (buckets[gap] != 0) & (buckets[gap] & _LOW != np.uint64(slots[index] + 1)):
            gap = _next(buckets, gap)
        if not buckets[gap]:
            continue
        bucket, behind = _next(buckets, gap), 1
        while buckets[bucket]:
            strayed = bucket - _home(buckets, buckets[bucket] >> _HALF)
            moves = strayed + size * (strayed < 0) >= behind
            buckets[gap] = buckets[bucket]  # if it is not to move, the gap is filled again later
            gap, behind = (bucket, 1) if moves else (gap, behind + 1)
            bucket = _next(buckets, bucket)
        buckets[gap] = 0
