"""Small operations on tensors that work alike on every device."""

import math
import mmap
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache

import fbgemm_gpu  # noqa: F401  (registers torch.ops.fbgemm)
import numpy as np
import torch
from torch import Tensor

from optplan.models.common.arrays import Ints
from optplan.runtime.comm.compiled import compiled

_MAPPED_BYTES = 2**24  # below this, malloc's reuse saves more time than it costs memory
_LONGEST_SEGMENT = 1024  # FBGEMM gives a segment 64 threads on CUDA, so a longer one is cut into pieces
_UPLOADS = 32  # more than a step makes

Upload = Callable[[np.ndarray], Tensor]


def empty(shape: Sequence[int], device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """An unfilled tensor, on huge pages if it is large: these take fewer page faults and fewer TLB misses."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < _MAPPED_BYTES:
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.frombuffer(mapped(size), dtype=dtype).view(shape)


def mapped(size: int) -> mmap.mmap:
    """Memory that goes back to the system when it is freed. malloc would keep blocks of up to 32 MiB."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if sys.platform == "linux":
        with suppress(OSError):  # the kernel has no huge pages
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def offsets_of(lengths: Tensor) -> Tensor:
    """Where each bag starts, and where the last ends. The sum must fit the type of `lengths`."""
    return torch.ops.fbgemm.asynchronous_complete_cumsum(lengths)


def starts_of(sizes: Ints) -> Ints:
    """Where each segment starts, and where the last ends, for sizes that are known on the host."""
    starts = np.zeros(len(sizes) + 1, np.int64)
    sizes.cumsum(out=starts[1:])
    return starts


def reduce_segments(operation: np.ufunc, values: np.ndarray, sizes: Ints) -> np.ndarray:
    """Reduces each consecutive segment to one value, and an empty one to 0."""
    reduced, filled = np.zeros(len(sizes), values.dtype), sizes > 0
    reduced[filled] = operation.reduceat(values, starts_of(sizes)[:-1][filled])
    return reduced


def segment_numbers(ends: Tensor, total: int) -> Tensor:
    """The segment that each of `total` places is in. On CUDA, `repeat_interleave` gives a segment only 32 threads."""
    return torch.searchsorted(ends, torch.arange(total, device=ends.device), right=True)


def gather_segments(values: Tensor, sizes: Ints, order: Ints, upload: Upload | None = None) -> Tensor:
    """Cuts `values` into consecutive segments of these sizes, and joins those that `order` lists. May be a view."""
    start, total = _span(sizes, order)
    if start >= 0:
        return values if total == len(values) else values.narrow(0, start, total)
    if values.is_cpu:
        gathered = empty([total], values.device, values.dtype)
        _gather(values.numpy().view(np.uint8), sizes * values.itemsize, order, gathered.numpy().view(np.uint8))
        return gathered
    pieces, chosen = _in_pieces(sizes, order)
    both = np.append(pieces.view(np.int32), chosen)
    on_device = upload(both) if upload else to_device(both, values.device)
    lengths, permute = on_device.split_with_sizes([2 * len(pieces), len(chosen)])
    return torch.ops.fbgemm.permute_1D_sparse_data(permute, lengths.view(torch.int64), values, None, total)[1]


def ranges(starts: Tensor, sizes: Tensor, total: int) -> Tensor:
    """Counts up from each start for its size, and joins the results. `total` is the sum of the sizes, of bags."""
    shifts = (starts - offsets_of(sizes)[:-1]).repeat_interleave(sizes, output_size=total)
    return shifts.add_(torch.arange(total, device=starts.device))


def to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Moves values to a device, without waiting for the work that a GPU's stream already has.

    An upload from pageable memory may wait, and the caller may reuse pinned memory of its own before the upload has
    run. So the values are first copied to new pinned memory, which torch caches.
    """
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(values)
    if device.type == "cpu" or not tensor.is_cpu:
        return tensor.to(device)
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    if isinstance(values, Tensor):
        pinned.copy_(values)
    else:
        pinned.numpy()[...] = values
    return pinned.to(device, non_blocking=True)


def remembering_upload(device: torch.device) -> Upload:
    """A `to_device` for small arrays that may be the same in every step. Its results must not be changed."""

    @lru_cache(_UPLOADS)
    def upload(data: bytes, dtype: np.dtype, shape: tuple[int, ...]) -> Tensor:
        return to_device(np.frombuffer(data, dtype).reshape(shape).copy(), device)

    return lambda array: upload(array.tobytes(), array.dtype, array.shape)


@compiled
def _span(sizes: Ints, order: Ints) -> tuple[int, int]:
    """Where these segments start if they follow each other, or else -1, and their total size."""
    ends, start, total = np.cumsum(sizes), 0, 0
    for segment in order:
        if sizes[segment] and not total:
            start = ends[segment] - sizes[segment]
        total += sizes[segment]
        if sizes[segment] and start >= 0 and ends[segment] != start + total:
            start = -1
    return start, total


@compiled
def _gather(values: np.ndarray, sizes: Ints, order: Ints, gathered: np.ndarray) -> None:
    ends, done = np.cumsum(sizes), 0
    for segment in order:
        source, target = values[ends[segment] - sizes[segment] : ends[segment]], gathered[done:]
        for index in range(len(source)):
            target[index] = source[index]
        done += len(source)


def _in_pieces(sizes: Ints, order: Ints) -> tuple[Ints, np.ndarray]:
    """The sizes and the order that gather the same values from short segments."""
    counts = -(-sizes // _LONGEST_SEGMENT)
    firsts, wanted = starts_of(counts), starts_of(counts[order])
    pieces = np.full(firsts[-1], _LONGEST_SEGMENT)
    pieces[firsts[1:][counts > 0] - 1] = (sizes[counts > 0] - 1) % _LONGEST_SEGMENT + 1
    return pieces, ((firsts[order] - wanted[:-1]).repeat(counts[order]) + np.arange(wanted[-1])).astype(np.int32)
