"""The rectangles that a rank holds of one of a table's values, such as its weights, and copies between them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from optplan.runtime.state.blocks import LocalTable, Rows, Shard, TensorShard, chunks, overlap, span


class Tile(NamedTuple):
    """A rectangle of a matrix, which is a part of one of a shard's values.

    Attributes:
        part: 0 for the weights, and otherwise the number of an optimizer state.
        first_row: The table's row at which it starts.
        first_column: The column of that value at which it starts.
    """

    rows: range
    columns: range
    shard: Shard
    part: int
    first_row: int
    first_column: int = 0

    @classmethod
    def of(cls, values: Tensor, row: int = 0, column: int = 0) -> "Tile":
        """A plain tensor at a place in the matrix. A vector is taken as one column."""
        values = values.detach() if values.ndim == 2 else values.detach().reshape(-1, 1)
        rows, columns = range(row, row + len(values)), range(column, column + values.shape[1])
        return cls(rows, columns, TensorShard(rows, columns, [values]), 0, row)

    @property
    def area(self) -> int:
        return len(self.rows) * len(self.columns)

    def cropped(self, rows: range, columns: range) -> "Tile":
        rows, columns = overlap(rows, self.rows), overlap(columns, self.columns)
        first_row = self.first_row + rows.start - self.rows.start
        first_column = self.first_column + columns.start - self.columns.start
        return Tile(rows, columns, self.shard, self.part, first_row, first_column)

    def moved(self, down: int, across: int) -> "Tile":
        rows = range(self.rows.start + down, self.rows.stop + down)
        return self._replace(rows=rows, columns=range(self.columns.start + across, self.columns.stop + across))

    def blocks(self) -> Iterator["Tile"]:
        return (self.cropped(rows, self.columns) for rows in chunks(self.rows, len(self.shard.columns)))

    def read(self) -> Tensor:
        return self._own(self.shard.read(self._table_rows))

    def write(self, new: Tensor) -> None:
        values = [new]
        if self.part or len(self.columns) < len(self.shard.columns):
            values = self.shard.read(self._table_rows)[: self.part + 1]
            self._own(values).copy_(new)
        self.shard.write(self._table_rows, values)

    @property
    def _table_rows(self) -> range:
        return range(self.first_row, self.first_row + len(self.rows))

    def _own(self, values: Sequence[Tensor]) -> Tensor:
        return values[self.part][:, self.first_column : self.first_column + len(self.columns)]


class _ArrayShard(NamedTuple):
    rows: range
    columns: range
    values: Any

    def read(self, rows: Rows) -> list[Tensor]:
        return [torch.from_numpy(self.values.reshape(len(self.rows), -1)[rows].astype(np.float32))]

    def write(self, rows: Rows, values: Sequence[Tensor]) -> None:
        self.values[rows] = values[0]


def layout(table: LocalTable, part: int, is_flat: bool) -> tuple[tuple[int, ...], list[Tile]]:
    """The shape and the local tiles of a table's weights, which are part 0, or of a state.

    A state by row has a column for each block of columns. If `is_flat`, those follow each other, as in TorchRec.
    """
    tiles = [Tile(shard.rows, shard.columns, shard, part, shard.rows.start) for shard in table.shards]
    if not part or not list(table.states.values())[part - 1]:
        return table.shape, tiles
    height, count = table.shape[0], len(table.column_starts)
    places = [table.column_starts.index(tile.columns.start) for tile in tiles]
    moves = [(place * height, 0) if is_flat else (0, place) for place in places]
    tiles = [tile._replace(columns=range(1)).moved(*move) for tile, move in zip(tiles, moves, strict=True)]
    return (height * count,) if is_flat else (height, count), tiles


def within(tiles: Sequence[Tile], rows: range, columns: range) -> list[Tile]:
    return [part for tile in tiles if (part := tile.cropped(rows, columns)).area]


def first_lacking(wanted: Sequence[Tile], given: Sequence[Tile]) -> Tile | None:
    """The first wanted tile that the given ones, which do not overlap, leave some of."""
    return next((t for t in wanted if sum(part.area for part in within(given, t.rows, t.columns)) < t.area), None)


def copy_tiles(targets: Sequence[Tile], sources: Sequence[Tile]) -> None:
    """Fills tiles from others that cover them. A block's rows are written whole, since integer rows are quantised."""
    for target in targets:
        near = within(sources, target.rows, target.columns)
        for block in target.blocks():
            parts = [(part, part.read()) for part in within(near, block.rows, block.columns)]
            values = parts[0][1]
            if len(parts) > 1:
                values = values.new_empty(len(block.rows), len(block.columns))
                for part, some in parts:
                    values[span(part.rows, block.rows.start), span(part.columns, block.columns.start)] = some
            block.write(values)


def tiles_of(values: Any) -> list[Tile]:
    """What this rank has of a tensor, a `ShardedTensor`, a `DTensor` or an array, which may be memory-mapped."""
    if isinstance(values, np.ndarray):
        height, width = (*values.shape, 1, 1)[:2]
        shard = _ArrayShard(range(height), range(width), values)
        return [Tile(shard.rows, shard.columns, shard, 0, 0)]
    if hasattr(values, "local_shards") or hasattr(values, "to_local"):
        return [Tile.of(part, *offsets) for offsets, part in local_parts(values).items()]
    return [Tile.of(values)]


def local_parts(tensor: Any) -> dict[tuple[int, ...], Tensor]:
    """This rank's shards of a `ShardedTensor` or a `DTensor` that are not empty, by their offsets."""
    if not hasattr(tensor, "to_local"):
        parts = [(shard.metadata.shard_offsets, shard.tensor) for shard in tensor.local_shards()]
    elif hasattr(local := tensor.to_local(), "local_shards"):
        parts = list(zip(local.local_offsets(), local.local_shards(), strict=False))  # a rank with none has an offset
    else:
        parts = [(tensor.__create_chunk_list__()[0].offsets, local)]
    return {tuple(offsets): part.detach() for offsets, part in parts if part.numel()}
