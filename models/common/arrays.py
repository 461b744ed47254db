"""The NumPy types and helpers that the model, the solvers and the runtime share."""

from typing import Self

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]


class Columns:
    """The base of a dataclass whose fields are arrays of one length, like the columns of a table."""

    def joined(self, *others: Self) -> Self:
        return type(self)(*map(np.concatenate, zip(*(vars(part).values() for part in (self, *others)), strict=True)))

    def take(self, index: Ints | Flags) -> Self:
        index = np.flatnonzero(index) if index.dtype == bool else index  # a mask would be scanned for each column
        return type(self)(*(column.take(index, axis=0) for column in vars(self).values()))


def expand(counts: Ints) -> tuple[Ints, Ints]:
    """Returns every pair (i, j) with j < counts[i], in order."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]
