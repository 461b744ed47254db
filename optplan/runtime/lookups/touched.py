"""The record of the rows that have changed, which the averaging of replicas and `publish` both keep."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from optplan.models.common.arrays import Ints
from optplan.runtime.comm.compiled import compiled
from optplan.runtime.comm.deduplicate import Deduplicator
from optplan.runtime.comm.id_ranges import IdRanges
from optplan.runtime.comm.tensors import gather_segments, segment_numbers, starts_of, to_device
from optplan.runtime.lookups.base import Bags, Lookup

LEAST_ROOM = 2**20  # bytes that the lists may take, however few rows there are
_BYTES_OF_A_LIST = 512  # besides its ids


class Touched(NamedTuple):
    """The distinct rows of each shard in turn. On a GPU meaningless ones may follow, and `counts` is still there."""

    ids: Tensor
    counts: Tensor


class TouchedRows:
    """Some rows of some lookups, and for raw ids perhaps the one after a shard's last, which stands for no row.

    It lists them until a byte for each row is less, and then marks them: with a byte on a GPU, and on the CPU with a
    bit, which misses the cache less. So its memory is bounded, and its work grows only with the ids that it is given.

    Attributes:
        shards: The lookup of each shard, and its place there.
    """

    def __init__(self, lookups: Iterable[Lookup], device: torch.device) -> None:
        self.shards: list[tuple[Lookup, int]] = []
        self._device, self._shard_of_feature = device, {}
        for lookup in lookups:
            features = [len(shard.table.feature_names) for shard in lookup.shards]
            self._shard_of_feature[lookup] = len(self.shards) + np.arange(len(features)).repeat(features)
            self.shards += [(lookup, place) for place in range(len(features))]
        sizes = [lookup.shards[place].rows + 1 for lookup, place in self.shards]
        self._starts = starts_of(np.array(sizes, np.int64))
        self._deduplicator = Deduplicator([IdRanges((0, size)) for size in sizes], device)
        self.clear()

    @property
    def is_empty(self) -> bool:
        """Whether nothing has been noted, not even an empty batch."""
        return self._marks is None and not self._lists

    def clear(self) -> None:
        self._lists: list[tuple[Tensor, Ints, Ints]] = []  # ids, the size of each segment, and its shard
        self._marks: Tensor | None = None
        self._room = max(int(self._starts[-1]), LEAST_ROOM)

    def note_bags(self, lookup: Lookup, bags: Bags) -> None:
        """It passes over those of any other lookup than its own."""
        if lookup in self._shard_of_feature:
            self._note(bags.ids, bags.counts, self._shard_of_feature[lookup])

    def note_rows(self, lookup: Lookup, place: int, rows: Tensor) -> None:
        self._note(rows, np.array([len(rows)]), self._shard_of_feature[lookup][:1] + place)

    def distinct(self) -> Touched:
        """The record must not be empty."""
        if self._marks is None:
            ids, sizes, shards = zip(*self._lists, strict=True)
            return self._distinct(torch.cat(ids), np.concatenate(sizes), np.concatenate(shards))
        marked, starts = _marked(self._marks), to_device(self._starts, self._device)
        ends = torch.searchsorted(marked, starts)
        return Touched(marked - starts.index_select(0, segment_numbers(ends[1:], len(marked))), ends.diff())

    def union(self, ids: Tensor, counts: Ints) -> Touched:
        """`ids` are the rows of some records like this one, and `counts` has a row for each record."""
        return self._distinct(ids, counts.ravel(), np.tile(np.arange(len(self.shards)), len(counts)))

    def _distinct(self, ids: Tensor, sizes: Ints, shards: Ints) -> Touched:
        totals = np.bincount(shards, sizes, len(self.shards)).astype(np.int64)
        found = self._deduplicator.run(gather_segments(ids, sizes, shards.argsort(kind="stable")), totals)
        return Touched(found.ids, found.counts)

    def _note(self, ids: Tensor, sizes: Ints, shards: Ints) -> None:
        if self._marks is not None:
            self._mark(self._marks, ids, sizes, shards)
            return
        self._lists.append((ids.clone(), sizes.copy(), shards))  # a view would hold on to all of a step's inputs
        self._room -= ids.nbytes + sizes.nbytes + _BYTES_OF_A_LIST
        if self._room < 0:
            size = int(self._starts[-1]) // 8 + 1 if self._device.type == "cpu" else int(self._starts[-1])
            marks = torch.zeros(size, dtype=torch.uint8, device=self._device)
            for each in self._lists:
                self._mark(marks, *each)
            self._lists, self._marks = [], marks

    def _mark(self, marks: Tensor, ids: Tensor, sizes: Ints, shards: Ints) -> None:
        if marks.is_cpu:
            _mark(marks.numpy(), ids.numpy(), sizes, shards, self._starts)
        else:
            ends, starts = to_device(np.stack([sizes.cumsum(), self._starts[shards]]), self._device)
            marks.index_fill_(0, starts.index_select(0, segment_numbers(ends, len(ids))).add_(ids), 1)


def _marked(marks: Tensor) -> Tensor:
    if not marks.is_cpu:
        return marks.nonzero().view(-1)
    used = np.flatnonzero(marks.numpy())
    bits = np.flatnonzero(np.unpackbits(marks.numpy()[used], bitorder="little"))
    return torch.from_numpy(8 * used[bits >> 3] + (bits & 7))


@compiled
def _mark(marks: np.ndarray, ids: np.ndarray, sizes: Ints, shards: Ints, starts: Ints) -> None:
    done = 0
    for segment in range(len(sizes)):
        start, rows = starts[shards[segment]], ids[done : done + sizes[segment]]
        for index in range(len(rows)):
            row = start + rows[index]
            marks[np.uint64(row >> 3)] |= 1 << (row & 7)
        done += len(rows)
