"""Reads any rectangle of a saved table, and no more of the files than its rows.

torch's reader takes a whole saved shard into memory to copy any part of it, and one shard may fill a rank.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.checkpoint import FileSystemReader
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorStorageMetadata
from torch.distributed.checkpoint.utils import _create_file_view

from optplan.models.common.arrays import Ints
from optplan.models.common.errors import InvalidInput
from optplan.runtime.state.table_state import overlap


class SavedCheckpoint:
    """A folder that `torch.distributed.checkpoint` wrote. `entries` describes each value, by its flat key."""

    def __init__(self, folder: Path) -> None:
        if not (folder / ".metadata").is_file():
            raise InvalidInput(f"{folder}: there is no .metadata file, so this is no torch.distributed.checkpoint")
        metadata = FileSystemReader(folder).read_metadata()
        self.folder, self._stored = folder, metadata.storage_data
        self.entries: dict[str, Any] = metadata.state_dict_metadata
        self._chunks: dict[str, Ints] = {}
        self._headers: dict[MetadataIndex, Tensor] = {}
        ends: dict[str, int] = defaultdict(int)
        for stored in self._stored.values():
            if stored.transform_descriptors:
                raise InvalidInput(f"{folder}: the checkpoint is compressed, so it cannot be read a piece at a time")
            ends[stored.relative_path] = max(ends[stored.relative_path], stored.offset + stored.length)
        for name, end in ends.items():
            if not (folder / name).is_file() or (folder / name).stat().st_size < end:
                raise InvalidInput(f"{folder / name}: the checkpoint is damaged; this file is missing or cut short")

    def shape(self, key: str) -> tuple[int, ...] | None:
        """It is `None` for a value that is no tensor."""
        entry = self.entries[key]
        return tuple(entry.size) if isinstance(entry, TensorStorageMetadata) else None

    def is_whole(self, key: str) -> bool:
        """Whether all of a tensor was saved. The shards of ranks outside the group that saved it are not."""
        return sum(math.prod(chunk.sizes) for chunk in self.entries[key].chunks) == math.prod(self.entries[key].size)

    def column_starts(self, key: str) -> list[int]:
        return np.unique(self._chunks_of(key)[:, 1]).tolist()

    def read(self, key: str, rows: range, columns: range = range(1)) -> Tensor:
        """A vector is taken as one column."""
        values = torch.empty(len(rows), len(columns), dtype=self.entries[key].properties.dtype)
        chunks = self._chunks_of(key)
        near = (chunks[:, 0] < rows.stop) & (rows.start < chunks[:, 0] + chunks[:, 2])
        for row, column, height, width in chunks[near].tolist():
            down, across = overlap(rows, range(row, row + height)), overlap(columns, range(column, column + width))
            if across:
                index = MetadataIndex(key, (row, column)[: len(self.entries[key].size)])
                part = self._read_chunk(index, (down.start - row, across.start - column), (len(down), len(across)))
                values[down.start - rows.start :, across.start - columns.start :][: len(down), : len(across)] = part
        return values

    def read_by_row(self, key: str, weights_key: str, rows: range, columns: range) -> Tensor:
        """A state by row is a mean over a shard's columns, so that of several shards is averaged by their widths."""
        (height, dim), starts = self.entries[weights_key].size, self.column_starts(weights_key)
        mean = torch.zeros(len(rows), 1)
        for block, bounds in enumerate(zip(starts, [*starts[1:], dim], strict=True)):
            if shared := overlap(columns, range(*bounds)):
                along = range(block * height + rows.start, block * height + rows.stop)
                mean.add_(self.read(key, along), alpha=len(shared) / len(columns))
        return mean

    def _chunks_of(self, key: str) -> Ints:
        """The first row, first column, rows and width of each saved chunk that is not empty."""
        if key not in self._chunks:
            chunks = [chunk for chunk in self.entries[key].chunks if math.prod(chunk.sizes)]
            self._chunks[key] = np.array([(*(*c.offsets, 0)[:2], *(*c.sizes, 1)[:2]) for c in chunks])
        return self._chunks[key]

    def _read_chunk(self, index: MetadataIndex, offsets: Sequence[int], size: Sequence[int]) -> Tensor:
        """A chunk is a `torch.save` archive, in which the values lie as they did in memory."""
        stored = self._stored[index]
        with open(self.folder / stored.relative_path, "rb") as file:
            if index not in self._headers:
                archive: Any = _create_file_view(file, stored.offset, stored.length)
                self._headers[index] = torch.load(archive, map_location="meta", weights_only=True)
            header: Any = self._headers[index]
            strides = (*header.stride(), 1)[:2]
            first = header.storage_offset() + offsets[0] * strides[0] + offsets[1] * strides[1]
            values = torch.empty(1 + (size[0] - 1) * strides[0] + (size[1] - 1) * strides[1], dtype=header.dtype)
            file.seek(stored.offset + header.untyped_storage()._checkpoint_offset + first * values.element_size())
            if file.readinto(values.view(torch.uint8).numpy().data) != values.nbytes:
                raise InvalidInput(f"{file.name}: the checkpoint is damaged; this file is cut short")
        return values.as_strided(size, strides)
