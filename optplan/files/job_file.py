"""Reads a job from a TOML file."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

from optplan.files.sheet import plain_key
from optplan.files.tables_file import REQUIRED, read_tables
from optplan.models.common.errors import InvalidInput
from optplan.models.common.limits import MAX_TABLES
from optplan.models.common.text_files import MAX_TOML_BYTES, FilePath, parse_toml, read_text
from optplan.models.common.validation import suggestion
from optplan.models.inputs.constraints import Constraints
from optplan.models.inputs.job import Job
from optplan.models.inputs.table import Table
from optplan.models.inputs.topology import Topology

Made = TypeVar("Made")

_JOB_KEYS = [field.name for field in fields(Job)]
_TOPOLOGY_KEYS = ["preset", *(field.name for field in fields(Topology))]
_COMMAND_LINE_KEYS = ("solver", "time_limit", "seed", "store", "previous", "max_moved")


def read_job(path: FilePath, **overrides: Any) -> Job:
    """Reads a job file and the files that it names, which are relative to its own folder.

    Keywords of `optimize` that describe the job, such as `batch_size`, replace what the file says.
    """
    if str(path).lower().endswith((".csv", ".tsv")):
        raise InvalidInput(
            f'{path}: is a tables file; plan a job file that has tables = "{Path(path).name}" '
            "and a [topology] section with a world_size"
        )
    top = _Section.of_file(path)
    options = top.checked(_JOB_KEYS)
    options["topology"] = _topology(top, options.get("topology"))
    options["tables"] = _tables(top, options.get("tables"))
    if "constraints" in options:
        options["constraints"] = dict(_constraints(top.child("constraints", options["constraints"])))
    if isinstance(options.get("profile"), str) and "profile" not in overrides:
        options["profile"] = top.file("profile", options["profile"])
    return top.make(Job, options | overrides)


@dataclass(frozen=True)
class _Section:
    """A part of a TOML file, which knows the line of each of its keys."""

    path: Path
    lines: list[str]
    values: dict[str, Any]
    name: tuple[str, ...] = ()
    occurrence: int = 0  # among the sections of an array, such as [[tables]]

    @classmethod
    def of_file(cls, path: FilePath) -> "_Section":
        text = read_text(path, MAX_TOML_BYTES)
        return cls(Path(path), text.split("\n"), parse_toml(path, text))

    def child(self, key: str, values: object, occurrence: int = 0) -> "_Section":
        if not isinstance(values, dict):
            raise self.error(key, f"{key} must be a section, such as [{'.'.join((*self.name, key))}]")
        return _Section(self.path, self.lines, values, (*self.name, key), occurrence)

    def checked(self, known: Iterable[str], required: Iterable[str] = ()) -> dict[str, Any]:
        """The values under their keys' usual spellings."""
        known, values = list(known), {}
        for key, value in self.values.items():
            plain = key if key in known else plain_key(key)
            if plain not in known:
                raise self.error(key, f"unknown key {key!r}; {self._advice(plain, known)}")
            if plain in values:
                raise self.error(key, f"{plain} is given twice")
            values[plain] = value
        for key in required:
            if key not in values:
                raise self.error(None, f"{key} is missing")
        return values

    def make(self, kind: Callable[..., Made], values: dict[str, Any]) -> Made:
        """Calls a constructor, and points any complaint at the line of the first key that it names."""
        try:
            return kind(**values)
        except InvalidInput as error:
            message = str(error)
        for pattern in values.get("constraints", ()):
            if message.startswith(f"constraints for {pattern!r}"):
                raise self.child("constraints", {}).child(pattern, {}).error(None, message)
        raise self.error(next((word for word in re.findall(r"\w+", message) if word in values), None), message)

    def file(self, key: str, name: str) -> Path:
        for spelling in (name, name.strip().replace("\\", "/")):
            path = self.path.parent / (Path(spelling).expanduser() if spelling.startswith("~/") else spelling)
            if spelling and path.exists():
                return path
        raise self.error(key, f"{key}: there is no file {str(path)!r}")

    def error(self, key: str | None, message: str) -> InvalidInput:
        line = self._line(key)
        section = f" [{'.'.join(self.name)}]" if self.name else ""
        return InvalidInput(f"{self.path}{f', line {line}' if line else ''}:{section} {message}")

    def _advice(self, key: str, known: list[str]) -> str:
        if key in _COMMAND_LINE_KEYS:
            return f"give it on the command line, as --{key.replace('_', '-')}"
        if self.name and key in _JOB_KEYS:
            return "it belongs at the top of the file, before any section"
        if not self.name and key in _TOPOLOGY_KEYS:
            return "it belongs under [topology]"
        return suggestion(key, known)

    def _line(self, key: str | None) -> int | None:
        """The line of a key, or failing that of this section's heading. `tomllib` keeps no positions."""
        own, wanted = plain_key(".".join(self.name)), plain_key(".".join((*self.name, key or "")))
        heading, heading_line, seen = "", None, -bool(self.name)
        for number, line in enumerate(self.lines, 1):
            if match := re.match(r"\s*\[(.+)\]\s*(#.*)?$", line):
                heading = plain_key(match[1])
                seen += heading == own
                if heading == own and seen == self.occurrence:
                    heading_line = number
                found = heading
            else:
                found = plain_key(f"{heading}.{line.partition('=')[0]}") if re.match(r"[^#=]+=", line) else ""
            if key and found == wanted and seen == self.occurrence:
                return number
        return heading_line


def _topology(top: _Section, given: object) -> Topology:
    if isinstance(given, str):
        top = _Section.of_file(top.file("topology", given))
        given = top.values.get("topology")
    if given is None:
        raise top.error(None, "needs a [topology] section with a world_size")
    section = top.child("topology", given)
    return section.make(Topology, section.checked(_TOPOLOGY_KEYS, required=["world_size"]))


def _tables(top: _Section, given: object) -> list[Table]:
    if isinstance(given, str):
        return read_tables(top.file("tables", given))
    if not isinstance(given, list) or not all(isinstance(values, dict) for values in given):
        raise top.error("tables", 'needs tables = "FILE.csv" before any section, or a [[tables]] section for each')
    if len(given) > MAX_TABLES:
        raise top.error(None, f"has more than {MAX_TABLES:,} tables, which is the limit")
    keys = [field.name for field in fields(Table)]
    sections = (top.child("tables", values, index) for index, values in enumerate(given))
    return [section.make(Table, section.checked(keys, REQUIRED)) for section in sections]


def _constraints(parent: _Section) -> Iterator[tuple[str, Constraints]]:
    keys = [field.name for field in fields(Constraints)]
    for name, values in parent.values.items():
        if not isinstance(values, dict):
            raise parent.error(name, f'{name} needs a section that names its tables, such as [constraints."*"]')
        section = parent.child(name, values)
        if values and all(isinstance(value, dict) for value in values.values()):
            yield from _constraints(section)  # TOML splits [constraints.ebc.user] at the dot in the table's name
        else:
            pattern = unicodedata.normalize("NFC", ".".join(section.name[1:]))  # as in a tables file
            yield pattern, section.make(Constraints, section.checked(keys))
