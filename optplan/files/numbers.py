"""Numbers as spreadsheets write them: 30,000,000 or 30.000.000 or 3.00E+07, and 1.5 or 1,5."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

from optplan.models.common.errors import InvalidInput

_OTHER_MARK = {".": ",", ",": "."}
_NOTATIONS = {
    mark: re.compile(
        rf"""[+-]?
        (?: [0-9]* | [1-9][0-9]{{0,2}} (?P<group>[{other}\ _'\u2019]) (?:[0-9]{{2,3}}(?P=group))* [0-9]{{3}} )
        (?: [{mark}][0-9]* )?
        (?<=[0-9{mark}]) (?: [eE][+-]?[0-9]+ )?""",
        re.VERBOSE,
    )
    for mark, other in _OTHER_MARK.items()
}
_LONGEST_NUMBER = 64


@dataclass(frozen=True)
class NumberStyle:
    """How one file writes numbers. Only a number such as 1,234 or 1.234 depends on it.

    Attributes:
        shown: The decimal marks that the file's other numbers prove.
        usual: The decimal mark that goes with the file's separator.
    """

    shown: frozenset[str]
    usual: str

    @classmethod
    def of(cls, wholes: Iterable[str], fractions: Iterable[str], separator: str) -> "NumberStyle":
        """Learns the style from all of a file's numbers: those that must be whole, and the others."""
        whole_readings = [_readings(text) for text in set(wholes) if not text.isdigit()]
        readings = whole_readings + [_readings(text) for text in set(fractions) if not text.isdigit()]
        shown = _sole_marks(readings) or _sole_marks(
            {mark: value for mark, value in reading.items() if value.is_integer()} for reading in whole_readings
        )
        return cls(shown, "," if separator == ";" else ".")

    def parse(self, field: str, text: str, whole: bool) -> float:
        readings = _readings(text)
        if not readings:
            raise InvalidInput(f"{field} must be a {'whole number' if whole else 'number'}, not {text[:80]!r}")
        if len(set(readings.values())) > 1:
            return self._choose(field, text, readings, whole)
        value = next(iter(readings.values()))
        if len(self.shown) > 1 and self.usual not in readings and not whole:
            raise InvalidInput(f"{field} is {text!r}, but other numbers here have {self.usual!r} as their decimal mark")
        return value

    def _choose(self, field: str, text: str, readings: dict[str, float], whole: bool) -> float:
        if len(self.shown) == 1:
            return readings[next(iter(self.shown))]
        small, large = sorted(readings.values())
        if whole and not small.is_integer():
            return large
        # With no proof either way, take only the reading that both the separator and the column make likely.
        if not self.shown and readings[self.usual] == (large if whole else small):
            return readings[self.usual]
        raise InvalidInput(f"{field} {text!r} could be {small:g} or {large:.0f}; write {small:.4f} or {large:.0f}")


def _readings(text: str) -> dict[str, float]:
    """Returns the value of `text` under each decimal mark that makes sense of it."""
    if len(text) > _LONGEST_NUMBER:
        return {}
    if text.isascii() and text.isdigit():
        return dict.fromkeys(_OTHER_MARK, float(text))
    if not any(char.isdigit() and not char.isdecimal() for char in text):  # a superscript is not one more digit
        text = unicodedata.normalize("NFKC", text)
    readings = {}
    for mark, notation in _NOTATIONS.items():
        if (match := notation.fullmatch(text)) and re.match(r"[+-]?[.,]?[0-9]", text):
            digits = text.replace(match["group"], "") if match["group"] else text
            readings[mark] = float(digits.replace(mark, "."))
    return readings


def _sole_marks(readings: Iterable[dict[str, float]]) -> frozenset[str]:
    return frozenset(mark for reading in readings if len(reading) == 1 for mark in reading)
