"""Finds sample files, and picks the reader for each by its first bytes."""

import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from optplan.models.common.errors import InvalidInput
from optplan.models.common.text_files import FilePath, require_path
from optplan.models.inputs.job import natural_order
from optplan.profiling.chunks import Chunk
from optplan.profiling.csv_samples import read_csv
from optplan.profiling.layout import Layout
from optplan.profiling.numpy_samples import read_npy_files, read_npz
from optplan.profiling.parquet_samples import read_parquet

_SUFFIXES = (".parquet", ".pq", ".csv", ".tsv", ".csv.gz", ".tsv.gz", ".inter", ".npy", ".npz")
_CRITEO_FILES = re.compile(r"(day_[0-9]+|train\.txt|test\.txt)(\.gz)?")
_CRITEO_WITHOUT_IDS = re.compile(r"(day_[0-9]+|train\.txt|test\.txt)_(dense|labels)\.npy")
_READERS = {b"PAR1": read_parquet, b"PK\x03\x04": read_npz}


def open_samples(
    paths: Iterable[FilePath], features: Collection[str], layout: Layout
) -> list[tuple[Path, Iterator[Chunk]]]:
    """Returns the name of each source and an iterator of its chunks. The `.npy` files of a folder are one source."""
    sources = []
    arrays: dict[Path, list[Path]] = defaultdict(list)
    for path in (file for given in paths for file in _files(given, layout)):
        try:
            start = b"" if path.is_fifo() else _first_bytes(path)
        except OSError as error:
            raise InvalidInput(f"{path}: cannot read it: {error.strerror}") from None
        if start != b"\x93NUM":
            sources.append((path, _READERS.get(start, read_csv)(path, features, layout)))
            continue
        arrays[path.parent].append(path)
        if len(arrays[path.parent]) == 1:  # the list is complete by the time that the reader starts
            sources.append((path.parent / "*.npy", read_npy_files(arrays[path.parent], features, layout)))
    return [(name, _naming_failures(chunks)) for name, chunks in sources]


def _files(given: FilePath, layout: Layout) -> list[Path]:
    require_path(given)
    path = Path(given)
    if not path.is_dir():
        return [path]
    found = [
        file
        for file in path.rglob("*")
        if file.name.lower().endswith(_SUFFIXES) or (layout.is_criteo and _CRITEO_FILES.fullmatch(file.name))
        if file.is_file() and not _CRITEO_WITHOUT_IDS.fullmatch(file.name)
        if not any(part.startswith((".", "_")) for part in file.relative_to(path).parts)  # Spark's work files
    ]
    if not found:
        raise InvalidInput(
            f"{path}: holds no Parquet, CSV or NumPy file; name other files one by one, or pass --format criteo"
        )
    return sorted(found, key=lambda file: natural_order(str(file)))


def _first_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(4)


def _naming_failures(chunks: Iterator[Chunk]) -> Iterator[Chunk]:
    try:
        yield from chunks
    except InvalidInput:
        raise
    except (OSError, EOFError, ValueError, zlib.error, zipfile.BadZipFile) as error:
        raise InvalidInput(f"is damaged or cut short: {error}") from None
