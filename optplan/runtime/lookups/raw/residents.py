"""A bounded set of ids, each with a slot and a heat."""

import numpy as np

from optplan.models.common.arrays import Flags, Ints
from optplan.runtime.lookups.id_map import IdMap, zeros
from optplan.runtime.lookups.raw.coldest import Coldest
from optplan.runtime.lookups.raw.heat import BY_TIME, USE, warm

NONE_PINNED = np.zeros(0, bool)


class Residents:
    """They are a shard's rows, or else the ids that wait for one. `mask` is the part of a heat that ranks them."""

    def __init__(self, slots: int, mask: int, expires: bool = False) -> None:
        self.map, self._all_heats = IdMap(slots), zeros(slots + 1)  # the last is warmed for the ids that it lacks
        self.heats = self._all_heats[:-1]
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

    def use(self, ids: Ints, now: int) -> Ints:
        """The slot of each id, or `NOWHERE`. It counts one use of those that it has."""
        slots = self.find(ids)
        warm(self._all_heats, slots, now)
        self._note(slots, 2 * USE + now)
        return slots

    def coldest(self, count: int, now: int, pinned: Flags = NONE_PINNED) -> Ints:
        """At most so many slots, all of which must then be given to `seat`. Vacant ones come first."""
        return self._orders[0].take(count, now, pinned)

    def unused_since(self, time: int, now: int, pinned: Flags) -> Ints:
        """Slots in use, all of which must then be given to `vacate`."""
        self._index()
        return self._orders[1].take(len(self), now, pinned, below=time)

    def seat(self, ids: Ints, slots: Ints, now: int) -> int:
        """Returns the number of ids that lose their slots."""
        occupied = slots[self.heats[slots] > 0]
        self.map.remove(occupied)
        self.map.insert(ids, slots)
        self.heats[slots] = USE + now
        self._note(slots, USE + now)
        return len(occupied)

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
