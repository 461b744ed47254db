"""Reads and checks one saved value, and of a table no more of the files than the rows that are asked for.

torch's reader takes a whole saved shard into memory to copy any part of it, and one shard may fill a rank.
"""

import io
import math
import os
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed._shard._utils import narrow_tensor_by_index
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.checkpoint.planner_helpers import _create_read_items
from torch.distributed.checkpoint.utils import find_tensor_shard

from optplan.models.common.arrays import Ints
from optplan.models.common.errors import InvalidInput
from optplan.runtime.state.blocks import overlap, span

_READ_BYTES = 2**20


class Chunk(NamedTuple):
    """Where a `torch.save` archive lies in a file."""

    file: Path
    offset: int
    length: int
    crc32: int | None

    @contextmanager
    def open(self) -> Iterator[Any]:
        with open(self.file, "rb") as file:
            yield _Window(file, self.offset, self.length)

    def load(self, device: str = "cpu", is_tensor: bool = True) -> Any:
        with self.open() as archive:
            return torch.load(archive, map_location=device, weights_only=is_tensor)

    def verify(self, key: str) -> None:
        """Others' checkpoints have no checksums of ours, but an archive has its own, which torch does not check."""
        with self.open() as archive:
            if self.crc32 is None:
                is_intact = _is_intact_zip(archive)
            else:
                found = 0
                for data in iter(partial(archive.read, _READ_BYTES), b""):
                    found = zlib.crc32(data, found)
                is_intact = found == self.crc32
        if not is_intact:
            raise InvalidInput(f"{self.file}: the checkpoint is damaged; {key!r} does not match its checksum")


class Stored:
    """A value in a checkpoint.

    Attributes:
        shape: It is `None` for a value that is no tensor.
        chunks: By their offsets in the tensor.
        path: Its keys in the nested state that was saved.
    """

    def __init__(self, described: Any, path: Sequence[str | int]) -> None:
        self._described, self.path = described, tuple(path)
        self.shape = tuple(described.size) if isinstance(described, TensorStorageMetadata) else None
        self.chunks: dict[tuple[int, ...], Chunk] = {}
        self._headers: dict[Chunk, Any] = {}

    @property
    def dtype(self) -> torch.dtype:
        return self._described.properties.dtype

    @property
    def is_whole(self) -> bool:
        """Whether all of a tensor was saved. The shards of ranks outside the group that saved it are not."""
        return sum(math.prod(chunk.sizes) for chunk in self._described.chunks) == math.prod(self._described.size)

    @cached_property
    def column_starts(self) -> list[int]:
        return np.unique(self._boxes[:, 1]).tolist()

    def value(self) -> Any:
        """All of it, on the host."""
        if self.shape is None:
            return self.chunks[()].load(is_tensor=False)
        return self.fill(torch.empty(self.shape, dtype=self.dtype, device="cpu"))

    def fill(self, tensor: Tensor) -> Tensor:
        """Copies into a tensor of any kind what this rank holds of that."""
        for item in _create_read_items("", self._described, tensor):
            saved = self.chunks[tuple(item.storage_index.offset or ())].load()
            target = narrow_tensor_by_index(find_tensor_shard(tensor, item.dest_index), item.dest_offsets, item.lengths)
            target.detach().copy_(narrow_tensor_by_index(saved, item.storage_offsets, item.lengths))
        return tensor

    def read(self, rows: range, columns: range = range(1)) -> Tensor:
        """A rectangle of a matrix. A vector is taken as one column."""
        values, boxes = torch.empty(len(rows), len(columns), dtype=self.dtype, device="cpu"), self._boxes
        near = (boxes[:, 0] < rows.stop) & (rows.start < boxes[:, 0] + boxes[:, 2])
        for row, column, height, width in boxes[near].tolist():
            down, across = overlap(rows, range(row, row + height)), overlap(columns, range(column, column + width))
            if across:
                chunk = self.chunks[(row, column)[: len(self._described.size)]]
                part = self._read_chunk(chunk, (down.start - row, across.start - column), (len(down), len(across)))
                values[span(down, rows.start), span(across, columns.start)] = part
        return values

    def read_by_row(self, weights: "Stored", rows: range, columns: range) -> Tensor:
        """A state by row is a mean over a shard's columns, so that of several shards is averaged by their widths."""
        (height, dim), starts = weights._described.size, weights.column_starts
        mean = torch.zeros(len(rows), 1, device="cpu")
        for block, bounds in enumerate(zip(starts, [*starts[1:], dim], strict=True)):
            if shared := overlap(columns, range(*bounds)):
                if self.shape == (height, len(starts)):
                    part = self.read(rows, range(block, block + 1))
                else:
                    part = self.read(range(block * height + rows.start, block * height + rows.stop))
                mean.add_(part, alpha=len(shared) / len(columns))
        return mean

    @cached_property
    def _boxes(self) -> Ints:
        """The first row, first column, rows and width of each saved chunk that is not empty."""
        chunks = [chunk for chunk in self._described.chunks if math.prod(chunk.sizes)]
        return np.array([(*(*c.offsets, 0)[:2], *(*c.sizes, 1)[:2]) for c in chunks])

    def _read_chunk(self, chunk: Chunk, offsets: Sequence[int], size: Sequence[int]) -> Tensor:
        """In an archive, the values lie as they did in memory."""
        if chunk not in self._headers:
            self._headers[chunk] = chunk.load("meta")
        header = self._headers[chunk]
        strides = (*header.stride(), 1)[:2]
        first = header.storage_offset() + offsets[0] * strides[0] + offsets[1] * strides[1]
        count = 1 + (size[0] - 1) * strides[0] + (size[1] - 1) * strides[1]
        values = torch.empty(count, dtype=header.dtype, device="cpu")
        with chunk.open() as archive:
            archive.seek(header.untyped_storage()._checkpoint_offset + first * values.element_size())
            if archive.readinto(values.view(torch.uint8).numpy().data) != values.nbytes:
                raise InvalidInput(f"{chunk.file}: the checkpoint is damaged; this file is cut short")
        return values.as_strided(size, strides)


class _Window(io.RawIOBase):
    """A part of a file, as a file."""

    def __init__(self, file: Any, offset: int, length: int) -> None:
        self._file, self._offset, self._length = file, offset, length
        self.seek(0)

    def seekable(self) -> bool:
        return True

    def seek(self, position: int, whence: int = os.SEEK_SET) -> int:
        start = {os.SEEK_SET: 0, os.SEEK_CUR: self._file.tell() - self._offset, os.SEEK_END: self._length}[whence]
        return self._file.seek(self._offset + start + position) - self._offset

    def readinto(self, buffer: Any) -> int:
        return self._file.readinto(memoryview(buffer)[: max(0, self._length - self.tell())])


def _is_intact_zip(archive: Any) -> bool:
    try:
        with zipfile.ZipFile(archive) as members:
            # After `set_crc32_options(False)`, torch writes zeros for the checksums.
            return not any(member.CRC for member in members.infolist()) or members.testzip() is None
    except (zipfile.BadZipFile, EOFError, NotImplementedError, ValueError):
        return False
