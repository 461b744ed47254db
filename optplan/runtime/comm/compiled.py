"""What the runtime's compiled loops share. They release the GIL, so that a prefetch runs beside the step."""

from typing import Any

import numpy as np
from llvmlite import ir  # type: ignore[import-untyped]
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from optplan.models.common.arrays import Ints

NOWHERE = -1
AHEAD = 12  # a loop that jumps about a large array asks for the memory that it needs this many turns later

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
_LINE_BYTES = 64
_MOST_BYTES_AHEAD = 1024  # the processor follows a longer row by itself

compiled = njit(cache=True, nogil=True, error_model="numpy")


@intrinsic
def touch_soon(_: Any, address: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, arguments: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = builder.module.declare_intrinsic("llvm.prefetch", [cgutils.voidptr_t], kind)
        for_reading, keep_close, is_data = (cgutils.int32_t(flag) for flag in (0, 3, 1))
        builder.call(function, [builder.inttoptr(arguments[0], cgutils.voidptr_t), for_reading, keep_close, is_data])

    return types.void(types.int64), emit


@compiled
def address_of(array: NDArray[Any], row: int) -> int:
    return np.int64(array.ctypes.data) + row * array.strides[0]  # type: ignore[return-value]


@compiled
def touch_row_soon(array: NDArray[Any], row: int) -> None:
    start = address_of(array, row)
    for address in range(start & -_LINE_BYTES, start + min(array.strides[0], _MOST_BYTES_AHEAD), _LINE_BYTES):
        touch_soon(address)


@compiled
def hash_of(value: int) -> int:
    """Returns a Fibonacci hash of 32 bits."""
    return np.int64(np.uint64(value) * _GOLDEN_RATIO >> np.uint64(32))  # type: ignore[return-value]


@compiled
def distinct(ids: NDArray[Any]) -> tuple[Ints, NDArray[np.int32]]:
    """The distinct ids in order of first use, and the place of each id among them."""
    size = 16
    while size < 2 * len(ids):
        size *= 2
    buckets = np.full(size, NOWHERE, np.int32)
    rows, places = np.empty(len(ids), np.int64), np.empty(len(ids), np.int32)
    count = 0
    for index in range(len(ids)):
        row = ids[index]
        bucket = hash_of(row) * size >> 32
        while buckets[bucket] != NOWHERE and rows[buckets[bucket]] != row:
            bucket = (bucket + 1) & (size - 1)
        if buckets[bucket] == NOWHERE:
            buckets[bucket], rows[count] = count, row
            count += 1
        places[index] = buckets[bucket]
    return rows[:count], places
