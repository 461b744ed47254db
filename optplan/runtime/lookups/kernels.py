"""Which lookup runs each compute kernel."""

from collections.abc import Sequence
from functools import partial

from optplan.models.common.enums import ComputeKernel
from optplan.runtime.lookups.base import Context, LocalShard, Lookup
from optplan.runtime.lookups.dense import DenseLookup, LargeDenseLookup, is_large
from optplan.runtime.lookups.fused import fused_lookup
from optplan.runtime.lookups.managed import CachedManagedLookup, ManagedLookup
from optplan.runtime.lookups.quant import QuantLookup
from optplan.runtime.lookups.raw.lookup import RawLookup
from optplan.runtime.lookups.table_settings import DEFAULT_SETTINGS, TableSettings


def make_lookup(
    kernel: ComputeKernel, shards: Sequence[LocalShard], context: Context, settings: TableSettings = DEFAULT_SETTINGS
) -> Lookup:
    make = partial(_lookup_of_rows, kernel, context)
    return RawLookup(shards, context, settings, make) if shards[0].table.is_raw else make(shards)


def _lookup_of_rows(kernel: ComputeKernel, context: Context, shards: Sequence[LocalShard]) -> Lookup:
    match kernel:
        case ComputeKernel.DENSE:
            return (LargeDenseLookup if is_large(shards[0].table) else DenseLookup)(shards, context)
        case ComputeKernel.QUANT:
            return QuantLookup(shards, context)
        case ComputeKernel.KEY_VALUE:
            from optplan.runtime.lookups.cache import KeyValueLookup  # it needs Linux, unlike the other kernels

            return KeyValueLookup(shards, context)
        case ComputeKernel.FUSED_UVM if context.device.type == "cuda":
            return ManagedLookup(shards, context)
        case ComputeKernel.FUSED_UVM_CACHING if context.device.type == "cuda":
            return CachedManagedLookup(shards, context)
        case _:  # without a GPU, rows in host memory are ordinary rows; FBGEMM's cache would return garbage
            return fused_lookup(shards, context)
