"""A version's index, which says what its files hold."""

import hashlib
import json
import re
from dataclasses import dataclass, field
from typing import Any

from cattrs import BaseValidationError
from cattrs.preconf.json import make_converter

from optplan.models.common.enums import DataType
from optplan.models.common.errors import InvalidInput
from optplan.models.common.validation import format_version
from optplan.models.inputs.table import Table

FORMAT, FORMAT_VERSION = "optplan-published", 1
_TABLE_FIELDS = ("name", "rows", "dim", "dtype", "feature_names", "pooling", "weighted", "module", "ids")


@dataclass(frozen=True)
class Part:
    """What one file has of one table.

    Attributes:
        table: Its place among the index's tables, which also starts the names of its tensors.
        rows, evicted: How many rows there are, and how many raw ids that have lost theirs.
        start, stop: The rows lie within this range, and need no ids if they fill it. For raw ids it is empty.
    """

    table: int
    rows: int
    evicted: int = 0
    start: int = 0
    stop: int = 0


@dataclass(frozen=True)
class File:
    name: str
    bytes: int
    sha256: str
    parts: tuple[Part, ...] = ()

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[\w-]+\.safetensors", self.name):
            raise InvalidInput(f"{self.name!r} is not the name of a version's file")


@dataclass(frozen=True)
class Index:
    """A version is full if it has no parent, and is otherwise a delta.

    Attributes:
        run: The same in all versions of one training run, also after it has resumed.
        id: Tells this version from any other with its number.
        parent: The id of the version that a delta changes.
        base: The number of the full version that it rests on, or its own.
        time: When it was written, in ISO 8601.
        tables: Each has the type in which its rows are stored.
        concatenate, compact: The trainer's arguments of these names, which shape its outputs.
        dense: The file of the model's other weights, which is whole in every version.
    """

    version: int
    run: str
    id: str
    parent: str | None
    base: int
    time: str
    tables: tuple[Table, ...]
    files: tuple[File, ...] = ()
    concatenate: dict[str, list[str]] = field(default_factory=dict)
    compact: tuple[str, ...] = ()
    dense: File | None = None

    @property
    def is_full(self) -> bool:
        return self.parent is None

    @property
    def parts(self) -> list[Part]:
        return [part for file in self.files for part in file.parts]

    @property
    def bytes(self) -> int:
        return sum(file.bytes for file in (*self.files, self.dense) if file)


def as_published(table: Table, dtype: DataType) -> Table:
    """The table in this type, without what only a planner needs."""
    fields: dict[str, Any] = {**_fields_of(table), "dtype": dtype}
    return Table(**fields)


def encode(index: Index) -> bytes:
    body = {"format": FORMAT, "format_version": FORMAT_VERSION} | _converter.unstructure(index)
    return json.dumps(body | {"sha256": _checksum(body)}, separators=(",", ":")).encode()


def decode(data: bytes) -> Index:
    try:
        body = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"is damaged, and no longer JSON ({error})") from None
    if not isinstance(body, dict) or body.get("format") != FORMAT:
        raise InvalidInput("is not the index of a published version")
    format_version(body.get("format_version"), FORMAT_VERSION)
    if body.pop("sha256", None) != _checksum(body):
        raise InvalidInput("is damaged: it does not match its checksum")
    try:
        return _converter.structure(body, Index)
    except BaseValidationError as error:
        raise InvalidInput(f"is not a valid index ({error.exceptions[0]!r})") from None


def _checksum(body: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _fields_of(table: Table) -> dict[str, Any]:
    return {name: getattr(table, name) for name in _TABLE_FIELDS}


_converter = make_converter(omit_if_default=True)
_converter.register_unstructure_hook(Table, _fields_of)
_converter.register_structure_hook(Table, lambda fields, _: Table(**fields))
