"""Which holder of a table gets an id."""

from collections.abc import Sequence
from typing import NamedTuple

from optplan.runtime.comm.hashing import KEYS


class IdRanges(NamedTuple):
    """The i-th holder gets the ids from `bounds[i]` up to `bounds[i + 1]`, counted from the first of those.

    If `is_hashed`, it gets the ids whose keys are in that range, as they are.
    """

    bounds: Sequence[int]
    is_hashed: bool = False

    @classmethod
    def of(cls, row_bounds: Sequence[int], is_raw: bool) -> "IdRanges":
        """A holder's share of the keys is its share of the rows."""
        return cls([row * KEYS // row_bounds[-1] for row in row_bounds], True) if is_raw else cls(row_bounds)
