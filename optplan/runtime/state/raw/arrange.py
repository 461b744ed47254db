"""Fills a table of raw ids from one with any split of its rows, and any capacity."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from optplan.models.common.arrays import Flags, Ints
from optplan.models.common.errors import InvalidInput
from optplan.runtime.comm.hashing import keys_of_ids
from optplan.runtime.comm.id_ranges import IdRanges
from optplan.runtime.comm.ranks import Ranks
from optplan.runtime.lookups.raw.heat import BY_TIME
from optplan.runtime.state.blocks import Block, LocalTable, chunks
from optplan.runtime.state.raw.table import BOUNDS, COUNTS, IDS, WAITING, RawTable


class Source(Protocol):
    """The table that the ids come from.

    Attributes:
        heights: Those of its parts.
        is_collective: Whether every rank must make the same reads.
    """

    heights: dict[str, int]
    dim: int
    is_collective: bool

    def read(self, part: str, rows: range) -> Ints: ...

    def values(self, slots: range, columns: Sequence[range]) -> list[list[Tensor]]:
        """The weights and any states of these slots, for each of some shards."""


class Arrangement(NamedTuple):
    """Where a source's ids go.

    Attributes:
        keys: The bounds of the holders' ranges.
        coldest: The heat and the slot of the coldest id that is kept.
        dropped: The number of colder ones.
        keeps_slots: Whether each id stays in its slot, so that the rows are loaded like those of any table.
    """

    keys: Sequence[int]
    coldest: tuple[int, int] = (0, 0)
    dropped: int = 0
    keeps_slots: bool = False


def arrange(table: RawTable, source: Source, ranks: Ranks, drop_coldest: bool) -> Arrangement:
    """Changes nothing, and raises on every rank if the ids do not fit. Rank 0 has all their keys and heats at once."""
    arrangement, keys, heats = None, [], []
    with ranks.together():
        slots, old_keys = _whole(source, BOUNDS).T.tolist()
        if slots == list(table.row_bounds):
            return Arrangement(old_keys, keeps_slots=True)
        for rows in chunks(range(slots[-1]), 2) if source.is_collective or ranks.rank == 0 else ():
            entries = source.read(IDS, rows)
            if ranks.rank == 0:
                keys.append(keys_of_ids(torch.from_numpy(entries[entries[:, 1] > 0, 0])).numpy())
                heats.append(entries[:, 1] & table.mask)
        if ranks.rank == 0:
            arrangement = _arrangement(table, np.concatenate(keys), np.concatenate(heats), drop_coldest)
    return ranks.share(arrangement)


def fill(table: RawTable, source: Source, arrangement: Arrangement) -> None:
    """Replaces all that the table has, but for its rows if the ids keep their slots."""
    old_bounds = _whole(source, BOUNDS)
    _put(table.parts[BOUNDS], 0, np.column_stack([table.row_bounds, arrangement.keys]))
    wanted = _overlapping(table, old_bounds, source.is_collective)
    for part in (part for part in (IDS, WAITING) if part in table.parts):
        if arrangement.keeps_slots and part in source.heights:
            for rows in _chunks(source, part, wanted, 2):
                _put(table.parts[part], rows.start, source.read(part, rows))
        else:
            for _, rows in table.parts[part].spans():
                _put(table.parts[part], rows.start, np.zeros((len(rows), 2), np.int64))
    counts = _whole(source, COUNTS)
    if not arrangement.keeps_slots:
        counts = _fill_rows(table, source, arrangement, wanted, counts)
        if WAITING in table.parts and WAITING in source.heights:
            _fill_waiting(table, source, wanted)
    _put(table.parts[COUNTS], 0, counts)


def _arrangement(table: RawTable, keys: Ints, heats: Ints, drop_coldest: bool) -> Arrangement:
    """`keys` are those of the slots that have a heat.

    Equal shares of the keys hold unequal numbers of ids, so a table that is nearly full needs its ranges moved.
    """
    coldest, dropped = (0, 0), max(len(keys) - table.capacity, 0)
    if dropped and not drop_coldest:
        raise InvalidInput(
            f"table {table.name!r} has room for {table.capacity:,} ids, and was given {len(keys):,}; "
            "give it more rows, or load it with drop_coldest=True"
        )
    if dropped:
        slots = np.flatnonzero(heats)
        kept = np.argsort(heats[slots], kind="stable")[dropped:]
        keys, coldest = keys[kept], (int(heats[slots[kept[0]]]), int(slots[kept[0]]))
    keys.sort()
    bounds = list(IdRanges.of(table.row_bounds, is_raw=True).bounds)
    if (np.diff(keys.searchsorted(bounds)) > np.diff(table.row_bounds)).any():
        bounds[1:-1] = [int(keys[len(keys) * row // table.capacity]) for row in table.row_bounds[1:-1]]
    return Arrangement(bounds, coldest, dropped)


def _fill_rows(table: RawTable, source: Source, arrangement: Arrangement, wanted: list[range], counts: Ints) -> Ints:
    """Returns the holders' new counts, of which only this rank's are right."""
    free = {holder: table.row_bounds[holder] for holder in table.holders}
    for rows in _chunks(source, IDS, wanted, source.dim):
        entries = source.read(IDS, rows)
        is_kept = _is_kept(entries[:, 1] & table.mask, rows, arrangement.coldest)
        shards = [shard for own in table.holders.values() for shard in own]
        values = iter(source.values(rows, [shard.columns for shard in shards]))
        for holder, own in table.holders.items():
            places = np.flatnonzero(is_kept & table.is_of(holder, entries[:, 0]))
            _put(table.parts[IDS], free[holder], entries[places])
            slots, free[holder] = range(free[holder], free[holder] + len(places)), free[holder] + len(places)
            for shard, given in zip(own, values, strict=False):
                if slots:
                    shard.write(slots, [tensor[places] for tensor in given])
    # Each holder has admitted the ids that it has, and the first takes the rest of the table's history.
    new, (_, _, evicted, missed) = np.zeros((len(table.row_bounds) - 1, 4), np.int64), counts.sum(0)
    new[0] = 0, evicted + arrangement.dropped, evicted + arrangement.dropped, missed
    new[:, 0] = counts[:, 0].max()
    for holder, stop in free.items():
        new[holder, 1] += stop - table.row_bounds[holder]
    return new


def _fill_waiting(table: RawTable, source: Source, wanted: list[range]) -> None:
    """Each holder keeps the most recent of its ids."""
    parts = dict(zip(table.holders, table.parts[WAITING].shards, strict=True))
    found = {holder: [np.zeros((0, 2), np.int64)] for holder in parts}
    for rows in _chunks(source, WAITING, wanted, 2):
        entries = source.read(WAITING, rows)
        for holder, own in found.items():
            own.append(entries[(entries[:, 1] > 0) & table.is_of(holder, entries[:, 0])])
    for holder, part in parts.items():
        entries = np.concatenate(found[holder])
        latest = np.argsort(entries[:, 1] & BY_TIME, kind="stable")[-len(part.rows) :]
        _put(table.parts[WAITING], part.rows.start, entries[latest])


def _is_kept(heats: Ints, slots: range, coldest: tuple[int, int]) -> Flags:
    is_later = np.arange(slots.start, slots.stop) >= coldest[1]
    return (heats > 0) & ((heats > coldest[0]) | ((heats == coldest[0]) & is_later))


def _overlapping(table: RawTable, old_bounds: Ints, wants_all: bool) -> list[range]:
    """The slots of the source's holders that may have ids of this rank's."""
    own = [table.bounds[holder : holder + 2, 1] for holder in table.holders]
    return [
        range(start, stop)
        for (start, low), (stop, high) in pairwise(old_bounds.tolist())
        if wants_all or any(low <= end and first <= high for first, end in own)
    ]


def _chunks(source: Source, part: str, slots: Sequence[range], width: int) -> Iterator[range]:
    per_row = source.heights[part] // source.heights[IDS]
    return (rows for each in slots for rows in chunks(range(each.start * per_row, each.stop * per_row), width))


def _whole(source: Source, part: str) -> Ints:
    return source.read(part, range(source.heights[part]))


def _put(matrix: LocalTable, start: int, values: Ints) -> None:
    matrix.write(Block(range(start, start + len(values)), range(values.shape[1]), [torch.from_numpy(values)]))
