"""What a checkpoint says beyond its values, and the file that lists them all."""

import hashlib
import os
import pickle
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch.distributed.checkpoint.metadata import Metadata

from optplan.models.common.errors import InvalidInput, about
from optplan.models.common.validation import format_version

FORMAT_VERSION = 2
METADATA = ".metadata"
MODEL, OPTIMIZER, EXTRA = "model", "optimizer", "extra"
INITIAL_RATE = "initial_lr"  # which a new scheduler starts from, if a group has it
_SEAL = b"optplan sha256 "  # it and the hash follow the pickle, where torch does not look
_HASH_BYTES = 32


@dataclass
class Manifest:
    """Each dict is by the key of a table's weights in the model.

    Attributes:
        has_only_tables: Whether `ShardedEmbeddings` saved it, so that its tables go by their names in the plan.
        tables: The tables that the sparse optimizer trained, as against those of a dense one.
        rates: Of the tables that backward stepped: the rate then, and that of their `TableSettings` or `None`.
        initial_rates: Of those tables, where a scheduler has noted one.
        groups: What a scheduler may have changed in each group of the dense optimizer.
        warm_ups: The counts of TorchRec's warm-ups, by their key in `extra`, or under `None` for the dense optimizer.
        outlines: How each rank's `extra` was nested.
    """

    model_key: str = MODEL
    optimizer_key: str | None = OPTIMIZER
    has_only_tables: bool = False
    tables: list[str] = field(default_factory=list)
    steps: dict[str, int] = field(default_factory=dict)
    rates: dict[str, tuple[float, float | None]] = field(default_factory=dict)
    initial_rates: dict[str, float] = field(default_factory=dict)
    groups: list[dict[str, Any]] = field(default_factory=list)
    warm_ups: dict[Any, list[Sequence[int]]] = field(default_factory=dict)
    outlines: list[dict[Any, Any]] = field(default_factory=list)


def own_key(key: str, rank: int) -> str:
    """Where a rank saves a value that it does not share with rank 0."""
    return f"optplan.rank{rank}.{key}"


def write_metadata(path: Path, metadata: Metadata, manifest: Manifest) -> None:
    vars(metadata)["optplan"] = {"format_version": FORMAT_VERSION, **vars(manifest)}
    data = pickle.dumps(metadata)
    with open(path, "wb") as file:
        file.write(data + _SEAL + hashlib.sha256(data).digest())
        file.flush()
        os.fsync(file.fileno())


def read_metadata(folder: Path) -> tuple[Metadata, Manifest | None]:
    """There is no manifest where torch, or the first release of `save_checkpoint`, wrote the checkpoint."""
    path = folder / METADATA
    data = path.read_bytes()
    body, seal = data[: -len(_SEAL) - _HASH_BYTES], data[-len(_SEAL) - _HASH_BYTES :]
    is_intact = seal == _SEAL + hashlib.sha256(body).digest()
    damaged = InvalidInput(f"{path}: the checkpoint is damaged; this file does not match its checksum")
    if seal.startswith(_SEAL) and not is_intact:
        raise damaged
    metadata = pickle.loads(data)
    if (fields := vars(metadata).get("optplan")) is None:
        return metadata, None
    if not is_intact:
        raise damaged
    with about(path):
        format_version(fields.pop("format_version"), FORMAT_VERSION)
    return metadata, Manifest(**fields)
