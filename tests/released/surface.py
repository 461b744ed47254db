"""Describes the released programming interface: `python -m tests.released.surface` adds today's to `surface.json`."""

import importlib
import inspect
import json
from enum import Enum
from pathlib import Path

PATH = Path(__file__).with_name("surface.json")


def parameters(function):
    """Each parameter as text: its name, after `*` if it is keyword-only, and before `=` if it has a default."""
    marks = {"KEYWORD_ONLY": "*", "VAR_POSITIONAL": "*...", "VAR_KEYWORD": "**..."}
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    return [marks.get(p.kind.name, "") + p.name + "=" * (p.default is not p.empty) for p in found if p.name != "self"]


def members(kind):
    """The public attributes that optplan gives a class, each with its parameters if it is a method."""
    if issubclass(kind, Enum):
        return dict.fromkeys(kind.__members__)
    ours = [base for base in kind.__mro__ if base.__module__.startswith("optplan")]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base)) if name[0] != "_"}
    found = {name: getattr(kind, name, None) for name in sorted(names)}
    return {name: parameters(value) if inspect.isroutine(value) else None for name, value in found.items()}


def describe(path):
    module, name = path.split(":")
    value = getattr(importlib.import_module(module), name)
    description = {"": parameters(value) if callable(value) else None}
    return description | (members(value) if inspect.isclass(value) else {})


def main():
    paths = set(json.loads(PATH.read_text()))
    for module in {path.split(":")[0] for path in paths}:
        paths |= {f"{module}:{name}" for name in getattr(importlib.import_module(module), "__all__", ())}
    lines = [f"{json.dumps(path)}: {json.dumps(describe(path))}" for path in sorted(paths)]
    PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
