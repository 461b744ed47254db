"""The `fused_uvm` kernels: rows in CUDA managed memory on the host, with or without a cache on the GPU."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from torch import Tensor

from optplan.models.common.enums import ComputeKernel
from optplan.models.costs.cache import WAYS
from optplan.runtime.lookups.base import Backward, Bags, Context, LocalShard
from optplan.runtime.lookups.fused import FusedLookup
from optplan.runtime.lookups.optimizers import OptimizerSettings
from optplan.runtime.lookups.updates import Rows, decay_rows

_CACHE_WAYS = WAYS[ComputeKernel.FUSED_UVM_CACHING]


class ManagedLookup(FusedLookup):
    cuda_location = EmbeddingLocation.MANAGED


class CachedManagedLookup(FusedLookup):
    """Uses FBGEMM's prefetch pipeline, which locks a batch's cache lines from its prefetch until its backward."""

    cuda_location = EmbeddingLocation.MANAGED_CACHING

    def __init__(self, shards: Sequence[LocalShard], context: Context) -> None:
        super().__init__(shards, context)
        self._forward_stream = torch.cuda.current_stream(context.device)
        self._prefetch_stream = self._forward_stream
        self._prefetched: tuple[Bags, Bags] | None = None
        self._is_dirty = self._is_filled = False  # a flush or a reset walks the whole cache, so neither is repeated
        self._decays: list[OptimizerSettings] = []
        self.tbe.register_full_backward_pre_hook(partial(_decay_cache, self._decays, self.rows[0]))

    def prefetch(self, bags: Bags) -> None:
        self._drop_prefetched()
        ready, self._is_filled = self.kernel_input(bags), True
        for tensor in (ready.ids, ready.offsets):
            tensor.record_stream(self._forward_stream)
        self.tbe.prefetch(ready.ids, ready.offsets, forward_stream=self._forward_stream)
        self._prefetched, self._prefetch_stream = (bags, ready), torch.cuda.current_stream(self.context.device)

    def forward(self, bags: Bags, training: bool) -> tuple[Tensor, Backward | None]:
        if self._prefetched is not None and self._prefetched[0] is bags:
            ready, self._prefetched = self._prefetched[1], None
        else:
            self._drop_prefetched()
            ready = self.kernel_input(bags)
        output, backward = self._run(ready, training)
        locations, self._is_filled = self.tbe.lxu_cache_locations, True
        if backward is None:
            self._unlock(locations)
            return output, None

        def backward_of_this_batch(gradient: Tensor) -> None:
            # FBGEMM's hook unlocks and finds again the rows of the latest forward, which may be another by now.
            self.tbe._indices, self.tbe._offsets, self.tbe.lxu_cache_locations = ready.ids, ready.offsets, locations
            self._is_dirty = True
            backward(gradient)

        return output, backward_of_this_batch

    def read(self, shard: int, start: int, stop: int) -> list[Tensor]:
        self.flush()
        return super().read(shard, start, stop)

    def write(self, shard: int, start: int, values: Sequence[Tensor]) -> None:
        self._drop_prefetched()
        self.flush()
        if self._is_filled:
            self.tbe.reset_cache_states()
            self.tbe.lxu_cache_locking_counter.zero_()
            self._is_filled = False
        super().write(shard, start, values)

    def gather(self, shard: int, rows: Tensor) -> list[Tensor]:
        """This and `scatter` go through the cache, which would otherwise start cold after every averaging."""
        locations = self._locations(shard, rows)
        weights, *states = super().gather(shard, rows)
        cached = self.tbe.lxu_cache_weights.index_select(0, locations.clamp(min=0))[:, : weights.shape[1]]
        return [torch.where(locations[:, None] < 0, weights, cached), *states]

    def scatter(self, shard: int, rows: Tensor, values: Sequence[Tensor]) -> None:
        locations, cache = self._locations(shard, rows), self.tbe.lxu_cache_weights[:, : values[0].shape[1]]
        super().scatter(shard, rows, values)
        # To leave out the missing rows would stall. Each repeats the write of a cached row, or else changes nothing.
        chosen = torch.where(locations < 0, locations.argmax(), torch.arange(len(rows), device=rows.device))
        locations, weights = locations.index_select(0, chosen), values[0].index_select(0, chosen)
        cache.index_copy_(0, locations.clamp(min=0), torch.where(locations[:, None] < 0, cache[:1], weights))

    def flush(self) -> None:
        if self._is_dirty:
            self.tbe.flush()
            torch.cuda.current_stream(self.context.device).synchronize()  # the host may read managed memory next
            self._is_dirty = False

    def _decay(self, settings: OptimizerSettings, bags: Bags) -> None:
        """Decays the rows that missed the cache now, and cached rows once FBGEMM's own hook has found them again."""
        super()._decay(settings, bags._replace(ids=torch.where(self.tbe.lxu_cache_locations < 0, bags.ids, -1)))
        self._decays.append(settings)

    def _locations(self, shard: int, rows: Tensor) -> Tensor:
        """The line of the cache that has each of these rows, or -1."""
        torch.cuda.current_stream(self.context.device).wait_stream(self._prefetch_stream)
        return self._look_in_cache(rows + self.first_rows[shard]).long()

    def _look_in_cache(self, stacked_rows: Tensor) -> Tensor:
        return torch.ops.fbgemm.lxu_cache_lookup(stacked_rows, self.tbe.lxu_cache_state, self.tbe.total_cache_hash_size)

    def _drop_prefetched(self) -> None:
        if self._prefetched is not None:
            self.tbe.timesteps_prefetched.pop(0)
            self._unlock(self.tbe.lxu_cache_locations_list.pop(0))
            self._prefetched = None

    def _unlock(self, locations: Tensor) -> None:
        torch.ops.fbgemm.lxu_cache_locking_counter_decrement(self.tbe.lxu_cache_locking_counter, locations)

    def _tbe_options(self) -> dict[str, Any]:
        sets = sum(math.ceil(shard.rows * (shard.cache_load_factor or 0) / _CACHE_WAYS) for shard in self.shards)
        return super()._tbe_options() | {"cache_sets": sets, "prefetch_pipeline": True}


def _decay_cache(decays: list[OptimizerSettings], rows: Rows, tbe: Any, _: object) -> None:
    if decays:
        decay_rows(rows._replace(values=[tbe.lxu_cache_weights]), decays.pop(), tbe.lxu_cache_locations)
