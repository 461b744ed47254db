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


def segment_sums(values: Tensor, sizes: Ints) -> Ints:
    """The sum of each consecutive segment of int64 values."""
    if values.is_cpu:
        return reduce_segments(np.add, values.numpy(), sizes)
    ends = torch.from_numpy(starts_of(sizes)).to(values.device)
    return np.diff(offsets_of(values).index_select(0, ends).cpu().numpy())


def gather_segments(values: Tensor, sizes: Ints, order: Ints) -> Tensor:
    """Cuts `values` into consecutive segments of these sizes, and joins those that `order` lists. May be a view."""
    total = int(sizes[order].sum())
    if not total:
        return values[:0]
    if (order[1:] - order[:-1] == 1).all():
        return values.narrow(0, int(sizes[: order[0]].sum()), total)
    permute, lengths = (torch.from_numpy(array).to(values.device) for array in (order.astype(np.int32), sizes))
    return torch.ops.fbgemm.permute_1D_sparse_data(permute, lengths, values, None, total)[1]
