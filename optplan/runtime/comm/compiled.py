"""What the runtime's compiled loops share. They release the GIL, so that a prefetch runs beside the step."""

from typing import Any

import numpy as np
from llvmlite import ir  # type: ignore[import-untyped]
from numba import carray, types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from optplan.models.common.arrays import Ints
from optplan.models.common.compiling import cached_njit
from optplan.runtime.comm.hashing import mixed

NOWHERE = -1
AHEAD = 12  # a loop that jumps about a large array asks for the memory that it needs this many turns later
FAR_AHEAD = 144  # the same, for `touch_later` in a loop that does little for each line

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
_BUCKETS_IN_CACHE = 2**17
_LINE_BYTES = 64
_MOST_BYTES_AHEAD = 1024  # the processor follows a longer row by itself

compiled = cached_njit(nogil=True, error_model="numpy")
inlined = cached_njit(nogil=True, error_model="numpy", inline="always")  # for what a loop calls for each row


def _prefetcher(locality: int) -> Any:
    def emit(_: Any, builder: Any, __: Any, arguments: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = builder.module.declare_intrinsic("llvm.prefetch", [cgutils.voidptr_t], kind)
        for_reading, keep_close, is_data = (cgutils.int32_t(flag) for flag in (0, locality, 1))
        builder.call(function, [builder.inttoptr(arguments[0], cgutils.voidptr_t), for_reading, keep_close, is_data])

    return intrinsic(lambda _, address: (types.void(types.int64), emit))


touch_soon, touch_later = _prefetcher(3), _prefetcher(2)  # into the first cache, and into the second


def _reader(element: Any) -> Any:
    """Makes a function that turns an address into a pointer, whose indices are neither checked nor wrapped."""
    pointer = types.CPointer(element)

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return intrinsic(lambda _, address: (pointer(types.int64), emit))


floats_at, halves_at, ints_at, longs_at = map(_reader, (types.float32, types.uint16, types.int32, types.int64))


@intrinsic
def from_half(_: Any, bits: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        return builder.fpext(builder.bitcast(arguments[0], ir.HalfType()), ir.FloatType())

    return types.float32(types.uint16), emit


@intrinsic
def to_half(_: Any, value: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        return builder.bitcast(builder.fptrunc(arguments[0], ir.HalfType()), ir.IntType(16))

    return types.uint16(types.float32), emit


@compiled
def address_of(array: NDArray[Any], row: int) -> int:
    return np.int64(array.ctypes.data) + row * array.strides[0]  # type: ignore[return-value]


@inlined
def side_by_side(address: int, step: int, width: int, scratch: int) -> int:
    """The address of a row of floats that are `step` bytes apart, or of its copy in `scratch` if they do not touch.

    The gradient of a sum has steps of zero, and torch's contiguous copy of it would be as large as the outputs.
    """
    if step == 4:
        return address
    row = carray(floats_at(scratch), width)
    for column in range(width):
        row[column] = floats_at(address + column * step)[0]
    return scratch


@compiled
def touch_row_soon(array: NDArray[Any], row: int) -> None:
    touch_bytes_soon(address_of(array, row), array.strides[0])


@inlined
def touch_bytes_soon(start: int, size: int) -> None:
    for address in range(start & -_LINE_BYTES, start + min(size, _MOST_BYTES_AHEAD), _LINE_BYTES):
        touch_soon(address)


@compiled
def hash_of(value: int) -> int:
    """Returns a Fibonacci hash of 32 bits."""
    return np.int64(np.uint64(value) * _GOLDEN_RATIO >> np.uint64(32))  # type: ignore[return-value]


@compiled
def distinct(ids: NDArray[Any]) -> tuple[Ints, NDArray[np.int32]]:
    """The distinct ids in order of first use, and the place of each id among them."""
    size = 16
    while size < 2 * len(ids) or size < min(8 * len(ids), _BUCKETS_IN_CACHE):
        size *= 2
    # Only a collision takes a branch, since nothing predicts whether an id is new. An empty bucket points to row 0,
    # which is made to match.
    buckets = np.zeros(size, np.uint32)
    rows, places = np.empty(len(ids) + 1, np.int64), np.empty(len(ids), np.int32)
    count, last = np.uint32(0), np.uint64(size - 1)
    for index in range(len(ids)):
        row = rows[0] = ids[index]
        bucket = mixed(row) & last
        while rows[buckets[bucket]] != row:
            bucket = (bucket + np.uint64(1)) & last
        is_new = np.uint32(buckets[bucket] == 0)
        count = np.uint32(count + is_new)
        place = np.uint32(buckets[bucket] + is_new * count)
        buckets[bucket], rows[place], places[index] = place, row, place - 1
    return rows[1 : count + 1], places
