"""Reuses the large buffers of a step. On CPU, the page faults of a new one cost more than filling it."""

import math
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from optplan.runtime.tensors import empty

_SMALLEST = 2**16  # values; malloc keeps smaller buffers itself


class Buffers:
    """Hands out FP32 tensors. A buffer comes back when its last view is gone, so callers may keep what they get."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._free: dict[int, Tensor] = {}

    def take(self, shape: Sequence[int]) -> Tensor:
        size = math.prod(shape)
        if size < _SMALLEST or self.device.type != "cpu":  # torch caches GPU memory already
            return torch.empty(shape, dtype=torch.float32, device=self.device)
        buffer = self._pop(size)
        lease = buffer.numpy()[:size]
        weakref.finalize(lease, self._free.__setitem__, id(buffer), buffer).atexit = False
        return torch.from_numpy(lease).view(shape)

    def _pop(self, size: int) -> Tensor:
        """The smallest that fits. A new one replaces one that is too small, so no more are kept than are in use."""
        free = sorted(self._free.copy().values(), key=Tensor.numel)
        fitting = next((buffer for buffer in free if buffer.numel() >= size), None)
        if fitting is not None:
            return self._free.pop(id(fitting))
        if free:
            del self._free[id(free[-1])]
        return empty([size + size // 16], self.device)  # batch sizes that vary a little still fit
