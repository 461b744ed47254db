"""One shard's rows on disk."""

import resource
from collections.abc import Callable

import numpy as np

from optplan.models.common.arrays import Ints
from optplan.runtime.comm.compiled import NOWHERE
from optplan.runtime.lookups.cache import kernels
from optplan.runtime.lookups.cache.folder import PAGE_BYTES, MappedFile
from optplan.runtime.lookups.cache.kernels import Bytes

_NEW_BYTES_AT_ONCE = 2**20
_EMPTY_PAGE = np.zeros(PAGE_BYTES, np.uint8)


class RowStore:
    """An index from rows to entries, and then the entries in order of first touch, in a stretch of a file.

    An entry is a row's weights and optimizer state. Appending them takes disk only for the rows in use, in sequential
    writes, and packs the busy rows into few pages.

    Args:
        first_entries: Gives the entries that rows have until they are written.
    """

    def __init__(
        self, file: MappedFile, start: int, rows: int, entry_bytes: int, first_entries: Callable[[Ints], Bytes]
    ) -> None:
        self.entry_bytes = entry_bytes
        self._file = file
        self._first_entries = first_entries
        self._index_start, self._entries_start = start, start + _index_bytes(rows)
        self._index = file.content[self._index_start : self._entries_start].view(_index_type(rows))
        self._entries = file.content[self._entries_start :][: rows * entry_bytes].reshape(rows, entry_bytes)
        self._rows_per_page = PAGE_BYTES // self._index.itemsize
        self._has_page = np.zeros(len(self._index) // self._rows_per_page, bool)
        self._count = 0
        self._is_waiting_for_disk = False

    @staticmethod
    def file_bytes(rows: int, entry_bytes: int) -> int:
        return _index_bytes(rows) + _whole_pages(rows * entry_bytes)

    def positions(self, rows: Ints) -> Ints:
        """Where each of these distinct rows has its entry. Only this and `write` can find the disk full."""
        positions = self._look_up(rows)
        new = np.flatnonzero(positions == NOWHERE)
        step = max(1, _NEW_BYTES_AT_ONCE // self.entry_bytes)
        for start in range(0, len(new), step):
            some = new[start : start + step]
            positions[some] = self._append(rows[some], self._first_entries(rows[some]))
        return positions

    def transfer(self, positions: Ints, arrays: tuple[Bytes, ...], slots: Ints, *, to_disk: bool) -> None:
        """Copies between entries and rows of `arrays`."""
        blocks_read = _blocks_read()
        if self._is_waiting_for_disk:
            self._read_ahead(positions)
        kernels.transfer(self._entries, positions, arrays, slots, to_disk)
        self._is_waiting_for_disk = _blocks_read() > blocks_read

    def read(self, rows: Ints, *, initialize: bool = True) -> Bytes:
        """Reads entries, and gives no untouched row a place on disk. Unless `initialize`, such a row's is zero."""
        positions = self._look_up(rows)
        stored, new = np.flatnonzero(positions != NOWHERE), np.flatnonzero(positions == NOWHERE)
        entries = np.zeros((len(rows), self.entry_bytes), np.uint8)
        self.transfer(positions[stored], (entries,), stored, to_disk=False)
        if initialize and len(new):
            entries[new] = self._first_entries(rows[new])
        return entries

    def write(self, rows: Ints, entries: Bytes) -> None:
        positions = self._look_up(rows)
        stored, new = np.flatnonzero(positions != NOWHERE), np.flatnonzero(positions == NOWHERE)
        self._append(rows[new], entries[new] if len(stored) else entries)
        self.transfer(positions[stored], (entries,), stored, to_disk=True)

    def _look_up(self, rows: Ints) -> Ints:
        self._file.check()
        positions = kernels.look_up(self._index, self._has_page, self._rows_per_page, rows)
        if len(rows) and not NOWHERE <= positions.min() <= positions.max() < self._count:
            raise self._file.damaged("overwritten")
        return positions

    def _append(self, rows: Ints, entries: Bytes) -> Ints:
        pages = rows // self._rows_per_page
        for page in np.unique(pages[~self._has_page[pages]]).tolist():
            self._file.write(self._index_start + page * PAGE_BYTES, _EMPTY_PAGE)
            self._has_page[page] = True
        self._file.write(self._entries_start + self._count * self.entry_bytes, entries)
        positions = np.arange(self._count, self._count + len(rows))
        self._count += len(rows)
        self._index[rows] = positions + 1
        return positions

    def _read_ahead(self, positions: Ints) -> None:
        """Page faults would read one page at a time. This queues them all, neighbours as one request."""
        starts = np.sort(positions) * self.entry_bytes + self._entries_start
        firsts = np.flatnonzero(np.diff(starts, prepend=-(2**62)) > self.entry_bytes + PAGE_BYTES)
        sizes = np.maximum.reduceat(starts, firsts) - starts[firsts] + self.entry_bytes
        for start, size in zip(starts[firsts].tolist(), sizes.tolist(), strict=True):
            self._file.read_ahead(start, size)


def _index_type(rows: int) -> np.dtype:
    return np.dtype(np.uint32 if rows < 2**32 else np.int64)


def _index_bytes(rows: int) -> int:
    return _whole_pages(rows * _index_type(rows).itemsize)


def _whole_pages(size: int) -> int:
    return size + -size % PAGE_BYTES


def _blocks_read() -> int:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_inblock
