"""Checks on single values. Each returns the value in its canonical form, or raises `InvalidInput` naming the field."""

import difflib
from collections.abc import Iterable, Mapping
from enum import StrEnum
from numbers import Integral, Real
from typing import Any, SupportsInt, TypeVar, cast

import numpy as np

from optplan.models.common.errors import InvalidInput

Choice = TypeVar("Choice", bound=StrEnum)


def suggestion(word: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest known one, or else the first few."""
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


def is_list(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def one_or_many(field: str, value: Any) -> list[Any]:
    values = list(value) if is_list(value) else [value]
    if not values:
        raise InvalidInput(f"{field} must not be empty")
    return values


def format_version(given: object, newest: int) -> int:
    """The version of a stored format, which this release must be able to read."""
    version = whole_number("format_version", given, 1, 2**31)
    if version > newest:
        raise InvalidInput(f"has format_version {version}, and this optplan reads up to {newest}; upgrade it")
    return version


def freeze(instance: object, **fields: object) -> None:
    """Sets the fields of a frozen dataclass from inside its constructor."""
    instance.__dict__.update(fields)
