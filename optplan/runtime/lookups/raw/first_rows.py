"""Starts the rows of newly admitted ids. It gives the values of `initial_rows`, without a copy on the CPU."""

import numpy as np
import torch
from numpy.typing import NDArray

from optplan.models.common.arrays import Ints
from optplan.models.common.enums import DataType
from optplan.runtime.comm.compiled import (
    AHEAD,
    FAR_AHEAD,
    address_of,
    compiled,
    floats_at,
    inlined,
    touch_bytes_soon,
    touch_later,
    touch_soon,
)
from optplan.runtime.comm.hashing import MULTIPLIERS_64
from optplan.runtime.comm.tensors import to_device
from optplan.runtime.lookups.base import Lookup
from optplan.runtime.lookups.fused import CpuLookup
from optplan.runtime.lookups.initial_weights import MULTIPLIERS_32, initial_rows, seed_key, spread_of
from optplan.runtime.lookups.tbe import TORCH_TYPES


class FirstRows:
    """Starts the rows of one shard. `ids` has the id in each of its slots, now and later."""

    def __init__(self, lookup: Lookup, shard: int, ids: Ints) -> None:
        self._lookup, self._shard, self._ids, self._local = lookup, shard, ids, (local := lookup.shards[shard])
        self._arrays = []  # the shard's weights and state, where a compiled loop can write them
        if isinstance(lookup, CpuLookup) and local.table.dtype is DataType.FP32:
            self._arrays = [tensor.numpy() for tensor in lookup.tensors(shard)]
        self._key, self._scale = seed_key(local.table, lookup.context.seed), np.float32(spread_of(local.table) / 2**31)

    def start(self, slots: Ints, initial_sum: float) -> None:
        """`initial_sum` is the first value of the optimizer's state."""
        local, context = self._local, self._lookup.context
        if self._arrays:
            weights, *states = self._arrays
            _write_first_values(weights, slots, self._ids, self._key, local.first_column, local.width, self._scale)
            for state in states:
                _fill_rows(state, slots, local.width, float(initial_sum))
            return
        rows = initial_rows(local.table, to_device(self._ids[slots], context.device), local.columns, context.seed)
        sums = [rows.new_full([len(slots), width], initial_sum) for width in local.state_widths(local.width)]
        values = [rows.to(TORCH_TYPES.get(local.table.dtype, torch.float32)), *sums]
        self._lookup.scatter(self._shard, to_device(slots, context.device), values)


@compiled
def _mix(value: int) -> np.uint64:
    bits = np.uint64(value) * np.uint64(MULTIPLIERS_64[0])
    bits = (bits ^ (bits >> np.uint64(32))) * np.uint64(MULTIPLIERS_64[1])
    return bits ^ (bits >> np.uint64(32))


@compiled
def _write_first_values(
    weights: NDArray[np.float32], slots: Ints, ids: Ints, key: int, first_column: int, width: int, scale: np.float32
) -> None:
    columns, first, second = np.empty(width, np.uint32), np.uint32(MULTIPLIERS_32[0]), np.uint32(MULTIPLIERS_32[1])
    for column in range(width):
        columns[column] = np.uint32(_mix(first_column + column + ~key))
    start, stride = address_of(weights, 0), weights.strides[0]
    for index in range(len(slots)):
        later = slots[min(index + AHEAD, len(slots) - 1)]
        touch_soon(address_of(ids, later))
        touch_bytes_soon(start + stride * later, stride)
        row, hashed = floats_at(start + stride * slots[index]), _mix(ids[slots[index]] + key)
        low, high = np.uint32(hashed), np.uint32(hashed >> np.uint64(32))
        for column in range(width):
            # numba's operators would widen these to 64 bits, whose products take twice as long.
            bits = np.multiply(np.add(np.multiply(np.bitwise_xor(low, columns[column]), second), high), first)
            row[column] = np.float32(np.int32(_folded(np.multiply(_folded(bits), second)))) * scale


@inlined
def _folded(bits: np.uint32) -> np.uint32:
    return np.bitwise_xor(bits, np.right_shift(bits, np.uint32(16)))


@compiled
def _fill_rows(state: NDArray[np.float32], slots: Ints, width: int, value: float) -> None:
    if state.shape[1] == 1:
        for index in range(len(slots)):
            touch_later(address_of(state, 0) + 4 * slots[min(index + FAR_AHEAD, len(slots) - 1)])
            state[slots[index], 0] = value
        return
    for index in range(len(slots)):
        touch_bytes_soon(address_of(state, slots[min(index + AHEAD, len(slots) - 1)]), state.strides[0])
        for column in range(width):
            state[slots[index], column] = value
