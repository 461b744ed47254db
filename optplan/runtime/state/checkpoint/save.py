"""Saves a model, as `dcp.save` would the state dicts of it and of its fused optimizer under TorchRec."""

import hashlib
import pickle
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.checkpoint._nested_dict import flatten_state_dict

from optplan.models.common.errors import InvalidInput
from optplan.runtime.state.checkpoint.errors import naming_failures
from optplan.runtime.state.checkpoint.extra import expanded, outline_of
from optplan.runtime.state.checkpoint.keyed import warm_up_counts
from optplan.runtime.state.checkpoint.manifest import (
    EXTRA,
    INITIAL_RATE,
    METADATA,
    MODEL,
    OPTIMIZER,
    Manifest,
    own_key,
    read_metadata,
)
from optplan.runtime.state.checkpoint.model_state import DenseOptimizer, ModelState, label_of
from optplan.runtime.state.checkpoint.raw_ids import part_keys
from optplan.runtime.state.checkpoint.writer import write
from optplan.runtime.state.live import WEIGHT, live_matrix
from optplan.runtime.state.table_tensor import TableTensor

SCHEDULED = ("lr", INITIAL_RATE, "momentum", "betas")  # what torch's schedulers change in a group


def save(
    folder: Path,
    state: ModelState,
    extra: object,
    dense: DenseOptimizer = DenseOptimizer(),  # noqa: B008
    model_key: str = MODEL,
    optimizer_key: str | None = OPTIMIZER,
) -> None:
    ranks, parameters = state.ranks, set(state.table_parameters.values())

    def is_saved_as_table(value: object) -> bool:
        matrix = live_matrix(value)
        return bool(matrix and matrix.parameter in parameters and (optimizer_key or matrix.value == WEIGHT))

    state.settle()
    with ranks.together(), naming_failures(folder, "cannot save this state"):
        if ranks.rank == 0 and state.has_only_tables:
            _require_no_other_checkpoint(folder)
        nested = {model_key: {key: TableTensor.of(table, 0) for key, table in state.tables.items()} | state.dense}
        for key, raw in state.raw_tables.items():
            nested[model_key] |= {part_keys(key)[part]: TableTensor.of(own, 0) for part, own in raw.parts.items()}
        if optimizer_key is not None:
            nested[optimizer_key] = {"state": _optimizer_state(state, dense)}
        values, paths = flatten_state_dict(nested)
        given, extra = extra, expanded(extra)
        warm_ups = warm_up_counts({None: dense.whole if optimizer_key else None, **cast(Any, given or {})})
        if extra and any(key.startswith(f"{EXTRA}.") for key in values):
            raise InvalidInput(f"{EXTRA!r} is where extra is saved, so the model and the optimizer need other keys")
        more, more_paths = flatten_state_dict({EXTRA: extra})
        outline = outline_of(extra, EXTRA, more, is_saved_as_table)
        values |= {key: value for key, value in more.items() if not is_saved_as_table(value)}
        digests = {key: _digest(value) for key, value in values.items() if ranks.size > 1 and not _is_sharded(value)}
    first, paths = ranks.share(digests), paths | more_paths
    for key in [key for key, digest in digests.items() if first.get(key, digest) != digest]:
        values[own_key(key, ranks.rank)] = values.pop(key)
    outlines = ranks.gather(outline) if not ranks.all(not outline) else []
    manifest = Manifest(model_key, optimizer_key, state.has_only_tables, list(state.table_parameters or state.tables))
    manifest.outlines = [outlines[0] if each == outlines[0] else each for each in outlines]  # so pickle has one copy
    manifest.warm_ups = warm_ups
    if optimizer_key is not None:
        manifest.steps = {key: parameter.steps for key, parameter in state.table_parameters.items()}
        for key, group in state.groups().items():
            manifest.rates[key] = float(group["lr"]), group["own_rate"]
            if INITIAL_RATE in group:
                manifest.initial_rates[key] = float(group[INITIAL_RATE])
        manifest.groups = [{key: _plain(group[key]) for key in SCHEDULED if key in group} for group in dense.groups]
    write(folder, values, {key: paths.get(key, (key,)) for key in values}, manifest, ranks)


def _optimizer_state(state: ModelState, dense: DenseOptimizer) -> dict[str, dict[str, Any]]:
    counts, found = state.step_counts(), {name: own.values for name, own in dense.states.items()}
    for key, table in state.tables.items():
        found[key] = {f"{label_of(key)}.{name}": TableTensor.of(table, n) for n, name in enumerate(table.states, 1)}
        found[key] |= counts.get(key, {})
    return found


def _require_no_other_checkpoint(folder: Path) -> None:
    """Tables alone must not replace what a job has saved there itself, which they would not bring back."""
    if (folder / METADATA).is_file():
        try:
            manifest = read_metadata(folder)[1]
        except Exception:  # a damaged one is no loss
            return
        if manifest is None:
            raise InvalidInput(
                f"{folder}: it has another distributed checkpoint; give the tables a folder of their own"
            )


def _is_sharded(value: object) -> bool:
    return hasattr(value, "__create_write_items__") or hasattr(value, "local_shards")


def _digest(value: object) -> bytes:
    if isinstance(value, Tensor):
        data = value.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data
        return hashlib.sha256(data).digest() + repr((value.shape, value.dtype)).encode()
    return hashlib.sha256(pickle.dumps(value)).digest()


def _plain(setting: Any) -> Any:
    return tuple(map(float, setting)) if isinstance(setting, tuple | list) else float(setting)
