"""Finds the header and the rows of a delimited text file."""

import csv
import difflib
import io
import re
import unicodedata
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from optplan.models.common.errors import InvalidInput
from optplan.models.common.text_files import FilePath, read_text

_SEPARATORS = ",;\t| "
_HEADER_SEARCH_LINES = 100
_RULE = re.compile(r"[-=_:+\s]*|```\w*")


class Row(NamedTuple):
    """A line of the file, with those of its cells that are not empty, by the name of their column."""

    line: int
    cells: dict[str, str]


class _Header(NamedTuple):
    line: int
    separator: str
    titles: list[str]


@dataclass(frozen=True)
class Sheet:
    """`skipped` has the titles above the header and the comments below it, each read as if it were a row."""

    separator: str
    rows: list[Row]
    skipped: Iterator[Row]


def read_sheet(path: FilePath, columns: Mapping[str, str], required: Sequence[str], max_rows: int) -> Sheet:
    """Reads at most `max_rows` rows. `columns` maps each accepted title to the name of its column."""
    text = io.StringIO(unicodedata.normalize("NFC", read_text(path)))
    header = _find_header(path, list(islice(text, _HEADER_SEARCH_LINES)), columns, required)
    names = _column_names(f"{path}, line {header.line}", header.titles, columns, required)
    text.seek(0)
    rows = list(islice(_rows(path, islice(text, header.line, None), header, names), max_rows))
    text.seek(0)
    return Sheet(header.separator, rows, _skipped(text, header, names))


def plain_key(title: str) -> str:
    """Turns `Pooling Factors`, `poolingFactors` and `pooling-factors` alike into `pooling_factors`."""
    words = re.sub("(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", title))
    return "_".join(re.findall(r"[^\W_]+", words)).lower()


def _find_header(path: FilePath, lines: list[str], columns: Mapping[str, str], required: Sequence[str]) -> _Header:
    """Finds the first line that, under some separator, has the most of the required titles."""

    def likeness(header: _Header) -> tuple[int, bool]:
        found = {columns.get(plain_key(title)) for title in header.titles}
        # A title or a comment may mention the columns too, so a line that only spaces divide comes last.
        is_prose = header.separator == " " or header.titles[0].startswith("#")
        return len(found.intersection(required)), not is_prose

    headers = [
        _Header(number, separator, titles)
        for number, line in enumerate(lines, 1)
        for separator in _SEPARATORS
        if (titles := _split(line, separator))
    ]
    best = max(headers, key=likeness, default=None)
    if best is None or not likeness(best)[0]:
        problem = "has no header line" if headers else "is empty"
        raise InvalidInput(f"{path}: {problem}; it needs the columns {', '.join(required)}")
    return best


def _column_names(
    where: str, titles: list[str], columns: Mapping[str, str], required: Sequence[str]
) -> list[str | None]:
    """Names the column under each title, with `None` for one to ignore."""
    names = [columns.get(plain_key(title)) for title in titles]
    unused = [title for title, name in columns.items() if name not in names]
    unknown = [title.strip() for title, name in zip(titles, names, strict=True) if not name and plain_key(title)]
    for title in unknown:
        if nearest := difflib.get_close_matches(plain_key(title), unused, n=1, cutoff=0.7):
            raise InvalidInput(f"{where}: unknown column {title!r}; did you mean {columns[nearest[0]]!r}?")
    for name in dict.fromkeys(columns.values()):
        if names.count(name) > 1:
            raise InvalidInput(f"{where}: {names.count(name)} columns give {name!r}; keep one")
        if name in required and name not in names:
            raise InvalidInput(f"{where}: the column {name!r} is missing; the header has {titles}")
    if unknown:
        warnings.warn(f"{where}: ignored the unknown columns {unknown}", stacklevel=2)
    return names


def _rows(path: FilePath, lines: Iterator[str], header: _Header, names: list[str | None]) -> Iterator[Row]:
    titles = [title.strip() for title in header.titles]
    without_comments = ("\n" if _is_comment(line) else line for line in lines)
    reader = csv.reader(without_comments, delimiter=header.separator, skipinitialspace=True)
    width = len(titles) - next(index for index, title in enumerate(reversed(titles)) if title)
    while True:
        line = header.line + reader.line_num + 1
        try:
            cells = [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            raise InvalidInput(f"{path}, line {line}: {error}; is a quote left open?") from None
        if any("\n" in cell for name, cell in zip(names, cells, strict=False) if name):
            raise InvalidInput(f"{path}, line {line}: a value runs on into the next line; is a quote left open?")
        if _RULE.fullmatch("".join(cells)) or cells == titles:
            continue
        if any(cells[width:]):
            raise InvalidInput(
                f"{path}, line {line}: has {len(cells)} cells, but the header has {width}; "
                f"put quotes around a value that holds {header.separator!r}"
            )
        yield _row(line, names, cells)


def _skipped(lines: Iterator[str], header: _Header, names: list[str | None]) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if number < header.line or _is_comment(line):
            yield _row(number, names, [cell.strip() for cell in _split(line, header.separator)])


def _row(line: int, names: list[str | None], cells: list[str]) -> Row:
    return Row(line, {name: cell for name, cell in zip(names, cells, strict=False) if name and cell})


def _split(line: str, separator: str) -> list[str]:
    return next(csv.reader([line[:10_000].rstrip()], delimiter=separator, skipinitialspace=True))


def _is_comment(line: str) -> bool:
    return line.lstrip().startswith("#")
