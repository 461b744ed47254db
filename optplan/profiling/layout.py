"""Describes how sample files are laid out, where the files do not say so themselves."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from optplan.models.common.errors import InvalidInput
from optplan.models.common.validation import flag, is_list

FORMATS = ("criteo",)
CRITEO_FEATURES = 26

_NUMBERED = re.compile(r"(.*?)([0-9]{1,9})([^0-9]*)")


@dataclass(frozen=True)
class Layout:
    """Holds the options of `Profiler.read`, which documents them."""

    is_criteo: bool = False
    columns: tuple[str, ...] | None = None
    hex: bool = False
    bag_separator: str | None = None

    @classmethod
    def of(
        cls, format: str | None, columns: Sequence[str] | str | None, hex: bool, bag_separator: str | None
    ) -> "Layout":
        """Checks the options as a user gave them."""
        if format not in (None, *FORMATS):
            raise InvalidInput(f"unknown format {format!r}; give {' or '.join(FORMATS)}, or none for any other file")
        names = columns.split(",") if isinstance(columns, str) else columns
        if names is not None:
            names = tuple(names) if is_list(names) else ()
            if not all(isinstance(name, str) for name in names) or not any(map(str.strip, names)):
                raise InvalidInput(f"columns must be a list of names, not {columns!r}")
            if format and len(names) != CRITEO_FEATURES:
                raise InvalidInput(f"with --format criteo, --columns names the 26 columns of ids, not {len(names)}")
        is_hex = flag("hex", hex) or bool(format)
        allowed = r"[^0-9a-fA-F\r\n]+" if is_hex else r"[^0-9\r\n]+"
        if not (bag_separator is None or (isinstance(bag_separator, str) and re.fullmatch(allowed, bag_separator))):
            raise InvalidInput(f"the bag separator must be text with no digit or line break, not {bag_separator!r}")
        return cls(bool(format), names, is_hex, bag_separator)

    def titles(self, found: Sequence[str], features: Collection[str]) -> Sequence[str]:
        """Returns what a file's columns or arrays are to be called, given its own names. Numbers are positions."""
        if self.columns and len(self.columns) != len(found):
            raise InvalidInput(f"has {len(found):,} columns, but --columns names {len(self.columns):,}; name them all")
        if sorted(found) != sorted(map(str, range(len(found)))):
            return self.columns or found
        names = self.columns or (len(found) == CRITEO_FEATURES and criteo_names(features)) or None
        return [names[int(number)] for number in found] if names else found


def criteo_names(features: Collection[str]) -> list[str] | None:
    """Names Criteo's 26 columns of ids after features that are numbered 0 to 25, or 1 to 26, if there are such.

    A model may use only some of the columns if it calls them as TorchRec does (`cat_0`) or as Kaggle does (`C1`).
    """
    series: dict[tuple[str, str], dict[int, str]] = defaultdict(dict)
    for match in filter(None, map(_NUMBERED.fullmatch, features)):
        series[match[1], match[3]][int(match[2])] = match[0]
    numberings = [list(range(first, first + CRITEO_FEATURES)) for first in (0, 1)]
    found = [[names[number] for number in sorted(names)] for names in series.values() if sorted(names) in numberings]
    customary = [[f"cat_{number}" for number in numberings[0]], [f"C{number}" for number in numberings[1]]]
    found = found or [names for names in customary if any(name in features for name in names)]
    return found[0] if len(found) == 1 else None
