"""Sends FP32 matrices as FP16, each with a scale of its own, so that none overflows or vanishes."""

from functools import reduce

import numpy as np
import torch
from numba import carray
from torch import Tensor

from optplan.models.common.arrays import Ints
from optplan.runtime.comm.compiled import compiled, floats_at, from_half, to_half
from optplan.runtime.comm.runs import Places, Runs, runs_of
from optplan.runtime.comm.tensors import starts_of, to_device

_WORD = 4  # values; it divides every padded width, and a scale takes the room of this many
_EXPONENT = 0x7F800000  # the bits of an FP32 number that give the power of two below it
_LEAST_POWER, _STEP = 2.0**-112, 2.0**-14


class ScaledHalves:
    """On the wire the matrices follow each other, each behind its FP32 scale. Empty ones are left out.

    A scale is the power of two that brings a matrix's largest finite value to between 2¹⁴ and 2¹⁵. Infinities and NaNs
    arrive as they are, and do not change it.

    Args:
        places: Where the matrices lie in an FP32 buffer.
        first_matrices: The first matrix of each message, and then the number of all.
    """

    def __init__(self, places: Places, rows: Ints, widths: Ints, first_matrices: Ints) -> None:
        starts, filled = starts_of(rows * widths + _WORD * (rows > 0)), rows > 0
        self.sizes: list[int] = np.diff(starts[first_matrices]).tolist()
        self.total = int(starts[-1])
        self._matrices = np.column_stack([*places, rows, widths, starts[:-1]])[filled]
        self._on_device: dict[bool, tuple[Tensor, list[tuple[Runs, Tensor]]]] = {}

    def encode(self, values: Tensor, halves: Tensor) -> None:
        if not self.total:
            return
        if values.is_cpu:
            _encode(self._matrices, values.data_ptr(), halves.view(torch.uint16).numpy())
            return
        heads, all_runs = self._indices(values.device)
        parts = [runs.windows(values).index_select(0, runs.indices[0]) for runs, _ in all_runs]
        by_length = (
            torch.segment_reduce(part.abs().nan_to_num_(0, 0).amax(1), "max", lengths=counts, unsafe=True, initial=0)
            for part, (_, counts) in zip(parts, all_runs, strict=True)
        )
        powers = reduce(torch.maximum, by_length).view(torch.int32) & _EXPONENT
        scales = powers.view(torch.float32).clamp_(min=_LEAST_POWER).mul_(_STEP)
        for part, (runs, _) in zip(parts, all_runs, strict=True):
            _, on_wire, matrix = runs.indices
            runs.windows(halves).index_copy_(0, on_wire, part.div_(scales.index_select(0, matrix)[:, None]).half())
        halves.view(torch.int64).index_copy_(0, heads, scales.view(torch.int32).long())

    def decode(self, halves: Tensor, values: Tensor) -> None:
        if not self.total:
            return
        if values.is_cpu:
            _decode(self._matrices, values.data_ptr(), halves.view(torch.uint16).numpy())
            return
        heads, all_runs = self._indices(values.device)
        scales = halves.view(torch.float32)[::2].index_select(0, heads)
        for runs, _ in all_runs:
            in_buffer, on_wire, matrix = runs.indices
            part = runs.windows(halves).index_select(0, on_wire) * scales.index_select(0, matrix)[:, None]
            runs.windows(values).index_copy_(0, in_buffer, part)

    def _indices(self, device: torch.device) -> tuple[Tensor, list[tuple[Runs, Tensor]]]:
        """The word that has each scale, and runs that are labelled by their matrix, with their counts."""
        if (mode := torch.are_deterministic_algorithms_enabled()) not in self._on_device:
            starts, strides, rows, widths, heads = self._matrices.T
            buffers = [Places(starts, strides), Places(heads + _WORD, widths)]
            found = runs_of(buffers, Places(np.arange(len(rows)), 0 * rows), rows, widths, _WORD, device)
            self._on_device[mode] = to_device(heads // _WORD, device), [(r, to_device(r.counts, device)) for r in found]
        return self._on_device[mode]


@compiled
def _encode(matrices: Ints, address: int, halves: np.ndarray) -> None:
    for start, stride, rows, width, head in matrices:
        power = np.int32(0)
        for row in range(rows):
            bits = carray(floats_at(address + 4 * (start + row * stride)), width).view(np.int32)
            for column in range(width):
                exponent = np.int32(bits[column] & _EXPONENT)
                power = max(power, np.int32(0) if exponent == _EXPONENT else exponent)
        scale = np.float32(np.maximum(np.int32(power).view(np.float32), _LEAST_POWER) * _STEP)
        header, factor = halves[head : head + _WORD].view(np.float32), np.float32(1) / scale
        header[0], header[1] = scale, 0
        for row in range(rows):
            values, first = carray(floats_at(address + 4 * (start + row * stride)), width), head + _WORD + row * width
            for column in range(width):
                halves[np.uint64(first + column)] = to_half(values[column] * factor)


@compiled
def _decode(matrices: Ints, address: int, halves: np.ndarray) -> None:
    for start, stride, rows, width, head in matrices:
        scale = halves[head : head + _WORD].view(np.float32)[0]
        for row in range(rows):
            values, first = carray(floats_at(address + 4 * (start + row * stride)), width), head + _WORD + row * width
            for column in range(width):
                values[column] = from_half(halves[np.uint64(first + column)]) * scale
