"""Checks on single values. Each returns the value in its canonical form, or raises `InvalidInput` naming the field."""

import difflib
from collections.abc import Collection, Iterable, Mapping
from enum import StrEnum
from itertools import islice
from numbers import Integral, Real
from typing import Any, SupportsInt, TypeVar, cast

import numpy as np

from optplan.models.common.errors import InvalidInput

Choice = TypeVar("Choice", bound=StrEnum)
Kind = TypeVar("Kind")


def suggestion(word: object, known: Iterable[str]) -> str:
    """Returns advice about an unknown word, which names the nearest known one, or else the first few."""
    names = [str(name) for name in known]
    if nearest := difflib.get_close_matches(str(word).lower(), names, n=1):
        return f"did you mean {nearest[0]!r}?"
    return "expected one of " + ", ".join(names[:16]) + (", ..." if len(names) > 16 else "")


def whole_number(field: str, value: object, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise InvalidInput(f"{field} must be a whole number, not {value!r}")
    if not isinstance(value, Integral) and not float(value).is_integer():
        raise InvalidInput(f"{field} must be a whole number, not {value!r}")
    whole = int(cast(SupportsInt, value))
    if not low <= whole <= high:
        raise InvalidInput(f"{field} must be between {low:,} and {high:,}, not {whole:,}")
    return whole


def number(field: str, value: object, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise InvalidInput(f"{field} must be a number, not {value!r}")
    if value < low or not value <= high:  # the second test also catches NaN
        raise InvalidInput(f"{field} must be between {low:g} and {high:g}, not {value}")
    return float(value)


def flag(field: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InvalidInput(f"{field} must be true or false, not {value!r}")
    return bool(value)


def text(field: str, value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise InvalidInput(f"{field} must be non-empty text, not {value!r}")
    return str(value)


def choice(field: str, value: object, choices: type[Choice]) -> Choice:
    if isinstance(value, choices):
        return value
    spelling = str(getattr(value, "value", value))  # TorchRec's own enums are welcome too
    try:
        return choices(spelling.strip().lower())
    except ValueError:
        raise InvalidInput(f"unknown {field} {spelling!r}; {suggestion(spelling, choices)}") from None


def instance(field: str, value: object, kind: type[Kind]) -> Kind:
    if not isinstance(value, kind):
        raise InvalidInput(f"{field} must be of type {kind.__name__}, not {type(value).__name__}")
    return value


def is_list(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def listed(field: str, value: Any, most: int) -> list[Any]:
    if not is_list(value):
        raise InvalidInput(f"{field} must be a list, not {type(value).__name__}")
    if len(values := list(islice(value, most + 1))) > most:
        raise InvalidInput(f"there are more than {most:,} {field}, which is the limit")
    return values


def mapping(field: str, value: object) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise InvalidInput(f"{field} must map names to values, and not be {value!r:.60}")
    return value


def check_keys(given: Collection[str], known: Collection[str], required: Iterable[str]) -> None:
    if unknown := [key for key in given if key not in known]:
        raise InvalidInput(f"unknown key {unknown[0]!r}; {suggestion(unknown[0], known)}")
    if missing := [key for key in required if key not in given]:
        raise InvalidInput(f"{missing[0]} is missing")


def one_or_many(field: str, value: Any) -> list[Any]:
    values = list(value) if is_list(value) else [value]
    if not values:
        raise InvalidInput(f"{field} must not be empty")
    return values


def format_version(given: object, newest: int) -> int:
    """Returns the version of a stored format, unless it is too new for this release to read."""
    version = whole_number("format_version", given, 1, 2**31)
    if version > newest:
        raise InvalidInput(f"has format_version {version}, and this optplan reads up to {newest}; upgrade it")
    return version


def freeze(instance: object, **fields: object) -> None:
    """Sets the fields of a frozen dataclass from inside its constructor."""
    instance.__dict__.update(fields)
