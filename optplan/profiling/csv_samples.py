"""Streams delimited text with a column for each feature and a line for each sample."""

import csv
from collections.abc import Collection, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import IO

from optplan.files.text_streams import open_text
from optplan.models.common.errors import InvalidInput
from optplan.profiling.bag_parser import BagParser, warn_of_other_bases
from optplan.profiling.chunks import CHUNK_IDS, Chunk, match_columns
from optplan.profiling.csv_header import Header, find_header, split_lines
from optplan.profiling.layout import Layout

_HEADER_SEARCH_LINES = 100
_LONGEST_LINE = 2**24
_CHUNK_CHARACTERS = 8 * CHUNK_IDS


def read_csv(path: Path, features: Collection[str], layout: Layout) -> Iterator[Chunk]:
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_LINE))
    # Ids are digits, so stray bytes can only be in columns that are not read, or be refused as ids.
    with open_text(path) as text:
        lines = _lines(text)
        start = list(islice(lines, _HEADER_SEARCH_LINES))
        header = find_header(start, features, layout)
        places = match_columns(header.titles, features)
        parsers = {feature: BagParser(feature, layout) for feature in places}
        for numbers, rows in _row_groups(chain(start[header.lines :], lines), header, places):
            yield {
                feature: parser.parse([row[places[feature]] for row in rows], "line", numbers)
                for feature, parser in parsers.items()
            }
    warn_of_other_bases(path, parsers.values(), layout)


def _lines(text: IO[str]) -> Iterator[str]:
    while line := text.readline(_LONGEST_LINE):
        if len(line) == _LONGEST_LINE:
            raise InvalidInput(f"has a line of over {_LONGEST_LINE:,} characters, which is the limit")
        yield line


def _is_blank_or_comment(row: list[str], width: int, has_other_columns: bool) -> bool:
    """Tells whether to skip a line. Where every column is a feature, a line of empty cells is a sample without ids."""
    if not any(row):
        return has_other_columns or len(row) < width
    return row[0].startswith("# ") or (row[0].startswith("#") and len(row) < width)


def _row_groups(
    lines: Iterator[str], header: Header, places: Mapping[str, int]
) -> Iterator[tuple[list[int], list[list[str]]]]:
    """Yields the line numbers and the cells of the samples, a chunk at a time."""
    reader, titles = split_lines(lines, header.separator), header.titles
    width = len(titles) - next(index for index, title in enumerate(reversed(titles)) if title.strip())
    numbers, rows, characters = [], [], 0
    try:
        for row in reader:
            if row == header.cells or _is_blank_or_comment(row, width, has_other_columns=len(places) < width):
                continue  # files that were joined repeat their header
            if len(row) < width or any(row[len(titles) :]):
                raise csv.Error(f"has {len(row)} cells, but there are {width} columns; separate the ids of a bag by |")
            numbers.append(header.lines + reader.line_num)
            rows.append(row)
            characters += sum(map(len, row)) + 16 * len(row)
            if characters >= _CHUNK_CHARACTERS:
                yield numbers, rows
                numbers, rows, characters = [], [], 0
    except csv.Error as error:
        raise InvalidInput(f"line {header.lines + reader.line_num}: {error}") from None
    if rows:
        yield numbers, rows
