"""Reuses the large buffers of a step. On CPU, the page faults of a new one cost more than filling it."""

import ctypes
import math
import mmap
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from optplan.runtime.comm.tensors import mapped

_SMALLEST = 2**18  # bytes; malloc keeps smaller buffers itself
_SIZE_BITS = 4  # sizes are rounded up to this many leading bits, so that batches which vary a little share buffers
_SMALL_STEP = 96 * 2**20  # bytes; up to this many in all, idle buffers are kept even while other memory is taken
_LARGE_BUFFER = 2**23  # bytes; before more than this is added to a large step, malloc gives back what it kept
_NOTHING = torch.empty(0, device="cpu")
trim_heap = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)  # only glibc has it


class Buffers:
    """Hands out tensors. A buffer comes back when its last view is gone, so callers may keep what they get.

    Before a large step takes new memory, it frees as much that is idle. So reuse does not raise its peak.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._step, self._is_large = device, 0, False
        self._all: set[mmap.mmap] = set()
        self._returned: list[mmap.mmap] = []  # any thread may add to it
        self._idle: list[mmap.mmap] = []

    def take(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size < _SMALLEST or self._device.type != "cpu":  # torch caches GPU memory already
            return torch.empty(shape, dtype=dtype, device=self._device)
        capacity = size + -size % (1 << size.bit_length() - _SIZE_BITS)
        buffer = self._reuse(capacity)
        if buffer is None:
            self.make_room(capacity)
            self._all.add(buffer := mapped(capacity))
        lease = np.frombuffer(buffer, np.uint8, size)
        weakref.finalize(lease, self._give_back, buffer, self._step)
        flat = torch.frombuffer(lease, dtype=dtype)
        return flat if len(shape) == 1 else flat.view(shape)

    def make_room(self, size: int) -> None:
        """Is called before this many bytes are taken, here or by a kernel."""
        if self._is_large or sum(map(len, self._all)) + size > _SMALL_STEP:
            self._is_large = True
            for buffers in (self._idle, self._returned):
                while buffers and size > 0:
                    size -= len(buffers[-1])
                    self._all.remove(buffers.pop())
            if size > _LARGE_BUFFER:
                trim_heap(0)

    def start_step(self) -> None:
        """Frees the buffers that the last step had no use for, and after a large one what malloc kept of its work."""
        if self._is_large:
            trim_heap(0)
        self._all.difference_update(self._idle)
        self._idle, self._returned = self._returned, []
        self._step, self._is_large = self._step + 1, False

    def _reuse(self, capacity: int) -> mmap.mmap | None:
        for buffers in (self._returned, self._idle):
            for index, buffer in enumerate(buffers):
                if len(buffer) == capacity:
                    return buffers.pop(index)
        return None

    def _give_back(self, buffer: mmap.mmap, step: int) -> None:
        """A large step has no use for the outputs of the one before, which would lie idle beside the dense layers."""
        if step == self._step or not self._is_large:
            self._returned.append(buffer)
        else:
            self._all.remove(buffer)


def release(tensor: Tensor) -> None:
    """Makes a tensor let go of its memory, though a process group's thread may still hold it for a while."""
    tensor.data = _NOTHING
