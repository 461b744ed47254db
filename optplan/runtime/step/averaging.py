"""Averages the replicas' weights and optimizer state, and sends only the rows that any of them has touched."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from optplan.models.common.enums import ComputeKernel, Device
from optplan.models.costs import wire
from optplan.models.costs.memory import BLOCK_BYTES
from optplan.models.costs.replicas import PIECES_PER_BLOCK, is_whole_cheaper, replicas_in_a_pod
from optplan.models.inputs.job import Job
from optplan.runtime.comm.all_reduce import all_reduce
from optplan.runtime.comm.buffers import Buffers
from optplan.runtime.comm.ranks import Guard, Ranks
from optplan.runtime.comm.tensors import gather_segments
from optplan.runtime.lookups.base import Context, LocalShard, Lookup, row_chunks
from optplan.runtime.lookups.initial_weights import key_of
from optplan.runtime.lookups.tbe import TORCH_TYPES
from optplan.runtime.lookups.touched import TouchedRows
from optplan.runtime.lookups.updates import Rows, rounded
from optplan.runtime.routing.lookup_kinds import LookupKind


class _Piece(NamedTuple):
    """Some rows of a shard, and the widths of its weights and of each optimizer state."""

    lookup: Lookup
    shard: int
    rows: Tensor
    widths: list[int]


class Averager:
    """Its work and memory grow with the ids of the steps, and not with the tables.

    A row that no replica has touched is the same in all. A rank does not see the ids of other ranks' batches in a
    data-parallel table, so such a table is averaged whole.

    Args:
        guard: Makes the work within it fail on every rank if it fails on one, where it can fail at all.
        table_steps: The number of updates that each table has had.

    Attributes:
        updates: How many of those each has had since the last averaging.
        touched: The rows that this rank has stepped since then.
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
        self._is_unlisted = False  # whether rows may differ that the record lacks
        trained = {kind: lookup for kind, lookup in lookups.items() if not kind.settings.frozen}
        sparse = [lookup for kind, lookup in trained.items() if kind.kernel is not ComputeKernel.DENSE]
        self.touched = TouchedRows(sparse, context.device)
        self._shards = self.touched.shards
        self._dense = [lookup for kind, lookup in trained.items() if kind.kernel is ComputeKernel.DENSE]
        shards = [lookup.shards[place] for lookup, place in self._shards]
        self._rows = np.array([shard.rows for shard in shards], np.int64)
        self._row_bytes = wire.FP32_BYTES * np.array([sum(_widths(shard)) for shard in shards], np.int64)
        self._id_type = torch.int32 if wire.id_bytes(job) == 4 else torch.int64
        self._block_values = BLOCK_BYTES[Device(context.device.type)] // wire.FP32_BYTES
        # The copies must not sum what one of them failed to read from a disk.
        uses_files = any(kind.kernel is ComputeKernel.KEY_VALUE for kind in trained)
        self._block_guard: Guard = copies.together if uses_files else nullcontext

    @property
    def steps(self) -> int:
        """The most updates that any table has had since the last averaging."""
        return max(self.updates.values(), default=0)

    def after_step(self, tables: Iterable[str], buffers: Buffers) -> None:
        self.updates.update(iter(tables))
        if self.steps >= self._job.sync_every:
            self.average(buffers)

    def average(self, buffers: Buffers) -> None:
        """After a failure the record stays, so that the next call averages their rows."""
        with self._guard():
            for block in _blocks(self._pieces(), self._block_values):
                self._average_block(block, buffers)
        self.forget()

    def forget(self) -> None:
        """Is called when the replicas are equal."""
        self.updates, self._is_unlisted = Counter(), False
        self.touched.clear()

    def resume(self, table: str, updates: int) -> None:
        """Is called when a table has been loaded as it was after this many updates, whose rows are unknown."""
        self.updates[table], self._is_unlisted = updates, self._is_unlisted or updates > 0
        if not self.steps:
            self.forget()

    def _pieces(self) -> Iterator[_Piece]:
        """The rows to average, in the same order on all copies."""
        touched = [None] * len(self._shards) if self._is_unlisted else [] if self.touched.is_empty else self._touched()
        dense = [((lookup, place), None) for lookup in self._dense for place in range(len(lookup.shards))]
        for (lookup, place), rows in (*zip(self._shards, touched, strict=False), *dense):
            shard = lookup.shards[place]
            widths, count = _widths(shard), shard.rows if rows is None else len(rows)
            for start, stop in row_chunks(0, count, sum(widths), self._block_values // PIECES_PER_BLOCK):
                some = torch.arange(start, stop, device=self._context.device) if rows is None else rows[start:stop]
                yield _Piece(lookup, place, some, widths)

    def _touched(self) -> list[Tensor | None]:
        """The rows of each shard that any copy has touched, or `None` where the whole shard is less to send."""
        copies, own = self._copies, self.touched.distinct()
        counts = copies.joined(own.counts, [len(self._rows)] * copies.size).cpu().numpy().reshape(copies.size, -1)
        is_whole = is_whole_cheaper(self._job, self._rows, self._row_bytes, counts.max(0), counts.sum(0))
        if is_whole.all():
            return [None] * len(is_whole)
        listed = gather_segments(own.ids[: counts[copies.rank].sum()], counts[copies.rank], np.flatnonzero(~is_whole))
        counts *= ~is_whole
        union = self.touched.union(copies.joined(listed.to(self._id_type), counts.sum(1).tolist()), counts)
        sizes = union.counts.tolist()
        by_shard = union.ids[: sum(sizes)].split_with_sizes(sizes)
        return [None if whole else rows for whole, rows in zip(is_whole.tolist(), by_shard, strict=True)]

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
                weights = rounded(weights, TORCH_TYPES[shard.table.dtype], key, rows)
                if lookup.note_rows:  # other replicas' steps change rows, and so may rounding in a mean of equal ones
                    lookup.note_rows(place, rows[(weights != lookup.gather(place, rows)[0]).any(1)])
                lookup.scatter(place, rows, [weights, *states])


def _widths(shard: LocalShard) -> list[int]:
    return [shard.width, *shard.state_widths(shard.width)]


def _blocks(pieces: Iterable[_Piece], values: int) -> Iterator[list[_Piece]]:
    block: list[_Piece] = []
    room = values
    for piece in pieces:
        size = len(piece.rows) * sum(piece.widths)
        if block and size > room:
            yield block
            block, room = [], values
        block.append(piece)
        room -= size
    if block:
        yield block
