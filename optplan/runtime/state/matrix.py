"""A table's weights, or one of its states, as a matrix of which this rank has some tiles."""

import mmap
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from optplan.models.common.errors import OptplanError
from optplan.runtime.state.tiles import Tile, copy_tiles, within

HOST = torch.device("cpu")


@dataclass(eq=False)
class Matrix:
    """It has no values of its own, and finds its tiles at each use, since a table may move to another plan.

    Attributes:
        folder: Where a copy goes, if the table is too large for memory.
        base: The matrix that it is a view of.
        unfilled: How many values `torch.distributed.checkpoint` was asked for, and has not written.
    """

    height: int
    width: int
    dtype: torch.dtype
    tiles: Callable[[], Sequence[Tile]]
    folder: Path | None = None
    saved_drift: int = 0
    base: "Matrix | None" = None
    unfilled: int = 0

    @property
    def drift(self) -> int:
        """How many steps the replicas had taken since they were last averaged."""
        return self.saved_drift

    @property
    def is_whole(self) -> bool:
        return sum(tile.area for tile in self.tiles()) == self.height * self.width

    def is_same(self, other: "Matrix") -> bool:
        return other is self

    def before_save(self) -> None:
        """Is called on every rank before a distributed checkpoint takes one copy of each row."""
        if self.drift:
            raise OptplanError("the tables were copied while their replicas differed; call sync() before state_dict()")

    def note_load(self, drift: int) -> None:
        self.saved_drift = drift

    def view(self, rows: range, columns: range) -> "Matrix":
        def tiles() -> list[Tile]:
            return [tile.moved(-rows.start, -columns.start) for tile in within(self.tiles(), rows, columns)]

        return Matrix(len(rows), len(columns), self.dtype, tiles, self.folder, self.drift, self.base or self)

    def write(self, sources: Sequence[Tile]) -> None:
        """The sources must cover this rank's tiles."""
        tiles = self.tiles()
        with torch.inference_mode(False), torch.no_grad():
            copy_tiles(tiles, sources)
        (self.base or self).unfilled -= sum(tile.area for tile in tiles)

    def whole(self, device: torch.device) -> Tensor:
        """It is a view where the table is one tensor in memory."""
        if not self.is_whole:
            raise OptplanError(
                f"this rank holds only a part of these {self.height:,} x {self.width:,} values of a table; "
                "call full_weight or full_optimizer_state on every rank for the whole"
            )
        if len(tiles := self.tiles()) == 1 and self.folder is None:
            return tiles[0].read().to(device, self.dtype)
        return self.joined(self.dtype, device)

    def joined(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        """A copy of a matrix that is whole."""
        values = self._blank(self.height, self.width, dtype, device)
        copy_tiles([Tile.of(values)] if values.numel() else [], self.tiles())
        return values

    def empty_like(self, dtype: torch.dtype, device: torch.device) -> "Matrix":
        tiles = [
            Tile.of(self._blank(len(tile.rows), len(tile.columns), dtype, device), tile.rows.start, tile.columns.start)
            for tile in self.tiles()
        ]
        return Matrix(self.height, self.width, dtype, lambda: tiles, self.folder, self.drift)

    def copied(self, dtype: torch.dtype, device: torch.device) -> "Matrix":
        copy = self.empty_like(dtype, device)
        copy.write(self.tiles())
        return copy

    def __deepcopy__(self, memo: dict[int, Any]) -> "Matrix":
        """torch stages an asynchronous save by this."""
        return self.copied(self.dtype, HOST)

    def _blank(self, height: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """For a table that is too large for memory, it is a file that vanishes with it."""
        size = height * width * dtype.itemsize
        if self.folder is None or device != HOST or not size:
            return torch.empty(height, width, dtype=dtype, device=device)
        with tempfile.TemporaryFile(dir=self.folder) as file:
            file.truncate(size)
            if sys.platform == "linux":  # or a full disk would kill the process at a later write
                os.posix_fallocate(file.fileno(), 0, size)
            return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=dtype).view(height, width)
