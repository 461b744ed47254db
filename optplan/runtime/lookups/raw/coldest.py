"""Finds the coldest slots exactly, without keeping all of them in order."""

import numpy as np
from numpy.typing import NDArray

from optplan.models.common.arrays import Flags, Ints
from optplan.runtime.comm.compiled import FAR_AHEAD, NOWHERE, address_of, compiled, distinct, touch_later
from optplan.runtime.lookups.raw.heat import BY_TIME

Slots = NDArray[np.int32]
NO_LIMIT = 2**63 - 1
_SCANNED_PART = 4  # a scan of all slots queues about one in this many
_HEAP_PART = 24
_SAMPLE = 4096
_LEAST_HEAP = 256


class Coldest:
    """Orders slots by the part of their heat under `mask`, and then by their number. It ignores those below `least`.

    A scan sorts the slots up to some threshold into a queue. One that later gets a heat below that threshold joins a
    heap. An entry of either is a heat and a slot, and is void once the slot has another heat. So the order depends on
    the heats alone, and a checkpoint needs nothing from here.
    """

    def __init__(self, heats: Ints, mask: int, least: int = 0) -> None:
        self._heats, self._mask, self._least = heats, mask, least
        self._heap = np.empty((max(len(heats) // _HEAP_PART, _LEAST_HEAP), 2), np.int64)
        self.forget()

    def forget(self) -> None:
        """Any heat may have changed."""
        self._queue, self._in_heap, self._threshold = self._heap[:0], 0, (-1, 0)

    def note(self, slots: Ints, least: int = 0) -> None:
        """These slots have a new heat, of `least` or more."""
        if least & self._mask > self._threshold[0]:
            return
        self._in_heap = _push(self._heap, self._in_heap, self._heats, self._mask, self._least, self._threshold, slots)
        if self._in_heap == NOWHERE:
            self.forget()

    def take(self, count: int, now: int, pinned: Flags, below: int = NO_LIMIT) -> Ints:
        """At most so many slots with a heat below a limit, coldest first. The caller must change their heats.

        It passes over those that were used `now`, and those that `pinned` marks unless that is empty.
        """
        wanted = max(len(self._heats) // _SCANNED_PART, 4 * count * (below == NO_LIMIT), 1)
        while True:
            taken, passed, done, self._in_heap = _pop(
                self._queue, self._heap, self._in_heap, self._heats, self._mask, count, below, now, pinned
            )
            if len(taken) == count or self._threshold[0] >= below:
                self._queue = self._queue[done:]
                self.note(passed)
                return taken
            self._scan(wanted)
            wanted *= 4

    def _scan(self, wanted: int) -> None:
        stride = -(-len(self._heats) // _SAMPLE)
        sample = self._heats[::stride] & self._mask
        order = np.argsort(sample, kind="stable")[np.count_nonzero(sample < self._least) + wanted // stride :]
        self._threshold = (int(sample[order[0]]), int(order[0]) * stride) if len(order) else (NO_LIMIT, 0)
        slots, heats = _up_to(self._heats, self._mask, self._least, self._threshold)
        values, places = distinct(heats)
        self._queue, self._in_heap = _by_heat(slots, values, places, np.argsort(values)), 0


@compiled
def _precedes(heat: int, slot: int, other_heat: int, other_slot: int) -> bool:
    return (heat < other_heat) | ((heat == other_heat) & (slot < other_slot))


@compiled
def _up_to(heats: Ints, mask: int, least: int, threshold: tuple[int, int]) -> tuple[Slots, Ints]:
    """The slots up to a threshold, and their heats. It writes to only as much of its memory as they need."""
    count, (most, last) = np.uint64(0), threshold
    slots, found = np.empty(len(heats) + 1, np.int32), np.empty(len(heats) + 1, np.int64)
    for slot in range(len(heats)):
        heat = heats[slot] & mask
        slots[count], found[count] = slot, heat
        count += np.uint64((heat >= least) & (heat - (slot <= last) < most))
    return slots[:count], found[:count]


@compiled
def _by_heat(slots: Slots, heats: Ints, places: Slots, order: Ints) -> Ints:
    """A counting sort, since few heats are distinct. `places` says which each slot has, and `order` sorts them."""
    cursors, queue, start = np.zeros(len(heats), np.int64), np.empty((len(slots), 2), np.int64), 0
    for place in places:
        cursors[place] += 1
    for place in order:
        cursors[place], start = start, start + cursors[place]
    for index in range(len(slots)):
        entry = cursors[places[index]]
        queue[entry, 0], queue[entry, 1], cursors[places[index]] = heats[places[index]], slots[index], entry + 1
    return queue


@compiled
def _push(heap: Ints, size: int, heats: Ints, mask: int, least: int, threshold: tuple[int, int], slots: Ints) -> int:
    """Returns the heap's new size, or `NOWHERE` if it is too small."""
    for slot in slots:
        heat = heats[slot] & mask
        if (slot != NOWHERE) & (heat >= least) & _precedes(heat, slot, threshold[0], threshold[1] + 1):
            if size == len(heap):
                return NOWHERE
            place, size = size, size + 1
            while place and _precedes(heat, slot, heap[(place - 1) >> 1, 0], heap[(place - 1) >> 1, 1]):
                parent = (place - 1) >> 1
                heap[place, 0], heap[place, 1], place = heap[parent, 0], heap[parent, 1], parent
            heap[place, 0], heap[place, 1] = heat, slot
    return size


@compiled
def _drop_top(heap: Ints, size: int) -> None:
    """`size` is that of the heap afterwards."""
    heat, slot, place = heap[size, 0], heap[size, 1], 0
    while 2 * place + 1 < size:
        left = 2 * place + 1
        child = left + _precedes(heap[left + 1, 0], heap[left + 1, 1], heap[left, 0], heap[left, 1])
        if not _precedes(heap[child, 0], heap[child, 1], heat, slot):
            break
        heap[place, 0], heap[place, 1], place = heap[child, 0], heap[child, 1], child
    heap[place, 0], heap[place, 1] = heat, slot


@compiled
def _pop(
    queue: Ints, heap: Ints, size: int, heats: Ints, mask: int, count: int, below: int, now: int, pinned: Flags
) -> tuple[Ints, Ints, int, int]:
    """Returns the slots taken, those passed over, the entries of the queue that it used, and the heap's new size."""
    slots = np.empty(len(queue) + size, np.int64)  # the taken from the front, and the others from the back
    done, taken, passed, last = 0, 0, len(slots), NOWHERE
    while taken < count and (size or done < len(queue)):
        in_heap = done == len(queue) or (size > 0 and _precedes(heap[0, 0], heap[0, 1], queue[done, 0], queue[done, 1]))
        heat, slot = (heap[0, 0], heap[0, 1]) if in_heap else (queue[done, 0], queue[done, 1])
        if heat >= below:
            break
        if in_heap:
            size -= 1
            _drop_top(heap, size)
        else:
            touch_later(address_of(heats, queue[min(done + FAR_AHEAD, len(queue) - 1), 1]))
            done += 1
        if heats[slot] & mask != heat or slot == last:  # equal entries come one after the other
            continue
        last = slot
        if heat & BY_TIME == now or (heat > 0 and len(pinned) > 0 and pinned[slot]):
            passed -= 1
            slots[passed] = slot
        else:
            slots[taken] = slot
            taken += 1
    return slots[:taken].copy(), slots[passed:].copy(), done, size
