"""Small operations on tensors that work alike on every device."""

import math
from collections.abc import Sequence

import fbgemm_gpu  # noqa: F401  (registers torch.ops.fbgemm)
import numpy as np
import torch
from torch import Tensor

from optplan.models.common.arrays import Ints

_HUGE_PAGE_BYTES = 2**22  # NumPy asks Linux for huge pages from this size up; torch never does


def empty(shape: Sequence[int], device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """An unfilled tensor, on huge pages if it is large: these take fewer page faults and fewer TLB misses."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < _HUGE_PAGE_BYTES:
        return torch.empty(shape, dtype=dtype, device=device)
    memory = np.empty(size + 64, np.uint8)
    start = -memory.ctypes.data % 64  # rows should not straddle cache lines
    return torch.from_numpy(memory[start : start + size]).view(dtype).view(shape)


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


def segment_sums(values: Tensor, sizes: Ints) -> Tensor:
    """The sum of each consecutive segment of whole numbers, which stays on their device."""
    return offsets_of(values).index_select(0, to_device(starts_of(sizes), values.device)).diff()


def gather_segments(values: Tensor, sizes: Ints, order: Ints) -> Tensor:
    """Cuts `values` into consecutive segments of these sizes, and joins those that `order` lists. May be a view."""
    total = int(sizes[order].sum())
    if not total:
        return values[:0]
    if (order[1:] - order[:-1] == 1).all():
        return values.narrow(0, int(sizes[: order[0]].sum()), total)
    permute, lengths = (to_device(array, values.device) for array in (order.astype(np.int32), sizes))
    return torch.ops.fbgemm.permute_1D_sparse_data(permute, lengths, values, None, total)[1]


def ranges(starts: Tensor, sizes: Tensor, total: int) -> Tensor:
    """Counts up from each start for its size, and joins the results. `total` is the sum of the sizes."""
    shifts = (starts - offsets_of(sizes)[:-1]).repeat_interleave(sizes, output_size=total)
    return shifts.add_(torch.arange(total, device=starts.device))


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Uploads an array without waiting for the work that the stream already has."""
    return torch.from_numpy(array).to(device, non_blocking=True)
