"""The `fused_uvm` kernels: rows in CUDA managed memory on the host, with or without a cache on the GPU."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from torch import Tensor

from optplan.models.common.enums import ComputeKernel
from optplan.models.costs.cache import WAYS
from optplan.runtime.lookups.base import Bags, Context, LocalShard
from optplan.runtime.lookups.fused import CudaLookup
from optplan.runtime.lookups.optimizers import OptimizerSettings

_CACHE_WAYS = WAYS[ComputeKernel.FUSED_UVM_CACHING]


class ManagedLookup(CudaLookup):
    location = EmbeddingLocation.MANAGED


class CachedManagedLookup(CudaLookup):
    """Uses FBGEMM's prefetch pipeline, which locks a batch's cache lines from its prefetch until its update."""

    location = EmbeddingLocation.MANAGED_CACHING

    def __init__(self, shards: Sequence[LocalShard], context: Context) -> None:
        super().__init__(shards, context)
        self._forward_stream = torch.cuda.current_stream(context.device)
        self._prefetch_stream = self._forward_stream
        self._prefetched: tuple[Bags, Bags] | None = None
        self._is_dirty = self._is_filled = False  # a flush or a reset walks the whole cache, so neither is repeated

    def prefetch(self, bags: Bags) -> None:
        self._drop_prefetched()
        ready, self._is_filled = self.kernel_input(bags), True
        for tensor in (ready.ids, ready.offsets):
            tensor.record_stream(self._forward_stream)
        self.tbe.prefetch(ready.ids, ready.offsets, forward_stream=self._forward_stream)
        self._prefetched, self._prefetch_stream = (bags, ready), torch.cuda.current_stream(self.context.device)

    def forward(self, bags: Bags, expected: OptimizerSettings | None = None) -> Tensor:
        self._drop_recorded()
        if self._prefetched is not None and self._prefetched[0] is bags:
            ready, self._prefetched = self._prefetched[1], None
        else:
            self._drop_prefetched()
            ready = self.kernel_input(bags)
        output, self._is_filled = self._run(bags, ready, expected), True
        if self._recorded is None:
            self._unlock(self.tbe.lxu_cache_locations)
        return output

    def update(self, bags: Bags, gradient: Tensor, settings: OptimizerSettings) -> None:
        self._is_dirty = True
        super().update(bags, gradient, settings)

    def read(self, shard: int, start: int, stop: int) -> list[Tensor]:
        self.flush()
        return super().read(shard, start, stop)

    def write(self, shard: int, start: int, values: Sequence[Tensor]) -> None:
        self._drop_prefetched()
        self._drop_recorded()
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
        # Through `.data`, since FBGEMM saves the cache for backward, and autograd would refuse it after this write.
        locations, cache = self._locations(shard, rows), self.tbe.lxu_cache_weights.data[:, : values[0].shape[1]]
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

    def _is_fused(self, settings: OptimizerSettings) -> bool:
        """A decay beside the kernel would have to find its rows in the cache, while a prefetch moves them."""
        return super()._is_fused(settings) and not self._decays_apart(settings)

    def _drop_recorded(self) -> None:
        if self._recorded is not None:  # its backward would have unlocked them
            self._unlock(self.tbe.lxu_cache_locations)
        super()._drop_recorded()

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
