"""The one way to a table's rows: it yields and takes bounded blocks, wherever it keeps them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from optplan.runtime.lookups.base import row_chunks

Rows = range | Tensor
"""A range of a table's rows, or a list of distinct ids."""

States = Mapping[str, bool]
"""The name of each state of a table's optimizer, and whether it has one value for each row of a shard."""


class Block(NamedTuple):
    """Some rows and columns of a table, counted as in the whole table.

    Its values are the weights and then any states, all `[rows, columns]` but for a state by row, which is `[rows, 1]`.
    """

    rows: Rows
    columns: range
    values: list[Tensor]


class Shard(Protocol):
    """A rectangle of a table, never empty, that this rank holds. It reads and writes the values of a `Block`."""

    @property
    def rows(self) -> range: ...

    @property
    def columns(self) -> range: ...

    def read(self, rows: Rows) -> list[Tensor]:
        """They may be views, but only `write` changes the table for sure."""

    def write(self, rows: Rows, values: Sequence[Tensor]) -> None:
        """Takes any device and data type. States that are left out stay as they are."""


class TensorShard(NamedTuple):
    """A shard that is some plain tensors."""

    rows: range
    columns: range
    values: list[Tensor]

    def read(self, rows: Rows) -> list[Tensor]:
        return [values[self._within(rows)] for values in self.values]

    def write(self, rows: Rows, values: Sequence[Tensor]) -> None:
        for old, new in zip(self.values, values, strict=False):
            old[self._within(rows)] = new.to(old)

    def _within(self, rows: Rows) -> slice | Tensor:
        return span(rows, self.rows.start) if isinstance(rows, range) else rows - self.rows.start


@dataclass(frozen=True)
class LocalTable:
    """What one rank holds of a table. All but `shards` is the same on every rank.

    Attributes:
        column_starts: The first column of each block of columns that has its own state by row.
        shards: Other ranks may hold copies of them.
        folder: Where to put a copy of a table that is too large for memory, and `None` for any other table.
    """

    name: str
    shape: tuple[int, int]
    dtype: torch.dtype
    column_starts: list[int]
    states: States
    shards: Sequence[Shard]
    folder: Path | None = None

    def spans(self) -> Iterator[tuple[Shard, range]]:
        """Each shard with a few of its rows: few enough to copy, even from a source that has all columns."""
        return ((shard, rows) for shard in self.shards for rows in chunks(shard.rows, self.shape[1]))

    def blocks(self, ids: Tensor | None = None) -> Iterator[Block]:
        """All that this rank holds, or all that it holds of these distinct ids."""
        if ids is None:
            yield from (Block(rows, shard.columns, shard.read(rows)) for shard, rows in self.spans())
            return
        for shard in self.shards:
            own = ids[_is_within(ids, shard.rows)]
            for some in chunks(range(len(own)), len(shard.columns)):
                yield Block(own[span(some)], shard.columns, shard.read(own[span(some)]))

    def write(self, block: Block) -> None:
        """Stores what this rank holds of a block, and ignores the rest."""
        by_row = [False, *self.states.values()]
        for shard in self.shards:
            rows, places = _common(block.rows, shard.rows)
            if not (columns := overlap(block.columns, shard.columns)) or not len(rows):
                continue
            across = span(columns, block.columns.start)
            given = [v[places] if flag else v[places, across] for v, flag in zip(block.values, by_row, strict=False)]
            if columns != shard.columns:
                parts, given = given, shard.read(rows)[: len(given)]
                for whole, part, flag in zip(given, parts, by_row, strict=False):
                    (whole if flag else whole[:, span(columns, shard.columns.start)]).copy_(part)
            shard.write(rows, given)


def chunks(rows: range, width: int) -> Iterator[range]:
    return (range(*bounds) for bounds in row_chunks(rows.start, rows.stop, width))


def overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def span(some: range, origin: int = 0) -> slice:
    """Where these rows or columns lie in a tensor that starts at `origin`."""
    return slice(some.start - origin, some.stop - origin)


def _is_within(ids: Tensor, rows: range) -> Tensor:
    return (rows.start <= ids) & (ids < rows.stop)


def _common(given: Rows, held: range) -> tuple[Rows, slice | Tensor]:
    """The given rows that are held, and their places among the given."""
    if isinstance(given, range):
        rows = overlap(given, held)
        return rows, span(rows, given.start)
    places = _is_within(given, held)
    return given[places], places
