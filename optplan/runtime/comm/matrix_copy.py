"""Copies many small matrices between buffers, in a number of calls that does not depend on how many they are."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numba import carray
from torch import Tensor

from optplan.models.common.arrays import Flags, Ints
from optplan.runtime.comm.compiled import compiled, floats_at, side_by_side
from optplan.runtime.comm.runs import Places, Runs, runs_of
from optplan.runtime.comm.tensors import starts_of

_VALUES_PER_PASS = 2**15  # neighbouring matrices share cache lines and pages, so a few rows of each are copied in turn
_VALUES_AT_ONCE = 2**22  # a GPU copies through temporaries of this size, or of a quarter of the whole if that is more
_NO_DIVISORS, _NO_ORDER = np.empty(0, np.float32), np.empty(0, np.int64)

# What is done to a matrix's rows on the way, with the entries of `ByRow` from its first on.
PLAIN, DIVIDED, WRITTEN_IN_ORDER, READ_IN_ORDER = range(4)


class ByRow(NamedTuple):
    """What a batch says about single rows.

    Attributes:
        divisors: What each row of a `DIVIDED` matrix is divided by.
        order: Which row of its target each row of a matrix goes to, or which row of its source it comes from.
    """

    divisors: Tensor | None = None
    order: Tensor | None = None


_NOTHING_BY_ROW = ByRow()


class MatrixCopy:
    """Copies FP32 matrices of these shapes.

    Args:
        adds: Marks those that are added to one that was copied before them.
        by_row: What is done to the rows of each, and its first entry in `ByRow`.
    """

    def __init__(
        self,
        source: Places,
        target: Places,
        rows: Ints,
        widths: Ints,
        adds: Flags | None = None,
        by_row: tuple[Ints, Ints] | Ints | None = None,
    ) -> None:
        zeros = np.zeros(len(rows), np.int64)
        extras = zeros if adds is None else adds, *((zeros, zeros) if by_row is None else by_row)
        self._matrices = np.column_stack([*source, *target, widths, rows, *extras])[rows > 0]
        self._on_device: dict[bool, list[_Gather]] = {}

    def __bool__(self) -> bool:
        return bool(len(self._matrices))

    @cached_property
    def reverse(self) -> "MatrixCopy":
        """The copy that takes gradients back. It gives the gradient of a sum to each of its terms."""
        start, stride, target_start, target_stride, widths, rows, _, way, first = self._matrices.T
        by_row = np.where(way == WRITTEN_IN_ORDER, READ_IN_ORDER, way), first
        return MatrixCopy(Places(target_start, target_stride), Places(start, stride), rows, widths, None, by_row)

    def run(self, sources: Sequence[Tensor], target: Tensor, scale: float = 1, by_row: ByRow = _NOTHING_BY_ROW) -> None:
        """The source buffer is these tensors end to end, and no matrix lies in two of them.

        They must have the same shapes in every call.
        """
        if not self:
            return
        if target.is_cpu:
            layouts = [
                (part.data_ptr(), part.numel(), part.shape[-1], part.stride(0), part.stride(-1)) for part in sources
            ]
            divisors = _NO_DIVISORS if by_row.divisors is None else by_row.divisors.numpy()
            order = _NO_ORDER if by_row.order is None else by_row.order.numpy()
            _copy(self._matrices, np.array(layouts), target.data_ptr(), np.float32(scale), divisors, order)
            return
        if (mode := torch.are_deterministic_algorithms_enabled()) not in self._on_device:
            self._on_device[mode] = list(_gathers(self._matrices, [part.shape for part in sources], target.device))
        for gather in self._on_device[mode]:
            gather.run(sources, target, scale, by_row)


class _Gather:
    """The copies on a GPU from some of the sources, which are first joined into one tensor."""

    def __init__(
        self, numbers: list[int], shapes: Sequence[torch.Size], matrices: Ints, most: int, device: torch.device
    ) -> None:
        """The matrices' places in the source count as if only these sources lay end to end."""
        self._numbers, self._most = numbers, most
        # Side by side, matrices are joined in one call even if they are columns of wider ones.
        self._by_columns = len(shapes) > 1 and all(len(each) == 2 and each[0] == shapes[0][0] for each in shapes)
        if self._by_columns:
            widths, starts = np.array(shapes)[:, 1], starts_of(np.array(shapes).prod(1))
            source = starts.searchsorted(matrices[:, 0], "right") - 1
            row, column = np.divmod(matrices[:, 0] - starts[source], widths[source])
            matrices[:, 0] = row * widths.sum() + starts_of(widths)[source] + column
            matrices[:, 1] = matrices[:, 1] // widths[source] * widths.sum()
        ways = matrices[:, 7]
        ordered_stride = matrices[:, 3] * (ways == WRITTEN_IN_ORDER) + matrices[:, 1] * (ways == READ_IN_ORDER)
        kinds, kind_of = np.unique(np.column_stack([matrices[:, 6:8], ordered_stride]), axis=0, return_inverse=True)
        self._copies: list[tuple[int, int, int, Runs]] = []
        for number, (adds, way, stride) in enumerate(kinds.tolist()):
            some = matrices[kind_of == number].T
            read = Places(some[0], some[1] * (way != READ_IN_ORDER))
            written = Places(some[2], some[3] * (way != WRITTEN_IN_ORDER))
            labels = None if way == PLAIN else Places(some[8], np.ones_like(some[8]))
            unit = int(np.gcd.reduce(some[:5], axis=None))
            self._copies += [
                (adds, way, stride, r) for r in runs_of([read, written], labels, some[5], some[4], unit, device)
            ]

    def run(self, sources: Sequence[Tensor], target: Tensor, scale: float, by_row: ByRow) -> None:
        parts = [sources[number] for number in self._numbers]
        if len(parts) == 1:
            joined = parts[0].contiguous()
        else:
            joined = torch.cat(parts, 1) if self._by_columns else torch.cat([part.reshape(-1) for part in parts])
        for adds, way, stride, runs in self._copies:
            source, windows, most = runs.windows(joined), runs.windows(target), max(self._most // runs.length, 1)
            is_whole = runs.counts.sum() <= most
            for read, written, *label in (
                [runs.indices] if is_whole else zip(*(i.split(most) for i in runs.indices), strict=True)
            ):
                if way == READ_IN_ORDER:
                    read = read.add(_entries(by_row.order, *label), alpha=stride // runs.unit)
                elif way == WRITTEN_IN_ORDER:
                    written = written.add(_entries(by_row.order, *label), alpha=stride // runs.unit)
                values = source.index_select(0, read)
                if way == DIVIDED:
                    values.div_(_entries(by_row.divisors, *label)[:, None])
                if scale != 1:
                    values.mul_(scale)
                (windows.index_add_ if adds else windows.index_copy_)(0, written, values)
                del values  # before the next is made


def _entries(values: Tensor | None, labels: Tensor) -> Tensor:
    assert values is not None
    return values.index_select(0, labels)


def _gathers(matrices: Ints, shapes: Sequence[torch.Size], device: torch.device) -> Iterator[_Gather]:
    """Joins as many of the sources that are read as a temporary may hold. Their order puts copies before sums."""
    sizes = np.array([shape.numel() for shape in shapes])
    starts = starts_of(sizes)
    source_of = starts.searchsorted(matrices[:, 0], "right") - 1
    most = max(_VALUES_AT_ONCE, int(matrices[:, 4] @ matrices[:, 5]) // 4 + 1)
    groups: list[list[int]] = []
    for number in np.unique(source_of).tolist():
        if not groups or sizes[groups[-1]].sum() + sizes[number] > most:
            groups.append([])
        groups[-1].append(number)
    for numbers in groups:
        shifts, is_here = np.zeros(len(shapes), np.int64), np.isin(source_of, numbers)
        shifts[numbers] = starts_of(sizes[numbers])[:-1] - starts[numbers]
        some = matrices[is_here]
        some[:, 0] += shifts[source_of[is_here]]
        yield _Gather(numbers, [shapes[number] for number in numbers], some, most, device)


@compiled
def _copy(matrices: Ints, layouts: Ints, target: int, scale: np.float32, divisors: np.ndarray, order: Ints) -> None:
    """A source's layout is its address, its size, its width, and the true distances between its rows and columns."""
    ends, reads, values = np.cumsum(layouts[:, 1]), np.empty((len(matrices), 3), np.int64), 0
    for index in range(len(matrices)):
        source = np.searchsorted(ends, matrices[index, 0], side="right")
        address, size, columns, distance, step = layouts[source]
        start, stride = matrices[index, 0] - ends[source] + size, matrices[index, 1] // columns * distance
        if columns == size:
            stride = matrices[index, 1] * step
        reads[index, 0] = address + 4 * (start // columns * distance + start % columns * step)
        reads[index, 1], reads[index, 2] = 4 * stride, 4 * step
        values += matrices[index, 4] * matrices[index, 5]
    passes, scratch = (
        values // max(_VALUES_PER_PASS, 256 * len(matrices)) + 1,
        np.empty(matrices[:, 4].max(), np.float32),
    )
    for number in range(passes):
        for index in range(len(matrices)):
            _, _, start, stride, width, rows, adds, way, first = matrices[index]
            address, distance, step = reads[index]
            for row in range(rows * number // passes, rows * (number + 1) // passes):
                read_row = order[first + row] if way == READ_IN_ORDER else row
                written_row = order[first + row] if way == WRITTEN_IN_ORDER else row
                place = side_by_side(address + read_row * distance, step, width, np.int64(scratch.ctypes.data))
                read = carray(floats_at(place), width)
                written = carray(floats_at(target + 4 * (start + written_row * stride)), width)
                if way == DIVIDED:
                    divisor = divisors[first + row]
                    for column in range(width):
                        written[column] = read[column] / divisor * scale + (written[column] if adds else np.float32(0))
                elif adds:
                    for column in range(width):
                        written[column] += scale * read[column]
                else:
                    for column in range(width):
                        written[column] = scale * read[column]
    scratch[0] = 0  # keeps it alive, since only its address is used above
