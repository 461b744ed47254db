"""Defines the chunks of ids that every reader of sample files yields, and the checks that the readers share."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from optplan.models.common.errors import InvalidInput

CHUNK_IDS = 2**19  # about as many as are held at once

_TYPE = re.compile(r":\s*(?:(?:token|float)(?:_seq)?|u?int[0-9]*|integer|long|str|string)$")
_EXACT_FLOATS = {2: 2**11, 4: 2**24, 8: 2**53}


class Jagged(NamedTuple):
    """Holds bags of one feature as a jagged array: all their ids end to end, and the length of each bag."""

    ids: ArrayLike
    lengths: ArrayLike


Chunk = dict[str, Jagged]


def bare_title(title: str) -> str:
    """Returns a column's title without its case, its outer spaces, and a type as in RecBole's `user:token`."""
    return _TYPE.sub("", title.strip().casefold()).rstrip()


def match_columns(titles: Sequence[str], features: Collection[str]) -> dict[str, int]:
    """Finds the index of each feature's column. Case, spaces and types matter only where they tell features apart."""
    alike = defaultdict(list)
    for feature in features:
        alike[bare_title(feature)].append(feature)
    columns: dict[str, int] = {}
    for index, title in enumerate(titles):
        matches = [title] if title in features else alike.get(bare_title(title), [])
        if len(matches) == 1 and columns.setdefault(matches[0], index) != index:
            raise InvalidInput(f"has two columns for feature {matches[0]!r}; keep one")
    if not columns:
        found = [title[:40] for title in titles[:8]]
        raise InvalidInput(
            f"has no column that is named after a feature, such as {list(features)[:8]}; it has {found}. "
            f"Name its {len(titles):,} columns with --columns"
        )
    return columns


def whole_numbers(what: str, values: ArrayLike) -> NDArray[Any]:
    """Returns an array of integers. Exact floats are accepted, since a data frame uses them for a column with gaps."""
    array = np.asarray(values)
    if array.dtype.kind in "iu":
        return array
    if array.size and array.dtype.kind != "f":
        raise InvalidInput(f"{what} must be whole numbers, not {array.dtype}")
    if array.size:
        inexact = (array != np.floor(array)) | (np.abs(array) > _EXACT_FLOATS.get(array.itemsize, 2**53))
        if inexact.any():
            raise InvalidInput(f"{what} must be exact whole numbers, and {array[inexact][0]} as {array.dtype} is not")
    return array.astype(np.int64)


def from_padded(what: str, values: ArrayLike) -> Jagged:
    """Makes bags from an array with one id or one row of ids for each bag, in which -1 and NaN are padding."""
    array = np.asarray(values)
    if array.ndim not in (1, 2):
        raise InvalidInput(f"{what} must have one or two dimensions, not the shape {array.shape}")
    array = array[:, None] if array.ndim == 1 else array
    if array.dtype.kind == "f":
        array = np.where(np.isnan(array), -1, array)
    array = whole_numbers(what, array)
    present = array != -1
    return Jagged(array[present], present.sum(axis=1))
