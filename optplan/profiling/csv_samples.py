"""Streams delimited text with a column for each feature and a line for each sample."""

import codecs
import csv
import gzip
import io
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import numpy as np

from optplan.models.common.errors import InvalidInput
from optplan.profiling.chunks import CHUNK_IDS, Chunk, Jagged, match_columns

_SEPARATORS = ",\t;|"
_HEADER_SEARCH_LINES = 100
_LONGEST_LINE = 2**24
_CHUNK_CHARACTERS = 8 * CHUNK_IDS

_DELIMITERS_TO_SPACES = str.maketrans("|,;[](){}\t\r\n\u00a0", " " * 13)
_ZERO_DECIMALS = re.compile(r"(?<=[0-9])\.00?(?![0-9.])")
_NULLS = re.compile(r"(?i)(?<![^ \0])(?:nan|null|none|n/a|<?na>?)(?![^ \0])")
_PLAIN = re.compile(r"[-0-9 \0]*")
_ONE_FORMATTED_NUMBER = re.compile(r"\s*[1-9][0-9]{0,2}(?:[, \u00a0][0-9]{3})+\s*|\s*[0-9]+,00?\s*")


def read_csv(path: Path, features: Collection[str]) -> Iterator[Chunk]:
    with ExitStack() as stack:
        lines = _lines(_open_text(path, stack))
        start = list(islice(lines, _HEADER_SEARCH_LINES))
        header_line, separator, titles = _find_header(start, features)
        places = match_columns(titles, features)
        columns = {feature: BagParser(feature) for feature in places}
        for numbers, rows in _row_groups(chain(start[header_line:], lines), header_line, separator, titles, places):
            yield {
                feature: parser.parse([row[places[feature]] for row in rows], "line", numbers)
                for feature, parser in columns.items()
            }


class BagParser:
    """Reads one column's cells, such as `7`, `7|8|9`, `7 8 9` and `[7, 8, 9]`. An empty cell is an empty bag."""

    def __init__(self, feature: str) -> None:
        self._feature = feature
        self._holds_lists = False

    def parse(self, cells: Sequence[str], unit: str, numbers: Sequence[int]) -> Jagged:
        try:
            ids, lengths = _bags(cells)
        except (ValueError, OverflowError):
            bad = next((index for index, cell in enumerate(cells) if not _is_readable(cell)), 0)
            raise InvalidInput(
                f"{unit} {numbers[bad]}: feature {self._feature!r} needs whole numbers of up to 64 bits, separated "
                f"by |, not {cells[bad][:80]!r}"
            ) from None
        if not self._holds_lists and (several := np.flatnonzero(lengths > 1).tolist()):
            if all(_ONE_FORMATTED_NUMBER.fullmatch(cells[index]) for index in several):
                raise InvalidInput(
                    f"{unit} {numbers[several[0]]}: feature {self._feature!r} has {cells[several[0]]!r}, which could "
                    "be one id or several; write each id as plain digits, and separate ids by |"
                )
            self._holds_lists = True
        return Jagged(ids, lengths)


def _bags(cells: Sequence[str]) -> tuple[Any, Any]:
    text = "\0".join(cells).translate(_DELIMITERS_TO_SPACES)
    if not _PLAIN.fullmatch(text):
        text = _NULLS.sub("", _ZERO_DECIMALS.sub("", text))
    if not _PLAIN.fullmatch(text) or text.count("\0") != len(cells) - 1:
        raise ValueError
    lengths = np.array([len(cell.split()) for cell in text.split("\0")])
    words = text.replace("\0", " ").split()
    return np.fromiter(map(int, words), np.int64 if "-" in text else np.uint64, len(words)), lengths


def _is_readable(cell: str) -> bool:
    try:
        _bags([cell])
    except (ValueError, OverflowError):
        return False
    return True


def _open_text(path: Path, stack: ExitStack) -> IO[str]:
    file: Any = stack.enter_context(path.open("rb"))
    if file.peek(2).startswith(b"\x1f\x8b"):
        file = stack.enter_context(gzip.open(file))  # noqa: SIM115
    is_utf16 = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Ids are digits, so stray bytes can only be in columns that are not read, or be refused as ids.
    return stack.enter_context(io.TextIOWrapper(file, "utf-16" if is_utf16 else "utf-8-sig", errors="replace"))


def _lines(text: IO[str]) -> Iterator[str]:
    while line := text.readline(_LONGEST_LINE):
        if len(line) == _LONGEST_LINE:
            raise InvalidInput(f"has a line of over {_LONGEST_LINE:,} characters, which is the limit")
        yield line


def _find_header(lines: list[str], features: Collection[str]) -> tuple[int, str, list[str]]:
    """Returns the number, separator and cells of the first line that names the most features."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_LINE))
    wanted = {feature.strip().casefold() for feature in features}
    headers = [
        (number, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True), []))
        for number, line in enumerate(lines, 1)
        for separator in _SEPARATORS
        if line.strip()
    ]
    if not headers:
        raise InvalidInput("is empty")
    return max(headers, key=lambda header: len(wanted.intersection(title.strip().casefold() for title in header[2])))


def _is_blank_or_comment(row: list[str], width: int, has_other_columns: bool) -> bool:
    """Tells whether to skip a line. Where every column is a feature, a line of empty cells is a sample without ids."""
    if not any(row):
        return has_other_columns or len(row) < width
    return row[0].startswith("# ") or (row[0].startswith("#") and len(row) < width)


def _row_groups(
    lines: Iterator[str], header_line: int, separator: str, titles: list[str], places: Mapping[str, int]
) -> Iterator[tuple[list[int], list[list[str]]]]:
    """Yields the line numbers and the cells of the samples, a chunk at a time."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    width = len(titles) - next(index for index, title in enumerate(reversed(titles)) if title.strip())
    numbers, rows, characters = [], [], 0
    try:
        for row in reader:
            if row == titles or _is_blank_or_comment(row, width, has_other_columns=len(places) < width):
                continue  # files that were joined repeat their header
            if len(row) < width or any(row[len(titles) :]):
                raise csv.Error(f"has {len(row)} cells, but the header has {width}; separate the ids of a bag by |")
            numbers.append(header_line + reader.line_num)
            rows.append(row)
            characters += sum(map(len, row)) + 16 * len(row)
            if characters >= _CHUNK_CHARACTERS:
                yield numbers, rows
                numbers, rows, characters = [], [], 0
    except csv.Error as error:
        raise InvalidInput(f"line {header_line + reader.line_num}: {error}") from None
    if rows:
        yield numbers, rows
