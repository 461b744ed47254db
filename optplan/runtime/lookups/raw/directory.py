"""Decides which raw ids have a row in a shard."""

import numpy as np

from optplan.models.common.arrays import Flags, Ints
from optplan.runtime.comm.compiled import NOWHERE
from optplan.runtime.lookups.raw.heat import BY_TIME, BY_USES, STEP, USE
from optplan.runtime.lookups.raw.newcomers import newcomers
from optplan.runtime.lookups.raw.residents import NONE_PINNED, Residents
from optplan.runtime.lookups.raw.stats import IdStats
from optplan.runtime.lookups.table_settings import Eviction, TableSettings

_LEAST_WAITING = 2**14


def waiting_per_row(rows: int) -> int:
    """How many ids without a row have their lookups counted, for each row of a table of this capacity."""
    return -(-_LEAST_WAITING // rows)


def mask_of(settings: TableSettings) -> int:
    """The part of a heat by which a table evicts."""
    return BY_USES if settings.evict == Eviction.LFU else BY_TIME


class Directory:
    """No choice depends on the order of a batch's ids, so the column shards of a table all make the same ones.

    Args:
        waiting: The most ids whose lookups are counted towards `admit_after`. The least recently used is forgotten.

    Attributes:
        now: The time of the last forward in training, or of the last step if that came later.
        version: It grows whenever a slot loses its id.
    """

    def __init__(self, slots: int, waiting: int, settings: TableSettings) -> None:
        self._admit_after, self._max_age = settings.admit_after or 1, settings.max_age
        self.rows = Residents(slots, mask_of(settings), expires=self._max_age is not None)
        self.waiting = Residents(waiting, BY_TIME) if self._admit_after > 1 else None
        self.stats, self.now, self.version = IdStats(), 0, 0

    def find(self, ids: Ints) -> Ints:
        """The slot of each id, or `NOWHERE`. It changes nothing."""
        return self.rows.find(ids)

    def ids_at(self, slots: Ints) -> tuple[Ints, Flags]:
        """The id in each slot, and whether the slot has one."""
        return self.rows.map.ids[slots], self.rows.heats[slots] > 0

    def look_up(self, ids: Ints, pinned: Flags = NONE_PINNED) -> tuple[Ints, Ints]:
        """A forward in training. It returns the slot of each id, and the slots that start anew.

        Neither their rows nor the pinned ones are evicted. If that leaves too few, a hash chooses who gets them.
        """
        self.now += 1
        self._expire(pinned)
        slots, absent = self.rows.use(ids, self.now)
        if not len(absent):
            return slots, absent
        new, places = newcomers(ids, absent)
        given = self._admit(new, pinned) if self.waiting is None else self._admit_due(new, pinned, self.waiting)
        slots[absent] = given[places] if len(given) == len(new) else self.find(ids[absent])
        self.stats.missed += len(new) - len(given)
        return slots, given

    def room_for(self, ids: Ints, pinned: Flags) -> int:
        """How many of these distinct ids could have a row at once."""
        slots = self.find(ids)
        others = np.count_nonzero(pinned) - np.count_nonzero(pinned[slots[slots != NOWHERE]]) if len(pinned) else 0
        return len(self.rows) - int(others)

    def place(self, ids: Ints, pinned: Flags) -> Ints:
        """Gives rows to distinct ids for which there is room, whatever their counts, and returns the new slots."""
        self.now += 1
        new = np.sort(ids[self.rows.use(ids, self.now)[1]])
        if self.waiting is not None:
            places = self.waiting.find(new)
            self.waiting.vacate(places[places != NOWHERE])
        return self._admit(new, pinned)

    def evict(self, slots: Ints) -> None:
        """Takes their ids from these slots, which are in use."""
        self.rows.vacate(slots)
        self._count(0, len(slots))

    def note_step(self) -> None:
        self.now += STEP - self.now % STEP

    def read(self, is_waiting: bool, slots: slice) -> Ints:
        """The id and the heat of each of these slots, or of these places among the ids that wait."""
        return (self.waiting if is_waiting and self.waiting else self.rows).read(slots)

    def write(self, is_waiting: bool, slots: slice, entries: Ints) -> None:
        self.version += 1
        (self.waiting if is_waiting and self.waiting else self.rows).write(slots, entries)

    def _expire(self, pinned: Flags) -> None:
        if self._max_age is not None and (oldest := self.now // STEP - self._max_age) > 0:
            self.evict(self.rows.unused_since(oldest * STEP, self.now, pinned))

    def _admit_due(self, ids: Ints, pinned: Flags, waiting: Residents) -> Ints:
        places, absent = waiting.use(ids, self.now)
        is_due = (places != NOWHERE) & (waiting.heats[places] >= self._admit_after * USE)
        slots = self._admit(ids[is_due], pinned)
        waiting.vacate(places[is_due][: len(slots)])
        unseen = ids[absent]
        seats = waiting.coldest(len(unseen), self.now)
        waiting.seat(unseen[: len(seats)], seats, self.now)
        return slots

    def _admit(self, ids: Ints, pinned: Flags) -> Ints:
        """Returns the slots of as many of the first ids as there is room for."""
        slots = self.rows.coldest(len(ids), self.now, pinned)
        self._count(len(slots), self.rows.seat(ids[: len(slots)], slots, self.now))
        return slots

    def _count(self, admitted: int, evicted: int) -> None:
        self.stats.used += admitted - evicted
        self.stats.admitted += admitted
        self.stats.evicted += evicted
        self.version += evicted
