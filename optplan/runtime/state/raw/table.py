"""Shows which ids a table's slots have as a few matrices of int64, which are saved and loaded like its weights."""

from collections.abc import Callable, Sequence
from dataclasses import astuple
from functools import partial
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from optplan.models.common.arrays import Flags, Ints
from optplan.models.common.errors import InvalidInput
from optplan.runtime.comm.hashing import keys_of_ids
from optplan.runtime.comm.id_ranges import IdRanges
from optplan.runtime.lookups.raw.directory import Directory, mask_of, waiting_per_row
from optplan.runtime.lookups.raw.lookup import RawLookup
from optplan.runtime.lookups.raw.stats import IdStats
from optplan.runtime.state.blocks import LocalTable, Rows, span
from optplan.runtime.state.table_state import HeldShard
from optplan.runtime.step.runner import StepRunner

BOUNDS, IDS, WAITING, COUNTS = PARTS = "id_bounds", "raw_ids", "waiting_ids", "id_counts"
"""The first slot and key of each holder, and then the ends; the id and heat of each slot; the same for the ids that
wait for a row; and each holder's time, followed by its admitted, evicted and missed ids."""

ANOTHER_SPLIT = (
    "raw ids were saved under another split of the table's rows, or another capacity. A state dict cannot move them "
    "to their new ranks; load() and load_checkpoint can, also from a folder of torch.distributed.checkpoint"
)


class _Part(NamedTuple):
    """A `Shard` of one of the matrices. `get` and `put` count rows from its first."""

    rows: range
    columns: range
    get: Callable[[slice], Ints]
    put: Callable[[slice, Ints], None]

    def read(self, rows: Rows) -> list[Tensor]:
        return [torch.from_numpy(self.get(span(cast(range, rows), self.rows.start)))]

    def write(self, rows: Rows, values: Sequence[Tensor]) -> None:
        self.put(span(cast(range, rows), self.rows.start), values[0].cpu().numpy())


class RawTable:
    """What one rank has of a table of raw ids. A holder is a range of its slots, with all the column shards of that.

    Args:
        drop_prefetches: Is called before the ids go to their holders by other ranges of keys.

    Attributes:
        holders: This rank's shards of each holder that it has any of.
        parts: The matrices, by their names in a state dict.
    """

    def __init__(
        self, name: str, runner: StepRunner, shards: Sequence[HeldShard], drop_prefetches: Callable[[], None]
    ) -> None:
        self._routing, self._input_dist, self.name = runner.routing, runner.input_dist, name
        self._drop_prefetches = drop_prefetches
        group, block = next((g, b) for g in runner.routing.groups for b in g.blocks if b.table.name == name)
        self.capacity, self.row_bounds, self.mask = block.table.rows, block.row_bounds, mask_of(group.kind.settings)
        self.holders: dict[int, list[HeldShard]] = {}
        for shard in shards:
            self.holders.setdefault(self.row_bounds.index(shard.rows.start), []).append(shard)
        count = len(self.row_bounds)
        bounds = _Part(range(count), range(2), lambda rows: self.bounds[rows], self._put_bounds)
        counts = [self._counts_of(holder) for holder in self.holders]
        self.parts = {BOUNDS: self._matrix(count, 2, [bounds]), IDS: self._entries(IDS, 1)}
        if (group.kind.settings.admit_after or 1) > 1:
            self.parts[WAITING] = self._entries(WAITING, waiting_per_row(self.capacity))
        self.parts[COUNTS] = self._matrix(count - 1, 4, counts)

    @property
    def bounds(self) -> Ints:
        return np.column_stack([self.row_bounds, self._routing.key_ranges[self.name].bounds])

    def is_of(self, holder: int, ids: Ints) -> Flags:
        """Whether each of these ids belongs to a holder."""
        keys = keys_of_ids(torch.from_numpy(ids)).numpy()
        first, stop = self._routing.key_ranges[self.name].bounds[holder : holder + 2]
        return (first <= keys) & (keys < stop)

    def stats(self) -> IdStats:
        """Those of the first column shards that this rank has, so that the ranks' add up to the table's."""
        shards = [shard for own in self.holders.values() for shard in own if shard.columns.start == 0]
        return sum((directory_of(shard).stats for shard in shards), IdStats())

    def _matrix(self, height: int, width: int, parts: Sequence[_Part]) -> LocalTable:
        return LocalTable(self.name, (height, width), torch.int64, [0], {}, parts)

    def _entries(self, part: str, per_row: int) -> LocalTable:
        parts = []
        for shards in self.holders.values():
            rows, directories = shards[0].rows, list(map(directory_of, shards))
            calls = partial(directories[0].read, part == WAITING), partial(_write_all, directories, part == WAITING)
            parts.append(_Part(range(rows.start * per_row, rows.stop * per_row), range(2), *calls))
        return self._matrix(self.capacity * per_row, 2, parts)

    def _counts_of(self, holder: int) -> _Part:
        directories = list(map(directory_of, self.holders[holder]))

        def get(_: slice) -> Ints:
            return np.array([[directories[0].now, *astuple(directories[0].stats)[1:]]])

        def put(_: slice, values: Ints) -> None:
            now, admitted, evicted, missed = values[0].tolist()
            for directory in directories:
                directory.now, directory.stats = now, IdStats(admitted - evicted, admitted, evicted, missed)

        return _Part(range(holder, holder + 1), range(4), get, put)

    def _put_bounds(self, _: slice, bounds: Ints) -> None:
        if not np.array_equal(bounds[:, 0], self.row_bounds):
            raise InvalidInput(f"table {self.name!r}: {ANOTHER_SPLIT}")
        if not np.array_equal(bounds, self.bounds):
            self._drop_prefetches()
            self._input_dist.reroute(self.name, IdRanges(bounds[:, 1].tolist(), is_hashed=True))


def directory_of(shard: HeldShard) -> Directory:
    return cast(RawLookup, shard.lookup).directories[shard.place]


def _write_all(directories: Sequence[Directory], is_waiting: bool, slots: slice, entries: Ints) -> None:
    for directory in directories:
        directory.write(is_waiting, slots, entries)
