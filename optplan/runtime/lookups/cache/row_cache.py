"""A set-associative LRU cache of one shard's rows, with a scratch pad for conflict misses."""

import numpy as np

from optplan.models.common.arrays import Ints
from optplan.runtime.comm.compiled import NOWHERE
from optplan.runtime.lookups.cache import kernels
from optplan.runtime.lookups.cache.counters import Counters
from optplan.runtime.lookups.cache.kernels import Bytes
from optplan.runtime.lookups.cache.row_store import RowStore
from optplan.runtime.lookups.cache.slots import Slots
from optplan.runtime.lookups.id_map import IdMap


class ScratchPadFull(Exception):
    """Nothing was pinned. The scratch pad needs `rows` rows in all."""

    def __init__(self, rows: int) -> None:
        self.rows = rows


class RowCache:
    """The first `cache_rows` slots are the sets, and all the others are the scratch pad.

    A row is in at most one slot, and stays there while any batch pins it. Batches in flight share even the scratch
    pad's slots, so a prefetched batch sees this step's update without a copy, and there is no copy to race with.
    The last batch to unpin a row of the scratch pad writes it back, and it stays there until the next batch is in.

    Calls must not overlap, but pinned slots may be read and updated at any time.
    """

    def __init__(self, store: RowStore, slots: Slots, cache_rows: int, ways: int) -> None:
        self.counters = Counters()
        self.cache_rows = cache_rows
        self._store, self._slots = store, slots
        self._ways = min(ways, cache_rows)
        self._map = IdMap(len(slots))
        self._last_used = np.zeros(len(slots), np.uint32)
        self._pins = np.zeros(len(slots), np.uint8)
        self._dirty = np.zeros(len(slots), bool)
        self._now = 1  # so that no empty slot looks like the last batch's
        self._scratch_in_use = np.zeros(0, np.int64)

    def grow(self, slots: Slots) -> None:
        """Moves to slots that hold the same rows as the present ones, followed by more scratch pad."""
        added = (0, len(slots) - len(self._slots))
        self._slots, self._map = slots, self._map.grown(len(slots))
        self._last_used, self._pins = np.pad(self._last_used, added), np.pad(self._pins, added)
        self._dirty = np.pad(self._dirty, added)

    def pin(self, rows: Ints) -> Ints:
        """Brings in these distinct rows, and returns their slots. If it raises, none is pinned."""
        self._now = (self._now + 1) % 2**32
        slots = self.find(rows)
        missed = np.flatnonzero(slots == NOWHERE)
        hit_slots = slots[slots != NOWHERE]
        self._pins[hit_slots] += 1
        try:
            self._drain_scratch()
            if len(missed):
                slots[missed] = self._fetch(rows[missed])
        except BaseException:
            self._pins[hit_slots] -= 1
            raise
        self._last_used[slots] = self._now
        self.counters.hits += len(hit_slots)
        return slots

    def unpin(self, slots: Ints, *, changed: bool) -> None:
        if changed:
            self._dirty[slots] = True
        self._pins[slots] -= 1
        self._drain_scratch()

    def find(self, rows: Ints) -> Ints:
        """The slot of each of these distinct rows, or `NOWHERE`."""
        return self._map.find(rows)

    def read(self, rows: Ints, *, initialize: bool = True) -> Bytes:
        """The current entries of these distinct rows. What is cached stays as it is."""
        slots = self.find(rows)
        self._write_back(slots[slots != NOWHERE])
        return self._store.read(rows, initialize=initialize)

    def write(self, rows: Ints, entries: Bytes) -> None:
        self._store.write(rows, entries)
        slots = self.find(rows)
        is_held = slots != NOWHERE
        self._slots.load(self._store, self._store.positions(rows[is_held]), slots[is_held])
        self._dirty[slots[is_held]] = False

    def flush(self) -> None:
        self._write_back(np.flatnonzero(self._dirty))

    def _fetch(self, rows: Ints) -> Ints:
        positions = self._store.positions(rows)
        slots = kernels.claim(rows, self._by_set(self._last_used), self._by_set(self._pins), self._now)
        conflicts = np.flatnonzero(slots == NOWHERE)
        victims = np.delete(slots, conflicts) if len(conflicts) else slots
        try:
            scratch = self._free_scratch(len(conflicts))
            self._write_back(victims)
        except BaseException:
            self._pins[victims] = 0
            raise
        slots[conflicts], self._pins[scratch] = scratch, 1
        self._map.remove(victims)  # first, so that an interrupt cannot leave a row under another's number
        self._slots.load(self._store, positions, slots)
        self._map.insert(rows, slots)
        self._scratch_in_use = np.concatenate([self._scratch_in_use, scratch])
        self.counters.misses += len(rows)
        self.counters.conflict_misses += len(conflicts)
        self.counters.bytes_read += len(rows) * self._store.entry_bytes
        return slots

    def _drain_scratch(self) -> None:
        """Writes back the unpinned rows of the scratch pad, and frees all of them but the latest batch's."""
        if len(held := self._scratch_in_use):
            is_pinned = self._pins[held] > 0
            self._write_back(held[~is_pinned])
            stays = is_pinned | (self._last_used[held] == self._now)
            self._map.remove(held[~stays])
            self._scratch_in_use = held[stays]

    def _free_scratch(self, count: int) -> Ints:
        """The lowest free slots, so that the memory of a scratch pad is touched only as far as it is needed."""
        needed = len(self._scratch_in_use) + count
        if needed > len(self._slots) - self.cache_rows:
            raise ScratchPadFull(needed)
        return self.cache_rows + np.flatnonzero(self._pins[self.cache_rows :][:needed] == 0)[:count]

    def _write_back(self, slots: Ints) -> None:
        slots = slots[self._dirty[slots]]
        if len(slots):
            self._slots.save(self._store, self._store.positions(self._map.ids[slots]), slots)
            self._dirty[slots] = False
            self.counters.bytes_written += len(slots) * self._store.entry_bytes

    def _by_set(self, values: np.ndarray) -> np.ndarray:
        return values[: self.cache_rows].reshape(-1, self._ways)
