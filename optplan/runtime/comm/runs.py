"""Indexes matrices on a GPU by runs of neighbouring values, so that an index is much smaller than what it moves."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from optplan.models.common.arrays import Flags, Ints
from optplan.runtime.comm.tensors import starts_of, to_device

_LENGTHS = (64, 16, 4, 1)  # a row is cut into parts that are multiples of these, so a narrow one shortens no other
_FEW_RUNS = 2**16  # an index of this many costs less than more kernels would


class Places(NamedTuple):
    """Where each of some matrices starts in a flat buffer, and how far apart its rows are."""

    starts: Ints
    strides: Ints

    def at(self, chosen: Ints | Flags) -> "Places":
        return Places(self.starts[chosen], self.strides[chosen])


class Runs(NamedTuple):
    """Runs of one length, matrix after matrix.

    Attributes:
        unit: A run starts at a multiple of this.
        counts: How many runs each matrix has.
        indices: For each buffer, every run's number in its `windows`. Then every run's label, if there are labels.
    """

    length: int
    unit: int
    counts: Ints
    indices: tuple[Tensor, ...]

    def windows(self, buffer: Tensor) -> Tensor:
        """A contiguous buffer as a matrix with a row for each place where a run may start. Those rows may overlap."""
        return buffer.as_strided(((buffer.numel() - self.length) // self.unit + 1, self.length), (self.unit, 1))


def runs_of(
    buffers: Sequence[Places], labels: Places | None, rows: Ints, widths: Ints, unit: int, device: torch.device
) -> list[Runs]:
    """Covers matrices that lie at these places in each of some buffers, with runs of at most four lengths.

    Args:
        labels: Gives each row of each matrix a number: the start, and the stride for each row before it.
        unit: A number that divides all widths, starts and strides.
    """
    found = []
    for length, firsts, parts in _cuts(rows, widths, unit):
        step = np.gcd(unit, length)
        terms = [((each.starts + firsts) // step, each.strides // step, length // step) for each in buffers]
        terms += [] if labels is None else [(*labels, 0)]
        found.append(Runs(length, int(step), rows * parts, _indices(terms, rows, parts, device)))
    return found


def _cuts(rows: Ints, widths: Ints, unit: int) -> Iterator[tuple[int, Ints, Ints]]:
    """Yields a length of run, the first column that it covers in each matrix, and the runs in each of its rows."""
    if torch.are_deterministic_algorithms_enabled():  # whose kernels copy their target, so its rows must not overlap
        yield unit, 0 * widths, widths // unit
        return
    left = widths
    for multiple in _LENGTHS:
        if not left.any():
            return
        columns = left if rows @ left <= _FEW_RUNS * np.gcd.reduce(left) else left - left % multiple
        if length := int(np.gcd.reduce(columns)):
            yield length, widths - left, columns // length
            left = left - columns


def _indices(
    terms: Sequence[tuple[Ints, Ints, int]], rows: Ints, parts: Ints, device: torch.device
) -> tuple[Tensor, ...]:
    """For each start, step between rows and step within a row, the index of every run."""
    firsts, count = starts_of(rows * parts), len(terms)
    columns = [np.broadcast_to(term[field], len(rows)) for field in range(3) for term in terms]
    table = to_device(np.stack([firsts[1:], firsts[:-1], parts, *columns]), device)
    run = torch.arange(firsts[-1], device=device)
    by_run = table[1:].index_select(1, torch.searchsorted(table[0], run, right=True))
    first, in_row, starts, row_steps, steps = by_run.split_with_sizes([1, 1, count, count, count])
    run = run - first
    return torch.addcmul(starts, row_steps, run // in_row).addcmul_(steps, run % in_row).unbind()
