"""The cache's rows in fast memory, and how they get to and from the store."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from optplan.models.common.arrays import Ints
from optplan.runtime.comm.tensors import to_device
from optplan.runtime.lookups.cache.row_store import RowStore

_STAGING_BYTES = 2**24


class Slots(Protocol):
    def __len__(self) -> int: ...
    def load(self, store: RowStore, positions: Ints, slots: Ints) -> None: ...
    def save(self, store: RowStore, positions: Ints, slots: Ints) -> None: ...


def slots_of(tensors: Sequence[Tensor]) -> Slots:
    """The cache slots in these tensors, which are the weights and each optimizer state, with a row for each slot."""
    return HostSlots(tensors) if tensors[0].is_cpu else DeviceSlots(tensors)


class HostSlots:
    """Rows go straight between the file's mapping and the TBE."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._arrays = tuple(tensor.view(torch.uint8).numpy() for tensor in tensors)

    def __len__(self) -> int:
        return len(self._arrays[0])

    def load(self, store: RowStore, positions: Ints, slots: Ints) -> None:
        store.transfer(positions, self._arrays, slots, to_disk=False)

    def save(self, store: RowStore, positions: Ints, slots: Ints) -> None:
        store.transfer(positions, self._arrays, slots, to_disk=True)


class DeviceSlots:
    """Rows go through a buffer on the host. Each call waits for its copies, so any stream may use the rows next."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._arrays = [tensor.view(torch.uint8) for tensor in tensors]
        self._widths = [array.shape[1] for array in self._arrays]
        self._device = tensors[0].device

    def __len__(self) -> int:
        return len(self._arrays[0])

    def load(self, store: RowStore, positions: Ints, slots: Ints) -> None:
        for some_positions, some_slots in self._parts(positions, slots):
            shape = len(some_slots), store.entry_bytes
            entries = torch.empty(shape, dtype=torch.uint8, pin_memory=self._device.type == "cuda")
            store.transfer(some_positions, (entries.numpy(),), np.arange(len(entries)), to_disk=False)
            parts = entries.to(self._device, non_blocking=True).split(self._widths, 1)
            for array, values in zip(self._arrays, parts, strict=True):
                array.index_copy_(0, some_slots, values)
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()

    def save(self, store: RowStore, positions: Ints, slots: Ints) -> None:
        for some_positions, some_slots in self._parts(positions, slots):
            entries = torch.cat([array.index_select(0, some_slots) for array in self._arrays], dim=1).cpu()
            store.transfer(some_positions, (entries.numpy(),), np.arange(len(entries)), to_disk=True)

    def _parts(self, positions: Ints, slots: Ints) -> Iterator[tuple[Ints, Tensor]]:
        step = max(1, _STAGING_BYTES // sum(self._widths))
        for start in range(0, len(slots), step):
            yield positions[start : start + step], to_device(slots[start : start + step], self._device)
