"""Reuses the large buffers of a step. On CPU, the page faults of a new one cost more than filling it."""

import math
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from optplan.runtime.comm.tensors import empty

_SMALLEST = 2**16  # values; malloc keeps smaller buffers itself
_SIZE_BITS = 4  # sizes are rounded up to this many leading bits, so that batches which vary a little share buffers


class Buffers:
    """Hands out tensors. A buffer comes back when its last view is gone, so callers may keep what they get."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._returned: dict[int, list[Tensor]] = {}
        self._idle: dict[int, list[Tensor]] = {}

    def take(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        size = -(-math.prod(shape) * dtype.itemsize // 4)
        if size < _SMALLEST or self._device.type != "cpu":  # torch caches GPU memory already
            return torch.empty(shape, dtype=dtype, device=self._device)
        capacity = size + -size % (1 << size.bit_length() - _SIZE_BITS)
        free = self._idle.get(capacity) or self._returned.get(capacity)
        buffer = free.pop() if free else empty([capacity], self._device)
        lease = buffer.numpy()[:size]
        weakref.finalize(lease, self._give_back, buffer)
        return torch.from_numpy(lease).view(dtype)[: math.prod(shape)].view(shape)

    def start_step(self) -> None:
        """Frees the buffers that the last step had no use for."""
        self._idle, self._returned = self._returned, {}

    def _give_back(self, buffer: Tensor) -> None:
        self._returned.setdefault(buffer.numel(), []).append(buffer)
