"""Works out from the first lines of delimited text what separates its cells, and what its columns are called."""

import csv
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from optplan.models.common.errors import InvalidInput
from optplan.profiling.bag_parser import is_readable
from optplan.profiling.chunks import bare_title, match_columns
from optplan.profiling.layout import CRITEO_FEATURES, Layout, criteo_names

_SEPARATORS = (",", "\t", ";", "::")
_BAG_SEPARATORS = ("|", " ")  # they separate cells only where nothing else does
_COMMENT = re.compile(r"# |#[^0-9]*$")  # a sample may start with a spreadsheet's #N/A
_NONCHARACTER = "\uffff"
_CRITEO_WIDTHS = (40, 39)  # a label, which test sets lack, 13 counts and 26 ids


class Header(NamedTuple):
    """Says how to read a file. Its samples start after `lines` lines, and any that equals `cells` repeats a header."""

    lines: int
    separator: str
    titles: Sequence[str]
    cells: list[str] | None


def split_lines(lines: Iterable[str], separator: str) -> Any:
    """Returns a `csv.reader`, which by itself takes only separators of one character."""
    if len(separator) > 1:
        return split_lines((line.replace(separator, _NONCHARACTER) for line in lines), _NONCHARACTER)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def find_header(lines: Sequence[str], features: Collection[str], layout: Layout) -> Header:
    numbered = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    if not numbered:
        raise InvalidInput("is empty")
    if layout.columns or layout.is_criteo:
        return _given_header([pair for pair in numbered if not _COMMENT.match(pair[1])] or numbered, features, layout)
    return _own_header(numbered, features)


def _cells(line: str, separator: str) -> list[str]:
    return next(split_lines([line], separator), [])


def _own_header(lines: list[tuple[int, str]], features: Collection[str]) -> Header:
    """Finds the first line that, under some separator, names the most features."""
    wanted = set(map(bare_title, features))
    splits = [(number, each, _cells(line, each)) for number, line in lines for each in (*_SEPARATORS, "|")]
    splits = [split for split in splits if _may_be_header(split[2], features, is_first_line=split[0] == lines[0][0])]
    best = max(splits, key=lambda split: len(wanted.intersection(map(bare_title, split[2]))), default=None)
    if best and wanted.intersection(map(bare_title, best[2])):
        return Header(*best, best[2] if _has_letters(best[2]) else None)
    first = max((_cells(lines[0][1], separator) for separator in _SEPARATORS), key=len)
    criteo = ", or pass --format criteo if it is one of Criteo's" if len(first) in _CRITEO_WIDTHS else ""
    raise InvalidInput(
        f"has no column that is named after a feature, such as {list(features)[:8]}; its first line has "
        f"{[cell[:40] for cell in first[:8]]}. Name its {len(first):,} columns with --columns{criteo}"
    )


def _has_letters(cells: list[str]) -> bool:
    return any(map(str.isalpha, "".join(cells)))


def _may_be_header(cells: list[str], features: Collection[str], is_first_line: bool) -> bool:
    """Keeps a sample from passing for the header where features are named by numbers, as a data frame's columns are."""
    titles = [cell.strip() for cell in cells if cell.strip()]
    is_counting = titles == list(map(str, range(len(titles))))
    are_features = len(set(titles).intersection(features)) == len(titles)
    return _has_letters(cells) or (is_first_line and (is_counting or are_features))


def _given_header(lines: list[tuple[int, str]], features: Collection[str], layout: Layout) -> Header:
    """Takes the titles from the options. A header that the file has as well is skipped."""
    number, line = lines[0]
    widths = _CRITEO_WIDTHS if layout.is_criteo else (len(layout.columns or ()),)
    separator = _separator([line for _, line in lines], widths, layout.bag_separator)
    first = _cells(line, separator)
    if not layout.is_criteo:
        titles = layout.titles(
            [""] * (len(first) - (first[widths[0] :] == [""])), features
        )  # a separator may end a line
    elif len(first) not in widths:
        raise InvalidInput(f"line {number}: has {len(first):,} cells, not Criteo's 40; for other files, use --columns")
    elif names := layout.columns or criteo_names(features):
        titles = [""] * (len(first) - CRITEO_FEATURES) + list(names)
    else:
        raise InvalidInput(
            "the features are not numbered 0 to 25 or 1 to 26, so name Criteo's 26 columns of ids with --columns"
        )
    places = match_columns(titles, features)
    own = {bare_title(cell): index for index, cell in enumerate(first) if not is_readable(cell, layout)}
    for feature, index in places.items():
        if (found := own.get(bare_title(feature), index)) != index:
            raise InvalidInput(f"its header has {feature!r} in column {found + 1}, but --columns in {index + 1}")
    telling = [0] if layout.is_criteo else places.values()  # Kaggle's titles, such as C1, are hexadecimal numbers
    if all(index in own.values() and first[index].strip()[:1].isalpha() for index in telling):
        return Header(number, separator, titles, first)
    return Header(number - 1, separator, titles, None)


def _separator(lines: list[str], widths: Collection[int], bag_separator: str | None) -> str:
    """Picks the separator under which the most lines have as many cells as there are columns."""
    present = [separator for separator in _SEPARATORS if separator in lines[0]]
    present = [each for each in present if each != bag_separator] or (present if max(widths) > 1 else [])
    present = present or [each for each in _BAG_SEPARATORS if each in lines[0].strip() and max(widths) > 1][:1]
    fits = {each: sum(len(_cells(line, each)) in widths for line in lines) for each in present or [_NONCHARACTER]}
    best = [separator for separator, count in fits.items() if count == max(fits.values())]
    if best == [",", ";"] and fits[","]:
        raise InvalidInput("either ',' or ';' could separate its cells; name the other with --bag-separator")
    return next((separator for separator in ("::", "\t") if separator in best), best[0])
