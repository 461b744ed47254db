"""Runs the in-memory lookup over the slots of row caches, with each id replaced by its slot."""

import threading
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from optplan.models.common.arrays import Ints
from optplan.models.common.enums import ComputeKernel
from optplan.models.common.errors import InvalidInput
from optplan.models.costs.cache import BATCHES_IN_FLIGHT, WAYS, slots_for
from optplan.runtime.comm.compiled import distinct
from optplan.runtime.comm.tensors import starts_of, to_device
from optplan.runtime.lookups.base import Bags, Context, LocalShard, Lookup
from optplan.runtime.lookups.cache import kernels
from optplan.runtime.lookups.cache.counters import Counters
from optplan.runtime.lookups.cache.folder import Folder, MappedFile, StorageError
from optplan.runtime.lookups.cache.row_cache import RowCache, ScratchPadFull
from optplan.runtime.lookups.cache.row_layout import RowLayout
from optplan.runtime.lookups.cache.row_store import RowStore
from optplan.runtime.lookups.cache.slots import slots_of
from optplan.runtime.lookups.fused import FusedLookup, fused_lookup
from optplan.runtime.lookups.gradients import BagGradients
from optplan.runtime.lookups.optimizers import OptimizerSettings
from optplan.runtime.lookups.updates import update_by_rows


class _Request:
    """Some bags, with the distinct rows that they ask of each shard.

    `slots` is empty unless the rows are pinned. Once the request is current, `by_slot` has their slots for ids.
    """

    def __init__(self, bags: Bags, first_features: list[int]) -> None:
        self.bags = self.by_slot = bags
        self.slots: list[Ints] = []
        ids = bags.ids.cpu().numpy()
        self._edges = starts_of(bags.counts)[first_features].tolist()
        found = [distinct(ids[start:stop]) for start, stop in pairwise(self._edges)]
        self.rows, self._places = zip(*found, strict=True)

    def bags_of_slots(self) -> Bags:
        ids = torch.empty_like(self.bags.ids, device="cpu").numpy()
        for slots, places, start in zip(self.slots, self._places, self._edges, strict=False):
            kernels.spread(slots, places, ids[start:])
        return self.bags._replace(ids=to_device(ids, self.bags.ids.device))


class KeyValueLookup(Lookup):
    """At most two batches have their rows pinned: the one that awaits its update, and the one that is prefetched.

    A forward unpins the batch before it. An update of any other bags finds their distinct rows
    wherever they are by then. The lock is held for every use of the caches, but not while the TBE runs.
    """

    def __init__(self, shards: Sequence[LocalShard], context: Context) -> None:
        super().__init__(shards, context)
        if context.storage_dir is None:
            raise InvalidInput(f"table {shards[0].table.name!r} uses the key_value kernel, which needs a storage_dir")
        self._layouts = [RowLayout(shard, context) for shard in shards]
        self._first_features = [0, *accumulate(len(shard.table.feature_names) for shard in shards)]
        self._lock = threading.Lock()
        self._current: _Request | None = None
        self._prefetched: _Request | None = None

        folder = Folder.of(context.storage_dir, context.rank)
        kernel = ComputeKernel.KEY_VALUE
        cached = [int(slots_for(kernel, shard.rows * (shard.cache_load_factor or 1))) for shard in shards]
        self._fused = self._new_fused([rows + shard.scratch_rows for rows, shard in zip(cached, shards, strict=True)])
        sizes = [RowStore.file_bytes(shard.rows, self._layouts[index].bytes) for index, shard in enumerate(shards)]
        self._file = MappedFile(folder, sum(sizes))
        self.caches = []
        for index, (layout, start) in enumerate(zip(self._layouts, accumulate(sizes, initial=0), strict=False)):
            store = RowStore(self._file, start, shards[index].rows, layout.bytes, layout.first_entries)
            self.caches.append(RowCache(store, slots_of(self._fused.tensors(index)), cached[index], WAYS[kernel]))

    def initialize(self, shard: int) -> None:
        """Rows get their weights on first touch."""

    def prefetch(self, bags: Bags) -> None:
        request = _Request(bags, self._first_features)
        # The forward tries again: it can make room, and it is where every rank hears of an error.
        with self._lock, suppress(ScratchPadFull, StorageError):
            dropped, self._prefetched = self._prefetched, request
            self._unpin(dropped)
            self._pin(request, may_grow=False)

    def forward(self, bags: Bags, expected: OptimizerSettings | None = None) -> Tensor:
        with self._lock:
            self._file.check()
            request, self._prefetched = self._prefetched, None
            if request is None or request.bags is not bags:
                self._unpin(request)
                request = _Request(bags, self._first_features)
            self._make_current(request, may_grow=True)
        output = self._fused.forward(request.by_slot, expected)
        if expected is None:
            self._finish(request, changed=False)
        return output

    def update(self, bags: Bags, gradient: Tensor, settings: OptimizerSettings) -> None:
        request = self._current
        try:
            if request is None or request.bags is not bags:
                request = _Request(bags, self._first_features)
                with self._lock:
                    self._make_current(request, may_grow=False)
        except ScratchPadFull:  # the plan has no room for the rows of several batches at once
            update_by_rows(BagGradients(self, bags, gradient), settings)
        else:
            self._fused.update(request.by_slot, gradient, settings)
            self._finish(request, changed=True)

    def read(self, shard: int, start: int, stop: int) -> list[Tensor]:
        return self.gather(shard, torch.arange(start, stop, device="cpu"))

    def write(self, shard: int, start: int, values: Sequence[Tensor]) -> None:
        self.scatter(shard, torch.arange(start, start + len(values[0]), device="cpu"), values)

    def gather(self, shard: int, rows: Tensor) -> list[Tensor]:
        with self._lock:
            values = self._layouts[shard].views(self.caches[shard].read(rows.cpu().numpy()))
        return [tensor.to(self.context.device) for tensor in values]

    def scatter(self, shard: int, rows: Tensor, values: Sequence[Tensor]) -> None:
        numbers = rows.cpu().numpy()
        with self._lock:
            entries = self.caches[shard].read(numbers, initialize=False)
            for view, value in zip(self._layouts[shard].views(entries), values, strict=False):
                view.copy_(value.detach())
            self.caches[shard].write(numbers, entries)

    def flush(self) -> None:
        with self._lock:
            self._file.check()
            for cache in self.caches:
                cache.flush()
            self._file.sync()

    def close(self) -> None:
        with self._lock:
            self._file.remove()

    def _make_current(self, request: _Request, *, may_grow: bool) -> None:
        self._unpin(self._current)
        self._current = None
        if not request.slots:
            self._pin(request, may_grow=may_grow)
        self._current, request.by_slot = request, request.bags_of_slots()

    def _finish(self, request: _Request, *, changed: bool) -> None:
        if self.context.device.type == "cuda":  # once they are unpinned, another stream may replace these rows
            torch.cuda.current_stream(self.context.device).synchronize()
        with self._lock, suppress(StorageError):  # the next call raises it, and then on every rank
            self._current = None
            self._unpin(request, changed=changed)

    def _pin(self, request: _Request, *, may_grow: bool) -> None:
        """Pins the rows of every shard, or of none."""
        try:
            while (shard := len(request.slots)) < len(self.caches):
                try:
                    request.slots.append(self.caches[shard].pin(request.rows[shard]))
                except ScratchPadFull as full:
                    if not may_grow:
                        raise
                    self._grow(shard, full.rows, request)
        except BaseException:
            self._unpin(request)
            raise

    def _unpin(self, request: _Request | None, *, changed: bool = False) -> None:
        if request is not None:
            pinned, request.slots = request.slots, []
            for cache, slots in zip(self.caches, pinned, strict=False):
                cache.unpin(slots, changed=changed)

    def _grow(self, shard: int, needed: int, request: _Request) -> None:
        """Rebuilding the TBE is slow, so every scratch pad gets room for two batches such as this one."""
        old = self._fused
        warnings.warn(
            f"table {self.shards[shard].table.name!r}: a batch has more ids than its plan expects, so the scratch pad "
            "grows beyond the planned memory; plan with the true batch size and pooling factors",
            stacklevel=2,
        )
        sizes = []
        for index, cache in enumerate(self.caches):
            wanted = BATCHES_IN_FLIGHT * max(len(request.rows[index]), needed * (index == shard))
            sizes.append(max(old.shards[index].rows, min(cache.cache_rows + wanted, self.shards[index].rows)))
        self._fused = self._new_fused(sizes)
        for index, cache in enumerate(self.caches):
            for larger, tensor in zip(self._fused.tensors(index), old.tensors(index), strict=True):
                larger[: len(tensor)] = tensor
            cache.grow(slots_of(self._fused.tensors(index)))

    def _new_fused(self, sizes: list[int]) -> FusedLookup:
        shards = [replace(shard, rows=size) for shard, size in zip(self.shards, sizes, strict=True)]
        return fused_lookup(shards, self.context)


def cache_counters(lookups: Iterable[Lookup]) -> dict[str, Counters]:
    """A reading for each `key_value` table, summed over its shards in these lookups."""
    totals: dict[str, Counters] = defaultdict(Counters)
    for lookup in lookups:
        if isinstance(lookup, KeyValueLookup):
            for shard, cache in zip(lookup.shards, lookup.caches, strict=True):
                totals[shard.table.name] += cache.counters
    return dict(totals)
