"""A bounded set of ids, each with a slot and a heat."""

import numpy as np

from optplan.models.common.arrays import Flags, Ints
from optplan.runtime.lookups.id_map import IdMap
from optplan.runtime.lookups.raw.coldest import Coldest
from optplan.runtime.lookups.raw.heat import BY_TIME, USE, find_and_warm, replace_ids

NONE_PINNED = np.zeros(0, bool)


class Residents:
    """They are a shard's rows, or else the ids that wait for one. `mask` is the part of a heat that ranks them."""

    def __init__(self, slots: int, mask: int, expires: bool = False) -> None:
        self.map = IdMap(slots, notes=1)
        self.heats = self.map.records[1:, 1]
        self._orders = [Coldest(self.heats, mask)]
        self._is_indexed = True
        if expires:
            self._orders.append(Coldest(self.heats, BY_TIME, least=1))

    def __len__(self) -> int:
        return len(self.heats)

    def find(self, ids: Ints) -> Ints:
        """The slot of each id, or `NOWHERE`."""
        self._index()
        return self.map.find(ids)

    def use(self, ids: Ints, now: int) -> tuple[Ints, Ints]:
        """The slot of each id or `NOWHERE`, and where the latter are. It counts one use of those that it has."""
        self._index()
        slots, absent = find_and_warm(self.map.buckets, self.map.records, ids, now)
        self._note(slots, 2 * USE + now)
        return slots, absent

    def coldest(self, count: int, now: int, pinned: Flags = NONE_PINNED) -> Ints:
        """At most so many slots, all of which must then be given to `seat`. Vacant ones come first."""
        return self._orders[0].take(count, now, pinned)

    def unused_since(self, time: int, now: int, pinned: Flags) -> Ints:
        """Slots in use, all of which must then be given to `vacate`."""
        self._index()
        return self._orders[1].take(len(self), now, pinned, below=time)

    def seat(self, ids: Ints, slots: Ints, now: int) -> int:
        """Returns the number of ids that lose their slots."""
        evicted = replace_ids(self.map.buckets, self.map.records, ids, slots, USE + now)
        self._note(slots, USE + now)
        return evicted

    def vacate(self, slots: Ints) -> None:
        self.map.remove(slots)
        self.heats[slots] = 0
        self._note(slots, 0)

    def read(self, slots: slice) -> Ints:
        heats = self.heats[slots]
        return np.column_stack([self.map.ids[slots] * (heats > 0), heats])

    def write(self, slots: slice, entries: Ints) -> None:
        """A load writes a part at a time, so the map is made anew only when it is next used."""
        self.map.ids[slots], self.heats[slots] = entries.T
        self._is_indexed = False

    def _index(self) -> None:
        if self._is_indexed:
            return
        slots, self._is_indexed = np.flatnonzero(self.heats), True
        self.map.clear()
        self.map.insert(self.map.ids[slots], slots)
        for order in self._orders:
            order.forget()

    def _note(self, slots: Ints, least: int) -> None:
        for order in self._orders:
            order.note(slots, least)
