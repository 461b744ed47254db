"""Where one table's shards sit."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, overload

import numpy as np

from optplan.models.common.arrays import Ints
from optplan.models.common.checked import Checked
from optplan.models.common.enums import ComputeKernel, Exchange, ShardingType
from optplan.models.common.errors import InvalidInput
from optplan.models.common.validation import freeze, number
from optplan.models.inputs.constraints import DEFAULT_CACHE_LOAD_FACTOR


class Shard(NamedTuple):
    """A rectangle of a table on one rank. `offset` and `size` are (rows, columns), without padding."""

    rank: int
    offset: tuple[int, int]
    size: tuple[int, int]


class Shards(Sequence[Shard]):
    """An immutable sequence of shards. It is one array, because a plan may hold millions.

    The columns of `array` are the rank, first row, first column, rows and width.
    """

    def __init__(self, shards: Iterable[Shard] | Ints) -> None:
        if isinstance(shards, Shards):
            shards = shards.array
        if not isinstance(shards, np.ndarray):
            shards = _as_array(shards)
        self.array: Ints = shards
        self.array.flags.writeable = False

    @property
    def ranks(self) -> Ints:
        return self.array[:, 0]

    @property
    def rows(self) -> Ints:
        return self.array[:, 3]

    @property
    def widths(self) -> Ints:
        return self.array[:, 4]

    @property
    def column_starts(self) -> list[int]:
        """The first column of each block of columns."""
        return np.unique(self.array[:, 2]).tolist()

    def column_blocks(self) -> list[Ints]:
        """The rows of `array` for each block of columns, from left to right. Empty shards are left out."""
        filled = self.array[self.rows > 0]
        return np.split(filled, np.flatnonzero(np.diff(filled[:, 2])) + 1)

    @overload
    def __getitem__(self, index: int) -> Shard: ...
    @overload
    def __getitem__(self, index: slice) -> "Shards": ...
    def __getitem__(self, index: int | slice) -> "Shard | Shards":
        if isinstance(index, slice):
            return Shards(self.array[index])
        rank, row, column, rows, width = self.array[index].tolist()
        return Shard(rank, (row, column), (rows, width))

    def __iter__(self) -> Iterator[Shard]:
        return (Shard(rank, (row, column), (rows, width)) for rank, row, column, rows, width in self.array.tolist())

    def __len__(self) -> int:
        return len(self.array)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Shards):
            return np.array_equal(self.array, other.array)
        return isinstance(other, Sequence) and list(self) == list(other)

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __repr__(self) -> str:
        return repr(list(self))


@dataclass(frozen=True, init=False)
class Placement(Checked):
    """How one table is sharded. Shards are in order of their first column, and then of their first row.

    `cache_load_factor` is the part of each shard's rows that is cached, and `None` for a kernel without a cache.
    In a plan with replicas, the shards are those of the first; each of the others has the same on its own ranks.
    """

    table: str
    sharding_type: ShardingType
    compute_kernel: ComputeKernel
    shards: Shards
    cache_load_factor: float | None
    exchange: Exchange

    def __init__(
        self,
        table: str,
        sharding_type: ShardingType | str,
        compute_kernel: ComputeKernel | str,
        shards: Iterable[Shard] | Ints,
        cache_load_factor: float | None = None,
        exchange: Exchange | str = Exchange.OUTPUTS,
    ) -> None:
        self._set({"table": table, "sharding_type": sharding_type, "compute_kernel": compute_kernel}, exchange=exchange)
        factor = DEFAULT_CACHE_LOAD_FACTOR if cache_load_factor is None else cache_load_factor
        cached = number("cache_load_factor", factor, 0, 1) if self.compute_kernel.is_cached else None
        freeze(self, shards=Shards(shards), cache_load_factor=cached)


def _as_array(shards: Iterable[Shard]) -> Ints:
    try:
        rows = [(rank, row, column, height, width) for rank, (row, column), (height, width) in shards]
        return np.array(rows or np.empty((0, 5), np.int64)).astype(np.int64, casting="safe")
    except (TypeError, ValueError):
        raise InvalidInput("a shard needs a rank, an offset of two whole numbers and a size of two") from None
