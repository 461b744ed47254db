"""Matches a checkpoint's keys with a model's state, and refuses a checkpoint that does not fit."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.checkpoint._nested_dict import flatten_state_dict

from optplan.models.common.errors import InvalidInput
from optplan.torchrec.checkpoints.dense_optimizer import DenseState
from optplan.torchrec.checkpoints.model_state import (
    ADAM_STATES,
    FIRST_STATE,
    SHARD_STEPS,
    STEPS,
    FusedTable,
    ModelState,
    States,
)
from optplan.torchrec.checkpoints.saved import SavedCheckpoint
from optplan.torchrec.layout_changes import some_tables

_FUSED_NAMES = {"sum": FIRST_STATE, "exp_avg": FIRST_STATE}  # of what torch's optimizers keep
_MOST_FAULTS = 5
_WEIGHTS_ALONE = "pass optimizer_key=None to load the weights alone"


class StoredState(NamedTuple):
    key: str
    is_by_row: bool


SavedState = Mapping[str, StoredState]
"""Where each state of a table's optimizer is saved, by TorchRec's name for it."""


class Match:
    """Raises `InvalidInput` unless the checkpoint fits. It changes nothing.

    Attributes:
        sources: The saved state of each fused table. It is empty where the state must start anew.
        into_dense: The saved state of each table that has become data-parallel, where the dense optimizer can take it.
        dense_values: What torch should fill for each of the dense optimizer's other parameters.
        steps_key: Where the number of steps is saved, if it is.
    """

    def __init__(
        self,
        saved: SavedCheckpoint,
        state: ModelState,
        dense: Mapping[str, DenseState],
        model_key: str,
        optimizer_key: str | None,
    ) -> None:
        self._saved, self._model_key, self._data_parallel = saved, model_key, state.data_parallel
        self.sources: dict[str, SavedState] = {}
        self.into_dense: dict[str, SavedState] = {}
        self.dense_values: dict[str, dict[str, Any]] = {}
        self.steps_key: str | None = None
        self._recut: list[str] = []
        self._restarted: list[str] = []
        self._dropped: list[str] = []
        self._refuse(list(self._weight_faults(state)))
        if optimizer_key is None:
            return
        if f"{optimizer_key}.{STEPS}" in saved.entries:
            self.steps_key = f"{optimizer_key}.{STEPS}"
        self._labels = self._labels_by_parameter(optimizer_key, {*state.tables, *state.dense})
        faults = [fault for key, table in state.tables.items() for fault in self._match_table(key, table)]
        faults += [fault for key in state.dense for fault in self._match_dense(key, dense.get(key))]
        self._refuse(faults, f"; {_WEIGHTS_ALONE}")

    def notes(self) -> Iterator[str]:
        if self._recut:
            yield (
                f"the state by row of {some_tables(self._recut)} was carried over to a new column split. Each column "
                "shard has its own, so training will differ from now on; keep_layout=True avoids that"
            )
        if self._restarted:
            yield (
                f"the optimizer starts anew for {some_tables(self._restarted)}, for which the checkpoint has no such "
                "state. TorchRec trains a data-parallel table with the dense optimizer, and SGD has no state"
            )
        if self._dropped:
            yield (
                f"the saved state of {some_tables(self._dropped)} is not loaded, because TorchRec trains a "
                "data-parallel table with the dense optimizer; if that is of the same kind, pass it as dense_optimizer="
            )

    def _refuse(self, faults: list[str], advice: str = "") -> None:
        if faults:
            more = f"; and {len(faults) - _MOST_FAULTS:,} more" if len(faults) > _MOST_FAULTS else ""
            listed = "; ".join(faults[:_MOST_FAULTS])
            raise InvalidInput(f"{self._saved.folder}: the checkpoint does not match the model: {listed}{more}{advice}")

    def _weight_faults(self, state: ModelState) -> Iterator[str]:
        saved, prefix = self._saved, f"{self._model_key}."
        keys = [key.removeprefix(prefix) for key in saved.entries if key.startswith(prefix)]
        if not keys:
            tops = sorted({key.partition(".")[0] for key in saved.entries})
            yield f"it has nothing under model_key {self._model_key!r}, but under {tops[:_MOST_FAULTS]}"
            return
        values: dict[str, Any] = state.tables | flatten_state_dict(state.dense)[0]
        for key, value in values.items():
            shape = tuple(value.shape) if isinstance(value, Tensor | FusedTable) else None
            if prefix + key not in saved.entries:
                yield f"it lacks {key!r}"
            elif fault := self._shape_fault(prefix + key, shape):
                yield fault
            elif (
                shape
                and saved.entries[prefix + key].properties.dtype.is_floating_point != value.dtype.is_floating_point
            ):
                yield f"{key!r} was saved as {saved.entries[prefix + key].properties.dtype}, and is {value.dtype}"
            elif isinstance(value, ShardedTensor) and _offsets(value) != _saved_offsets(saved.entries[prefix + key]):
                yield f"{key!r} is a map of ids that each rank keeps, and was saved by another number of ranks"
        yield from (f"the model lacks {key!r}" for key in keys if key not in values)

    def _shape_fault(self, key: str, shape: tuple[int, ...] | None) -> str | None:
        if self._saved.shape(key) != shape:
            return f"{key!r} was saved with the shape {self._saved.shape(key)}, and needs {shape}"
        return None if shape is None or self._saved.is_whole(key) else f"it has only some shards of {key!r}"

    def _labels_by_parameter(self, optimizer_key: str, parameters: set[str]) -> dict[str, dict[str, str]]:
        """The key of each saved state, by its label: `table.name` from a fused optimizer, `name` from a dense one."""
        labels: dict[str, dict[str, str]] = defaultdict(dict)
        prefix = f"{optimizer_key}.state."
        for key in self._saved.entries:
            parts = key.removeprefix(prefix).split(".")
            owner = next((name for n in (1, 2) if (name := ".".join(parts[:-n])) in parameters), None)
            if key.startswith(prefix) and owner:
                labels[owner][key.removeprefix(f"{prefix}{owner}.")] = key
        elsewhere = [key for key in self._saved.entries if key.endswith(f".{FIRST_STATE}")]
        if elsewhere and not labels:
            self._refuse([f"it has nothing under optimizer_key {optimizer_key!r}, but has {elsewhere[0]!r}"])
        return labels

    def _saved_state(self, key: str) -> tuple[SavedState, bool]:
        """A table's state, and whether a fused optimizer saved it."""
        labels, shape = self._labels[key], self._saved.shape(f"{self._model_key}.{key}")
        is_fused, found = any("." in label for label in labels), {}
        for label, stored in labels.items():
            name = label.rpartition(".")[2]
            if is_fused and name == SHARD_STEPS:
                self.steps_key = stored
            elif name != "step":
                found[_FUSED_NAMES.get(name, name)] = StoredState(stored, self._saved.shape(stored) != shape)
        return found, is_fused

    def _state_faults(self, key: str, found: SavedState) -> Iterator[str]:
        weights = f"{self._model_key}.{key}"
        rows, dim = self._saved.entries[weights].size
        by_row = rows * len(self._saved.column_starts(weights))
        for stored, is_by_row in found.values():
            is_column = self._saved.shape(stored) == (by_row, 1)  # as TorchRec's dense RowWiseAdagrad keeps it
            if fault := self._shape_fault(stored, (by_row, 1)[: 1 + is_column] if is_by_row else (rows, dim)):
                yield fault

    def _match_table(self, key: str, table: FusedTable) -> Iterator[str]:
        (found, is_fused), weights = self._saved_state(key), f"{self._model_key}.{key}"
        if _kinds(found) == table.states:
            yield from self._state_faults(key, found)
            self.sources[key] = found
            if any(table.states.values()) and self._saved.column_starts(weights) != table.column_starts:
                self._recut.append(table.name)
        elif is_fused or len(self._saved.entries[weights].chunks) > 1:  # so that it was not data-parallel
            yield f"{key!r} was trained by {_optimizer(_kinds(found))}, and is now by {_optimizer(table.states)}"
        elif table.states:
            self.sources[key] = {}
            self._restarted.append(table.name)

    def _match_dense(self, key: str, own: DenseState | None) -> Iterator[str]:
        labels = self._labels[key]
        if any("." in label for label in labels):
            found = self._saved_state(key)[0]
            if own and _kinds(found) == _dense_kinds(own):
                yield from self._state_faults(key, found)
                self.into_dense[key] = found
            else:
                self._dropped.append(next(iter(labels)).partition(".")[0])
        elif own and own.values and not labels and key in self._data_parallel:
            self._restarted.append(self._data_parallel[key])
        elif own and own.values and own.values.keys() != labels.keys():
            yield f"the dense optimizer keeps {sorted(own.values)} for {key!r}, but {sorted(labels)} was saved"
        elif own and labels:
            self.dense_values[key] = own.values or {label: self._blank(stored) for label, stored in labels.items()}
            for label, value in self.dense_values[key].items():
                if fault := self._shape_fault(labels[label], tuple(value.shape) if isinstance(value, Tensor) else None):
                    yield fault

    def _blank(self, key: str) -> Tensor | None:
        shape = self._saved.shape(key)
        return None if shape is None else torch.empty(shape, dtype=self._saved.entries[key].properties.dtype)


def _kinds(found: SavedState) -> States:
    return {name: stored.is_by_row for name, stored in found.items()}


def _dense_kinds(own: DenseState) -> States:
    if own.is_adam and not own.values:
        return ADAM_STATES
    values = {name: value for name, value in own.values.items() if name != "step" and isinstance(value, Tensor)}
    return {_FUSED_NAMES.get(name, name): value.shape != own.parameter.shape for name, value in values.items()}


def _optimizer(states: States) -> str:
    known = {"SGD": {}, "Adagrad": {FIRST_STATE: False}, "row-wise Adagrad": {FIRST_STATE: True}, "Adam": ADAM_STATES}
    return next((name for name, kept in known.items() if kept == states), f"one that keeps {sorted(states)}")


def _offsets(tensor: ShardedTensor) -> set[tuple[int, ...]]:
    return {tuple(shard.shard_offsets) for shard in tensor.metadata().shards_metadata}


def _saved_offsets(entry: Any) -> set[tuple[int, ...]]:
    return {tuple(chunk.offsets) for chunk in entry.chunks}
