"""Reads a job from a TOML file."""

import re
import tomllib
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, TypeVar

from optplan.files.sheet import plain_key
from optplan.files.tables_file import REQUIRED, read_tables
from optplan.models.common.errors import InvalidInput
from optplan.models.common.limits import MAX_TABLES
from optplan.models.common.text_files import MAX_TOML_BYTES, FilePath, parse_toml, read_text
from optplan.models.common.validation import suggestion
from optplan.models.costs.registry import cost_model_of
from optplan.models.inputs.constraints import Constraints
from optplan.models.inputs.job import Job
from optplan.models.inputs.table import Table
from optplan.models.inputs.topology import Topology

Made = TypeVar("Made")

_KEYS: dict[type, list[str]] = {k: [field.name for field in fields(k)] for k in (Job, Topology, Table, Constraints)}
_KEYS[Topology] += ["preset", "warn"]
_COMMAND_LINE_KEYS = ("solver", "time_limit", "seed", "store", "previous", "max_moved", "keep_layout")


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
    options = top.checked(_KEYS[Job])
    options["topology"] = _topology(top, options.get("topology"))
    options["tables"] = _tables(top, options.get("tables"))
    sections = dict(_constraint_sections(top.child("constraints"))) if "constraints" in options else {}
    options["constraints"] = {pattern: section.make(Constraints) for pattern, section in sections.items()}
    if isinstance(options.get("profile"), str) and "profile" not in overrides:
        options["profile"] = top.file("profile", options["profile"])
    try:
        job = Job(**options | overrides)
        cost_model_of(job)  # so that an unknown one is reported with its line
        return job
    except InvalidInput as error:
        named = (each for name, each in sections.items() if str(error).startswith(f"constraints for {name!r}"))
        raise next(named, top).blamed(error) from None


@dataclass(frozen=True)
class _Section:
    """A part of a TOML file, which can say on which line each of its keys is."""

    path: Path
    text: str
    values: dict[str, Any]
    name: tuple[str, ...] = ()
    index: int | None = None  # among the sections of an array, such as [[tables]]

    @classmethod
    def of_file(cls, path: FilePath) -> "_Section":
        text = read_text(path, MAX_TOML_BYTES)
        return cls(Path(path), text, parse_toml(path, text))

    def child(self, key: str, index: int | None = None) -> "_Section":
        key = self._spelling(key)
        values = self.values[key] if index is None else self.values[key][index]
        if not isinstance(values, dict):
            raise self.error(key, f"{key} must be a section, such as [{'.'.join((*self.name, key))}]")
        return replace(self, values=values, name=(*self.name, key), index=index)

    def checked(self, known: Iterable[str], required: Iterable[str] = ()) -> dict[str, Any]:
        """Returns the values under their keys' usual spellings."""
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

    def make(self, kind: type[Made], required: Iterable[str] = ()) -> Made:
        values = self.checked(_KEYS[kind], required)
        try:
            return kind(**values)
        except InvalidInput as error:
            raise self.blamed(error) from None

    def blamed(self, error: InvalidInput) -> InvalidInput:
        """Points a constructor's complaint at the line of the first of this section's keys that it names."""
        named = (word for word in re.findall(r"\w+", str(error)) if self._spelling(word) in self.values)
        return self.error(next(named, None), str(error))

    def file(self, key: str, name: str) -> Path:
        for spelling in (name, name.strip().replace("\\", "/")):
            path = self.path.parent / (Path(spelling).expanduser() if spelling.startswith("~/") else spelling)
            if spelling and path.exists():
                return path
        raise self.error(key, f"{key}: there is no file {str(path)!r}")

    def error(self, key: str | None, message: str) -> InvalidInput:
        place: tuple[str | int, ...] = self.name if self.index is None else (*self.name, self.index)
        line = key and _line_of(self.text, place, self._spelling(key))
        if self.name and not line:
            line = _line_of(self.text, self.name[:-1], self.name[-1], self.index or 0)
        section = f" [{'.'.join(self.name)}]" if self.name else ""
        return InvalidInput(f"{self.path}{f', line {line}' if line else ''}:{section} {message}")

    def _advice(self, key: str, known: list[str]) -> str:
        if key in _COMMAND_LINE_KEYS:
            return f"give it on the command line, as --{key.replace('_', '-')}"
        if self.name and key in _KEYS[Job]:
            return "it belongs at the top of the file, before any section"
        if not self.name and key in _KEYS[Topology]:
            return "it belongs under [topology]"
        return suggestion(key, known)

    def _spelling(self, key: str) -> str:
        return key if key in self.values else next((given for given in self.values if plain_key(given) == key), key)


def _line_of(text: str, section: tuple[str | int, ...], key: str, index: int = 0) -> int | None:
    """Finds a key's line. `tomllib` keeps no positions, so it parses a copy in which the key ends in its line."""
    word = re.compile(rf"(?<![\w-]){re.escape(key)}(?![\w-])")
    copy = "\n".join(word.sub(rf"\g<0>--{number}", line) for number, line in enumerate(text.split("\n"), 1))
    with suppress(ValueError, LookupError):
        keys: Any = tomllib.loads(copy)
        for part in section:
            keys = keys[part]
        lines = [int(found.removeprefix(f"{key}--")) for found in keys if found.startswith(f"{key}--")]
        return lines[min(index, len(lines) - 1)]
    return None


def _topology(top: _Section, given: object) -> Topology:
    if isinstance(given, str):
        top = _Section.of_file(top.file("topology", given))
        given = top.values.get("topology")
    if given is None:
        raise top.error(None, "needs a [topology] section with a world_size")
    return top.child("topology").make(Topology, required=["world_size"])


def _tables(top: _Section, given: object) -> list[Table]:
    if isinstance(given, str):
        return read_tables(top.file("tables", given))
    if not isinstance(given, list) or not all(isinstance(values, dict) for values in given):
        raise top.error("tables", 'needs tables = "FILE.csv" before any section, or a [[tables]] section for each')
    if len(given) > MAX_TABLES:
        raise top.error(None, f"has more than {MAX_TABLES:,} tables, which is the limit")
    return [top.child("tables", index).make(Table, REQUIRED) for index in range(len(given))]


def _constraint_sections(parent: _Section) -> Iterator[tuple[str, _Section]]:
    """Yields each name or glob with its section."""
    for name, values in parent.values.items():
        if not isinstance(values, dict):
            raise parent.error(name, f'{name} needs a section that names its tables, such as [constraints."*"]')
        section = parent.child(name)
        if values and all(isinstance(value, dict) for value in values.values()):
            yield from _constraint_sections(section)  # TOML splits [constraints.ebc.user] at the dot in the name
        else:
            yield unicodedata.normalize("NFC", ".".join(section.name[1:])), section  # as in a tables file
