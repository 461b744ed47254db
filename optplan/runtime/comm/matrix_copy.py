"""Copies many small matrices between buffers, in a number of calls that does not depend on how many they are."""

from collections.abc import Sequence
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from numba import carray
from torch import Tensor

from optplan.models.common.arrays import Flags, Ints
from optplan.runtime.comm.compiled import compiled, floats_at
from optplan.runtime.comm.tensors import ranges, starts_of, to_device

_VALUES_PER_PASS = 2**15  # neighbouring matrices share cache lines and pages, so a few rows of each are copied in turn
_FEW_SOURCES = 8  # on a GPU each source takes its own kernels, so more than these are joined first


class Places(NamedTuple):
    """Where each of some matrices starts in a flat buffer, and how far apart its rows are."""

    starts: Ints
    strides: Ints

    def at(self, chosen: Ints | Flags) -> "Places":
        return Places(self.starts[chosen], self.strides[chosen])


class MatrixCopy:
    """Copies FP32 matrices of these shapes. Those that `adds` marks are added to one that was copied before them."""

    def __init__(self, source: Places, target: Places, rows: Ints, widths: Ints, adds: Flags | None = None) -> None:
        adds = np.zeros(len(rows), bool) if adds is None else adds
        self._matrices = np.column_stack([*source, *target, widths, rows, adds])[rows > 0]

    @cached_property
    def reverse(self) -> "MatrixCopy":
        """The copy that takes gradients back. It gives the gradient of a sum to each of its terms."""
        start, stride, target_start, target_stride, widths, rows, _ = self._matrices.T
        return MatrixCopy(Places(target_start, target_stride), Places(start, stride), rows, widths)

    def run(self, sources: Sequence[Tensor], target: Tensor, scale: float = 1.0) -> None:
        """The source buffer is these tensors end to end, and no matrix lies in two of them."""
        if not len(self._matrices):
            return
        if target.is_cpu:
            sources = [part if part.stride(-1) == 1 else part.contiguous() for part in sources]
            layouts = [(part.data_ptr(), part.numel(), part.shape[-1], part.stride(0)) for part in sources]
            _copy(self._matrices, np.array(layouts), target.numpy(), np.float32(scale))
        else:
            flat = [part.reshape(-1) for part in sources if part.numel()]
            self._run_on_device(flat if len(flat) <= _FEW_SOURCES else [torch.cat(flat)], target, scale)

    def _run_on_device(self, sources: Sequence[Tensor], target: Tensor, scale: float) -> None:
        """Gathers and scatters runs of values, of the greatest length that divides every row and place."""
        starts = starts_of(np.array([len(source) for source in sources]))
        source_of = starts.searchsorted(self._matrices[:, 0], "right") - 1
        for adds, number in product((False, True), range(len(sources))):
            matrices = self._matrices[(source_of == number) & (self._matrices[:, 6] == adds), :6]
            if len(matrices):
                matrices[:, 0] -= starts[number]
                unit = int(np.gcd.reduce(matrices[:, :5], axis=None))
                matrices[:, :5] //= unit
                read, written = _indices(matrices, target.device)
                source, runs = (flat[: len(flat) // unit * unit].view(-1, unit) for flat in (sources[number], target))
                values = source.index_select(0, read)
                (runs.index_add_ if adds else runs.index_copy_)(
                    0, written, values if scale == 1 else values.mul_(scale)
                )


def _indices(matrices: Ints, device: torch.device) -> list[Tensor]:
    """The place of every element of these matrices in the source, and in the target."""
    rows, total = int(matrices[:, 5].sum()), int(matrices[:, 4] @ matrices[:, 5])
    on_device = to_device(np.ascontiguousarray(matrices.T), device)
    heights = on_device[5]
    by_row, row = on_device[:5].repeat_interleave(heights, 1, output_size=rows), ranges(heights * 0, heights, rows)
    return [ranges(by_row[side] + row * by_row[side + 1], by_row[4], total) for side in (0, 2)]


@compiled
def _copy(matrices: Ints, layouts: Ints, target: np.ndarray, scale: np.float32) -> None:
    """A source's layout is its address, its size, its width and the true distance between its rows."""
    ends = np.cumsum(layouts[:, 1])
    addresses, steps, values = np.empty(len(matrices), np.int64), np.empty(len(matrices), np.int64), 0
    for index, (start, stride, _, _, width, rows, _) in enumerate(matrices):
        source = np.searchsorted(ends, start, side="right")
        address, size, columns, distance = layouts[source]
        start -= ends[source] - size
        if columns < size:  # the source has several rows, which may lie apart
            start, stride = start // columns * distance + start % columns, stride // columns * distance
        addresses[index], steps[index] = address + 4 * start, 4 * stride
        values += width * rows
    passes, base = values // max(_VALUES_PER_PASS, 256 * len(matrices)) + 1, np.int64(target.ctypes.data)
    for number in range(passes):
        for index in range(len(matrices)):
            start, stride = matrices[index, 2], matrices[index, 3]
            width, rows, adds = matrices[index, 4], matrices[index, 5], matrices[index, 6]
            for row in range(rows * number // passes, rows * (number + 1) // passes):
                read = carray(floats_at(addresses[index] + row * steps[index]), width)
                written = carray(floats_at(base + 4 * (start + row * stride)), width)
                if adds:
                    for column in range(width):
                        written[column] += scale * read[column]
                else:
                    for column in range(width):
                        written[column] = scale * read[column]
