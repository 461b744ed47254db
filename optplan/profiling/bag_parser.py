"""Reads the ids in cells of text."""

import re
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import repeat
from pathlib import Path

import numpy as np

from optplan.models.common.errors import InvalidInput
from optplan.profiling.chunks import Jagged
from optplan.profiling.layout import Layout

_DELIMITERS_TO_SPACES = str.maketrans("|,;[](){}\t\r\n\u00a0", " " * 13)
_ZERO_DECIMALS = re.compile(r"(?<=[0-9])\.00?(?![0-9.])")
_NULLS = re.compile(r"(?i)(?<![^ \0])(?:nan|null|none|n/a|<?na>?)(?![^ \0])")
_DECIMAL = re.compile(r"[-0-9 \0]*")
_HEXADECIMAL = re.compile(r"[0-9a-fA-FxX \0]*")
_ONE_FORMATTED_NUMBER = re.compile(r"\s*[1-9][0-9]{0,2}(?:[, \u00a0][0-9]{3})+\s*|\s*[0-9]+,00?\s*")
_SEPARATED = re.compile(r"[0-9a-fA-F]+([^0-9a-zA-Z.+ \ufffd]{1,4})(?:[0-9a-fA-F]+\1)*[0-9a-fA-F]+")
_WORD = re.compile(r"[0-9a-fA-FxX]+")
_CELLS_EXAMINED = 1000
_MOST_DIGITS_BY_CHANCE = 12  # a hexadecimal digit is under 10 five times in eight


class BagParser:
    """Reads one column's cells, such as `7`, `7|8|9`, `7 8 9` and `[7, 8, 9]`. An empty cell is an empty bag."""

    def __init__(self, feature: str, layout: Layout) -> None:
        self.feature, self._layout = feature, layout
        self._holds_lists = layout.bag_separator in (",", " ")
        self._first_cells: list[str] = []

    def parse(self, cells: Sequence[str], unit: str, numbers: Sequence[int]) -> Jagged:
        """Returns the cells' bags. An error names its cell by `unit`, such as "line", and its entry in `numbers`."""
        try:
            bags = _bags(cells, self._layout)
        except (ValueError, OverflowError):
            bad = next((index for index, cell in enumerate(cells) if not is_readable(cell, self._layout)), 0)
            raise InvalidInput(
                f"{unit} {numbers[bad]}: feature {self.feature!r} needs whole numbers of up to 64 bits, separated "
                f"by {self._layout.bag_separator or '|'!r}, not {cells[bad][:80]!r}{self._advice(cells[bad])}"
            ) from None
        if not self._holds_lists and (several := np.flatnonzero(np.greater(bags.lengths, 1)).tolist()):
            if all(_ONE_FORMATTED_NUMBER.fullmatch(cells[index]) for index in several):
                raise InvalidInput(
                    f"{unit} {numbers[several[0]]}: feature {self.feature!r} has {cells[several[0]]!r}, which could "
                    "be one id or several; write each id as plain digits, or name what separates ids (--bag-separator)"
                )
            self._holds_lists = True
        self._first_cells += (cell[:80] for cell in cells[: _CELLS_EXAMINED - len(self._first_cells)])
        return bags

    @property
    def may_be_in_another_base(self) -> bool:
        """Tells whether the first ids look decimal under `hex`, or else look like hashes that have no letter."""
        words = set(_WORD.findall(_NULLS.sub("", _ZERO_DECIMALS.sub("", " ".join(self._first_cells)))))
        if self._layout.hex:
            digits = sum(len(word) for word in {word.lstrip("0") for word in words} if len(word) > 1)
            return all(map(str.isdigit, words)) and digits > _MOST_DIGITS_BY_CHANCE
        return any(len(word) > 1 and word.startswith("0") for word in words)

    def _advice(self, cell: str) -> str:
        if is_readable(cell, replace(self._layout, hex=True)):
            return "; if the ids are hexadecimal, pass --hex"
        if found := _SEPARATED.fullmatch(cell[:10_000].strip(" []")):
            return f"; if {found[1]!r} separates its ids, pass --bag-separator {found[1]!r}"
        return ""


def warn_of_other_bases(path: Path, parsers: Iterable[BagParser], layout: Layout) -> None:
    """Warns of columns that read without an error, but may not be in the base that they were read in."""
    if layout.is_criteo or not (features := [parser.feature for parser in parsers if parser.may_be_in_another_base]):
        return
    doubt = (
        "have no letter, but were read as hexadecimal, since --hex applies to every column"
        if layout.hex
        else "have leading zeros, and were read as decimal; if they are hexadecimal, pass --hex"
    )
    warnings.warn(f"{path}: the ids of {', '.join(map(repr, features[:8]))} {doubt}", stacklevel=2)


def is_readable(cell: str, layout: Layout) -> bool:
    try:
        _bags([cell], layout)
    except (ValueError, OverflowError):
        return False
    return True


def _bags(cells: Sequence[str], layout: Layout) -> Jagged:
    if layout.bag_separator:
        cells = [cell.replace(layout.bag_separator, " ") for cell in cells]
    text = "\0".join(cells).translate(_DELIMITERS_TO_SPACES)
    plain = _HEXADECIMAL if layout.hex else _DECIMAL
    if not plain.fullmatch(text):
        text = _NULLS.sub("", _ZERO_DECIMALS.sub("", text))
    if not plain.fullmatch(text) or text.count("\0") != len(cells) - 1:
        raise ValueError
    lengths = np.array([len(cell.split()) for cell in text.split("\0")])
    words = text.replace("\0", " ").split()
    ids = map(int, words, repeat(16)) if layout.hex else map(int, words)
    return Jagged(np.fromiter(ids, np.int64 if "-" in text else np.uint64, len(words)), lengths)
