"""Opens a checkpoint of any format, as values under TorchRec's keys."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from torch.distributed.checkpoint.metadata import Metadata

from optplan.models.common.enums import Optimizer
from optplan.models.common.errors import InvalidInput, about
from optplan.models.common.text_files import read_text
from optplan.models.common.validation import choice, format_version, whole_number
from optplan.runtime.comm.ranks import Ranks
from optplan.runtime.lookups.optimizers import STATE_NAMES
from optplan.runtime.lookups.table_settings import checked_learning_rate
from optplan.runtime.state.checkpoint.errors import naming_failures
from optplan.runtime.state.checkpoint.manifest import (
    EXTRA,
    METADATA,
    MODEL,
    OPTIMIZER,
    Manifest,
    own_key,
    read_metadata,
)
from optplan.runtime.state.checkpoint.stored import Chunk, Stored
from optplan.runtime.state.optimizer_state import FUSED_NAMES

VERSION_1_FILE, VERSION_1_SAVE = "optplan-checkpoint.json", re.compile("save-[0-9a-f]{16}")
DAMAGED = "the checkpoint is damaged"


@dataclass
class Saved:
    """Where torch wrote it, the manifest is one that says nothing.

    Attributes:
        files: Every value in it, by its flat key.
        values: The same as this rank and this model see them.
    """

    folder: Path
    files: dict[str, Stored]
    values: dict[str, Stored]
    manifest: Manifest

    @classmethod
    def open(cls, folder: Path, rank: int, wants_only_tables: bool) -> "Saved":
        """Where a value differed between the ranks that saved it, this has the one of `rank`, or else of rank 0."""
        has_version_1 = (folder / VERSION_1_FILE).is_file()
        with naming_failures(folder, DAMAGED):
            if not (folder / METADATA).is_file():
                if not has_version_1:
                    raise InvalidInput(
                        f"{folder}: there is no complete checkpoint here, since it has no .metadata file"
                    )
                return _open_version_1(folder)
            metadata, manifest = read_metadata(folder)
            if manifest is None and has_version_1 and wants_only_tables:
                return _open_version_1(folder)
            values = _values(folder, metadata)
        own = {key: values.get(own_key(key, rank), value) for key, value in values.items()}
        return cls(folder, values, own, manifest or Manifest())

    def verify(self, needed: Iterable[Stored], ranks: Ranks) -> None:
        """The ranks share the work of reading all that any of them needs."""
        own = set(needed)
        keys = set().union(*ranks.gather({key for key, value in self.files.items() if value in own}))
        chunks = [(key, chunk) for key in sorted(keys) for chunk in self.files[key].chunks.values()]
        with ranks.together(), naming_failures(self.folder, DAMAGED):
            for key, chunk in chunks[ranks.rank :: ranks.size]:
                chunk.verify(key)


def _values(folder: Path, metadata: Metadata) -> dict[str, Stored]:
    paths = metadata.planner_data or {}
    values = {key: Stored(described, paths.get(key, [key])) for key, described in metadata.state_dict_metadata.items()}
    ends: dict[Path, int] = defaultdict(int)
    for index, place in metadata.storage_data.items():
        if place.transform_descriptors:
            raise InvalidInput(f"{folder}: the checkpoint is compressed, so it cannot be read a piece at a time")
        chunk = Chunk(folder / place.relative_path, place.offset, place.length, getattr(place, "crc32", None))
        values[index.fqn].chunks[tuple(index.offset or ())] = chunk
        ends[chunk.file] = max(ends[chunk.file], chunk.offset + chunk.length)
    for file, end in ends.items():
        if not file.is_file() or file.stat().st_size < end:
            raise InvalidInput(f"{file}: {DAMAGED}; this file is missing or cut short")
    return values


def _open_version_1(folder: Path) -> Saved:
    """A file in JSON names a folder, which has one distributed checkpoint of the tables and one of `extra`."""
    path = folder / VERSION_1_FILE
    text = read_text(path)
    with about(path):
        data = json.loads(text)
        format_version(data["format_version"], 1)
        if not VERSION_1_SAVE.fullmatch(data["save"]):
            raise InvalidInput(f"{data['save']!r} is not the name of a save")
        optimizer = data["optimizer"] and choice("optimizer", data["optimizer"], Optimizer)
        steps, rate = whole_number("steps", data["steps"], 0, 2**63), checked_learning_rate(data["learning_rate"])
    tables, extra = folder / data["save"] / "tables", folder / data["save"] / EXTRA
    manifest, values = Manifest(optimizer_key=OPTIMIZER if optimizer else None, has_only_tables=True), {}
    stored = _values(tables, read_metadata(tables)[0])
    for name in data["tables"]:
        key = f"embedding_bags.{name}.weight"
        values[f"{MODEL}.{key}"] = stored[f"{name}.weight"]
        for state in STATE_NAMES[optimizer] if optimizer else ():
            values[f"{OPTIMIZER}.state.{key}.table.{FUSED_NAMES.get(state, state)}"] = stored[f"{name}.{state}"]
        manifest.tables.append(key)
        manifest.steps[key], manifest.rates[key] = steps, (rate, None)
    for key, value in _values(extra, read_metadata(extra)[0]).items() if extra.is_dir() else ():
        value.path, values[f"{EXTRA}.{key}"] = (EXTRA, *value.path), value
    return Saved(folder, values, values, manifest)
