"""Averages the replicas' weights and optimizer state, and sends only the rows that any of them has touched."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from optplan.models.common.arrays import Ints
from optplan.models.common.enums import ComputeKernel
from optplan.models.costs import wire
from optplan.models.costs.memory import DENSE_GRADIENT_BYTES
from optplan.models.costs.replicas import is_whole_cheaper, replicas_in_a_pod
from optplan.models.inputs.job import Job
from optplan.runtime.comm.all_reduce import all_reduce
from optplan.runtime.comm.buffers import Buffers
from optplan.runtime.comm.deduplicate import Deduplicator, Distinct
from optplan.runtime.comm.ranks import Guard, Ranks
from optplan.runtime.comm.tensors import gather_segments, reduce_segments
from optplan.runtime.lookups.base import Bags, Context, LocalShard, Lookup, row_chunks
from optplan.runtime.lookups.initial_weights import key_of
from optplan.runtime.lookups.tbe import TORCH_TYPES
from optplan.runtime.lookups.updates import Rows, rounded
from optplan.runtime.routing.lookup_kinds import LookupKind

BLOCK_VALUES = DENSE_GRADIENT_BYTES // wire.FP32_BYTES  # the most that one all-reduce takes
MOST_LISTED_IDS = 2**22  # beyond this many, and twice those that were distinct, the lists lose their repeats


class _Piece(NamedTuple):
    """Some rows of a shard, and the widths of its weights and of each optimizer state."""

    lookup: Lookup
    shard: int
    rows: Tensor
    widths: list[int]


class Averager:
    """Lists the ids of each step, so that its work and memory grow with those and not with the tables.

    A row that no replica has touched is the same in all. A rank does not see the ids of other ranks' batches in a
    data-parallel table, so such a table is averaged whole.

    Args:
        guard: Makes the work within it fail on every rank if it fails on one, where it can fail at all.
        table_steps: The number of updates that each table has had.

    Attributes:
        updates: How many of those each has had since the last averaging.
    """

    def __init__(
        self,
        lookups: Mapping[LookupKind, Lookup],
        job: Job,
        copies: Ranks,
        guard: Guard,
        context: Context,
        table_steps: Mapping[str, int],
    ) -> None:
        self._job, self._copies, self._guard, self._context = job, copies, guard, context
        self._table_steps = table_steps
        self.updates: Counter[str] = Counter()
        self._is_unlisted = False  # whether rows may differ that no list has
        trained = {kind: lookup for kind, lookup in lookups.items() if not kind.settings.frozen}
        self._kinds = [kind for kind in trained if kind.kernel is not ComputeKernel.DENSE]
        self._shards = [(trained[kind], place) for kind in self._kinds for place in range(len(trained[kind].shards))]
        self._dense = [lookup for kind, lookup in trained.items() if kind.kernel is ComputeKernel.DENSE]
        shards = [lookup.shards[place] for lookup, place in self._shards]
        self._features = np.array([len(shard.table.feature_names) for shard in shards], np.int64)
        edges = list(accumulate((len(trained[kind].shards) for kind in self._kinds), initial=0))
        self._shards_of = {kind: slice(*bounds) for kind, bounds in zip(self._kinds, pairwise(edges), strict=True)}
        self._rows = np.array([shard.rows for shard in shards], np.int64)
        self._row_bytes = wire.FP32_BYTES * np.array([sum(_widths(shard)) for shard in shards], np.int64)
        self._deduplicator = Deduplicator([(0, shard.rows) for shard in shards], context.device)
        self._id_type = torch.int32 if wire.id_bytes(job) == 4 else torch.int64
        # The copies must not sum what one of them failed to read from a disk.
        uses_files = any(kind.kernel is ComputeKernel.KEY_VALUE for kind in trained)
        self._block_guard: Guard = copies.together if uses_files else nullcontext
        self._ids: list[Tensor] = []
        self._counts: list[Ints] = []  # of each list, by shard
        self._room = MOST_LISTED_IDS

    @property
    def steps(self) -> int:
        """The most updates that any table has had since the last averaging."""
        return max(self.updates.values(), default=0)

    def note(self, kind: LookupKind, bags: Bags) -> None:
        """Is called before the rows of these bags change."""
        if shards := self._shards_of.get(kind):
            self._ids.append(bags.ids.clone())  # a view would hold on to all of the step's inputs
            self._counts.append(np.zeros(len(self._shards), np.int64))
            self._counts[-1][shards] = reduce_segments(np.add, bags.counts, self._features[shards])
            self._room -= len(bags.ids)

    def after_step(self, tables: Iterable[str], buffers: Buffers) -> None:
        self.updates.update(iter(tables))
        if self.steps >= self._job.sync_every:
            self.average(buffers)
        elif self._room < 0:
            found = self._distinct(torch.cat(self._ids), np.stack(self._counts))
            self._counts = [found.counts.cpu().numpy()]
            self._ids = [found.ids[: self._counts[0].sum()].to(self._id_type, copy=True)]
            self._room = max(MOST_LISTED_IDS, len(self._ids[0]))

    def average(self, buffers: Buffers) -> None:
        """After a failure the lists stay, so that the next call averages their rows."""
        with self._guard():
            for block in _blocks(self._pieces()):
                self._average_block(block, buffers)
        self.forget()

    def forget(self) -> None:
        """Is called when the replicas are equal."""
        self.updates, self._ids, self._counts, self._room = Counter(), [], [], MOST_LISTED_IDS
        self._is_unlisted = False

    def resume(self, table: str, updates: int) -> None:
        """Is called when a table has been loaded as it was after this many updates, whose rows are unknown."""
        self.updates[table], self._is_unlisted = updates, self._is_unlisted or updates > 0
        if not self.steps:
            self.forget()

    def _pieces(self) -> Iterator[_Piece]:
        """The rows to average, in the same order on all copies."""
        touched = [None] * len(self._shards) if self._is_unlisted else self._touched() if self._ids else []
        dense = [((lookup, place), None) for lookup in self._dense for place in range(len(lookup.shards))]
        for (lookup, place), rows in (*zip(self._shards, touched, strict=False), *dense):
            shard = lookup.shards[place]
            widths = _widths(shard)
            for start, stop in row_chunks(0, shard.rows if rows is None else len(rows), sum(widths)):
                some = torch.arange(start, stop, device=self._context.device) if rows is None else rows[start:stop]
                yield _Piece(lookup, place, some, widths)

    def _touched(self) -> list[Tensor | None]:
        """The rows of each shard that any copy has touched, or `None` where the whole shard is less to send."""
        copies, own = self._copies, self._distinct(torch.cat(self._ids), np.stack(self._counts))
        counts = copies.joined(own.counts, [len(self._rows)] * copies.size).cpu().numpy().reshape(copies.size, -1)
        is_whole = is_whole_cheaper(self._job, self._rows, self._row_bytes, counts.max(0), counts.sum(0))
        if is_whole.all():
            return [None] * len(is_whole)
        listed = gather_segments(own.ids[: counts[copies.rank].sum()], counts[copies.rank], np.flatnonzero(~is_whole))
        counts *= ~is_whole
        union = self._distinct(copies.joined(listed.to(self._id_type), counts.sum(1).tolist()), counts)
        sizes = union.counts.tolist()
        by_shard = union.ids[: sum(sizes)].split_with_sizes(sizes)
        return [None if whole else rows for whole, rows in zip(is_whole.tolist(), by_shard, strict=True)]

    def _distinct(self, ids: Tensor, counts: Ints) -> Distinct:
        """`ids` are some lists end to end, and `counts` has a row for each, with its number of ids of each shard."""
        by_shard = np.arange(counts.size).reshape(counts.shape).T.ravel()
        return self._deduplicator.run(gather_segments(ids, counts.ravel(), by_shard), counts.sum(0))

    def _average_block(self, pieces: Sequence[_Piece], buffers: Buffers) -> None:
        sizes = [len(piece.rows) * width for piece in pieces for width in piece.widths]
        values = buffers.take([sum(sizes)])
        parts = iter(values.split_with_sizes(sizes))
        views = [[next(parts).view(-1, width) for width in piece.widths] for piece in pieces]
        with self._block_guard():
            for (lookup, place, rows, _), own in zip(pieces, views, strict=True):
                torch._foreach_copy_(own, lookup.gather(place, rows))
        for _ in all_reduce(values, self._copies, replicas_in_a_pod(self._job), buffers):
            pass
        values.div_(self._copies.size)
        with self._block_guard():
            for (lookup, place, rows, _), (weights, *states) in zip(pieces, views, strict=True):
                # Rounding FP16 weights to the nearest would undo a small update that only some replicas made.
                shard = lookup.shards[place]
                key = key_of(f"mean:{Rows.of([], shard).key_after(self._table_steps[shard.table.name])}")
                lookup.scatter(place, rows, [rounded(weights, TORCH_TYPES[shard.table.dtype], key, rows), *states])


def _widths(shard: LocalShard) -> list[int]:
    return [shard.width, *shard.state_widths(shard.width)]


def _blocks(pieces: Iterable[_Piece]) -> Iterator[list[_Piece]]:
    block: list[_Piece] = []
    room = BLOCK_VALUES
    for piece in pieces:
        size = len(piece.rows) * sum(piece.widths)
        if block and size > room:
            yield block
            block, room = [], BLOCK_VALUES
        block.append(piece)
        room -= size
    if block:
        yield block
