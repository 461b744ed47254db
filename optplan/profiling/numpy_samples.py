"""Streams NumPy arrays that are named after features, from an `.npz` archive or from `.npy` files.

A feature is an array with a row for each bag, or its ids in a flat array beside `NAME.lengths` or `NAME.offsets`.
A single array may also have a row for each sample and a column for each feature, as MLPerf's DLRM keeps Criteo.
"""

import math
import re
import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from optplan.models.common.errors import InvalidInput
from optplan.profiling.chunks import CHUNK_IDS, Chunk, Jagged, bare_title, from_padded, match_columns, whole_numbers
from optplan.profiling.layout import CRITEO_FEATURES, Layout, criteo_names

_PART = re.compile(r"(.+)[._/](values|ids|indices|lengths|offsets)", re.IGNORECASE)


def read_npz(path: Path, features: Collection[str], layout: Layout) -> Iterator[Chunk]:
    with zipfile.ZipFile(path) as archive, ExitStack() as stack:
        names = [name for name in archive.namelist() if name.endswith(".npy")]
        if not names:
            raise InvalidInput("is a workbook or a zip archive, not NumPy's; save the samples as CSV")
        yield from _chunks({name[:-4]: stack.enter_context(archive.open(name)) for name in names}, features, layout)


def read_npy_files(paths: Sequence[Path], features: Collection[str], layout: Layout) -> Iterator[Chunk]:
    """Reads `.npy` files that are named after features, or else files of any names that each hold all the features."""
    named = {bare_title(_feature_and_part(path.stem, features)[0]) for path in paths} & set(map(bare_title, features))
    if named or {path.stem for path in paths} == set(map(str, range(CRITEO_FEATURES))):
        sources = [{path.stem: path for path in paths}]
    elif len(features) == 1 and not (layout.columns or layout.is_criteo):
        sources = [dict.fromkeys(features, path) for path in paths]
    else:
        sources = [{path.stem: path} for path in paths]
    for source in sources:
        with ExitStack() as stack:
            files = {name: stack.enter_context(path.open("rb")) for name, path in source.items()}
            yield from _chunks(files, features, layout)


class _Array:
    """Reads an array in NumPy's format from front to back, some rows at a time."""

    def __init__(self, name: str, file: IO[bytes]) -> None:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        self.shape, by_columns, self._dtype = read_header(file)
        if self._dtype.kind not in "iuf" or len(self.shape) not in (1, 2):
            raise InvalidInput(f"{name!r} must be numbers in one or two dimensions, not {self._dtype} {self.shape}")
        self.name, self.unread, self.size = name, self.shape[0], math.prod(self.shape)
        self._file, self._start = file, file.tell()
        self._by_columns = by_columns and len(self.shape) == 2

    def take(self, rows: int) -> NDArray[Any]:
        if not 0 <= rows <= self.unread:
            raise InvalidInput(f"{self.name!r} has {self.shape[0]:,} entries, which does not match its bags")
        first, self.unread = self.shape[0] - self.unread, self.unread - rows
        if not self._by_columns:
            return self._read(rows * math.prod(self.shape[1:])).reshape(rows, *self.shape[1:])
        block = np.empty((rows, self.shape[1]), self._dtype)
        for column in range(self.shape[1]):
            self._file.seek(self._start + (column * self.shape[0] + first) * self._dtype.itemsize)
            block[:, column] = self._read(rows)
        return block

    def _read(self, count: int) -> NDArray[Any]:
        data = self._file.read(count * self._dtype.itemsize)
        if len(data) < count * self._dtype.itemsize:
            raise EOFError(f"{self.name!r} ends early")
        return np.frombuffer(data, self._dtype)


class _Feature:
    def __init__(self, name: str, parts: Mapping[str, _Array]) -> None:
        if "ids" not in parts:
            raise InvalidInput(f"feature {name!r} has {' and '.join(parts)}, but no ids")
        self._what = f"the ids of feature {name!r}"
        self.ids, self._sizes = parts["ids"], parts.get("lengths") or parts.get("offsets")
        self._offset = parts["offsets"].take(1) if self._sizes and "lengths" not in parts else None
        self.bags = (self._sizes or self.ids).unread

    def take(self, bags: int) -> Jagged:
        if self._sizes is None:
            return from_padded(self._what, self.ids.take(bags))
        lengths = whole_numbers(repr(self._sizes.name), self._sizes.take(bags)).astype(np.int64)
        if self._offset is not None:
            offsets = np.append(self._offset.astype(np.int64), lengths)
            lengths, self._offset = np.diff(offsets), offsets[-1:]
        return Jagged(self.ids.take(int(lengths.sum())), lengths)


def _feature_and_part(name: str, features: Collection[str]) -> tuple[str, str]:
    if name in features or not (match := _PART.fullmatch(name)):
        return name, "ids"
    return match[1], match[2].lower() if match[2].lower() in ("lengths", "offsets") else "ids"


def _chunks(files: Mapping[str, IO[bytes]], features: Collection[str], layout: Layout) -> Iterator[Chunk]:
    [(name, file), *others] = files.items()
    if others or bare_title(_feature_and_part(name, features)[0]) in map(bare_title, features):
        return _chunks_of_arrays(files, features, layout)
    return _chunks_of_columns(_Array(name, file), features, layout)


def _chunks_of_columns(array: _Array, features: Collection[str], layout: Layout) -> Iterator[Chunk]:
    """Yields the chunks of an array that has a column for each feature."""
    width = math.prod(array.shape[1:])
    titles = layout.titles([str(column) for column in range(width)], features)
    if not (layout.columns or (width == CRITEO_FEATURES and criteo_names(features))):
        raise InvalidInput(
            f"has no column that is named after a feature, such as {list(features)[:8]}; it has the array "
            f"{array.name!r} of shape {array.shape}. Name it after its feature, or its columns with --columns"
        )
    places = match_columns(titles, features)
    while array.unread:
        block = array.take(min(array.unread, CHUNK_IDS // width + 1)).reshape(-1, width)
        yield {name: from_padded(f"the ids of feature {name!r}", block[:, index]) for name, index in places.items()}


def _chunks_of_arrays(files: Mapping[str, IO[bytes]], features: Collection[str], layout: Layout) -> Iterator[Chunk]:
    """Yields chunks that each hold the same fraction of every feature's bags, so that the features keep in step."""
    names: dict[str, dict[str, str]] = {}
    for name in files:
        title, part = _feature_and_part(name, features)
        if names.setdefault(title, {}).setdefault(part, name) != name:
            raise InvalidInput(f"both {names[title][part]!r} and {name!r} hold the {part} of {title!r}; keep one")
    parts = list(names.values())
    streams = {
        feature: _Feature(feature, {part: _Array(name, files[name]) for part, name in parts[index].items()})
        for feature, index in match_columns(layout.titles(list(names), features), features).items()
    }
    count = sum(stream.ids.size + stream.bags for stream in streams.values()) // CHUNK_IDS + 1
    for index in range(count):
        yield {
            feature: stream.take(stream.bags * (index + 1) // count - stream.bags * index // count)
            for feature, stream in streams.items()
        }
    for feature, stream in streams.items():
        if stream.ids.unread:
            raise InvalidInput(
                f"the bags of feature {feature!r} leave {stream.ids.unread:,} of its ids over; "
                "lengths must add up to the number of ids, and offsets must end at it"
            )
