"""Matches a checkpoint's keys with a model's state, and refuses a checkpoint that does not fit."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.checkpoint._nested_dict import flatten_state_dict

from optplan.runtime.state.blocks import LocalTable, States
from optplan.runtime.state.checkpoint.errors import MOST_FAULTS, refuse
from optplan.runtime.state.checkpoint.model_state import DenseState, ModelState, label_of
from optplan.runtime.state.checkpoint.raw_ids import id_faults, part_keys, saved_parts
from optplan.runtime.state.checkpoint.saved import Saved
from optplan.runtime.state.live import STEP
from optplan.runtime.state.optimizer_state import FIRST_STATE, FUSED_NAMES

SHARD_STEPS = "iter"  # under some kinds of weight decay, each of TorchRec's shards saves the number of steps
_ADAM_STATES = {FIRST_STATE: False, "exp_avg_sq": False}


class StoredState(NamedTuple):
    key: str
    is_by_row: bool


SavedState = Mapping[str, StoredState]
"""Where each state of a table's optimizer is saved, by TorchRec's name for it."""


class Match:
    """Raises `InvalidInput` unless the checkpoint fits. It changes nothing.

    Args:
        grow: Whether an ordinary table may have more rows than were saved.

    Attributes:
        sources: The saved state of each table. It is empty where the state must start anew.
        into_dense: The saved state of each table that has become data-parallel, where the dense optimizer can take it.
        dense_values: Where each state of the dense optimizer's other parameters is saved.
        step_keys: Where a table's number of steps is saved as a value.
        recut: The tables whose state by row goes to another column split.
        restarted: Those for which the checkpoint has no such state as they need.
        dropped: Those whose saved state has nowhere to go.
    """

    def __init__(
        self,
        saved: Saved,
        state: ModelState,
        dense: Mapping[str, DenseState],
        model_key: str,
        optimizer_key: str | None,
        grow: bool = False,
    ) -> None:
        self._grow = grow
        self._saved, self._values, self._state, self._model_key = saved, saved.values, state, model_key
        self.sources: dict[str, SavedState] = {}
        self.into_dense: dict[str, SavedState] = {}
        self.dense_values: dict[str, dict[str, str]] = {}
        self.step_keys: dict[str, str] = {}
        self.recut: list[str] = []
        self.restarted: list[str] = []
        self.dropped: list[str] = []
        refuse(saved.folder, list(self._weight_faults()))
        if optimizer_key is None:
            return
        if (steps := f"{optimizer_key}.steps") in saved.values:  # as the first release saved Adam's
            self.step_keys = dict.fromkeys([*state.tables, *state.data_parallel], steps)
        self._labels, self._fused = self._labels_by_parameter(optimizer_key), set(saved.manifest.tables)
        faults = [fault for key, table in state.tables.items() for fault in self._match_table(key, table)]
        faults += [fault for key in state.dense for fault in self._match_dense(key, dense.get(key))]
        argument = "weights_only=True" if state.has_only_tables else "optimizer_key=None"
        refuse(saved.folder, faults, f"; pass {argument} to load the weights alone")

    def keys(self) -> Iterator[str]:
        """Those of all that is to be read."""
        yield from (
            f"{self._model_key}.{key}" for key in [*self._state.tables, *flatten_state_dict(self._state.dense)[0]]
        )
        yield from (each.key for found in (self.sources | self.into_dense).values() for each in found.values())
        yield from (key for labels in self.dense_values.values() for key in labels.values())
        yield from self.step_keys.values()
        for table in self._state.raw_tables:
            yield from (key for key in part_keys(f"{self._model_key}.{table}").values() if key in self._values)

    def _weight_faults(self) -> Iterator[str]:
        prefix = f"{self._model_key}."
        keys = [key.removeprefix(prefix) for key in self._values if key.startswith(prefix)]
        if not keys:
            tops = sorted({key.partition(".")[0] for key in self._values})
            yield f"it has nothing under model_key {self._model_key!r}, but under {tops[:MOST_FAULTS]}"
            return
        values: dict[str, Any] = self._state.tables | flatten_state_dict(self._state.dense)[0]
        for key, value in values.items():
            shape = tuple(value.shape) if isinstance(value, Tensor | LocalTable) else None
            if (stored := self._values.get(prefix + key)) is None:
                yield f"it lacks {key!r}"
            elif faults := list(self._table_faults(key, value, stored.shape)) if key in self._state.tables else []:
                yield from faults
            elif key not in self._state.tables and (fault := self._shape_fault(prefix + key, shape)):
                yield fault
            elif shape and stored.dtype.is_floating_point != value.dtype.is_floating_point:
                yield f"{key!r} was saved as {stored.dtype}, and is {value.dtype}"
            elif isinstance(value, ShardedTensor) and _offsets(value) != stored.chunks.keys():
                yield f"{key!r} is a map of ids that each rank keeps, and was saved by another number of ranks"
        of_ids = {part for table in self._state.tables for part in part_keys(table).values()}
        yield from (f"the model lacks {key!r}" for key in keys if key not in values and key not in of_ids)

    def _table_faults(self, key: str, table: LocalTable, saved: tuple[int, ...] | None) -> Iterator[str]:
        """Whether raw ids fit depends on how many there are, and not on the rows that were saved."""
        (rows, dim), is_raw, full_key = table.shape, key in self._state.raw_tables, f"{self._model_key}.{key}"
        height = saved[0] if saved and saved[1:] == (dim,) else rows
        yield from id_faults(key, saved_parts(self._values, full_key), is_raw, height)
        if fault := self._shape_fault(full_key, (height if is_raw or (self._grow and height < rows) else rows, dim)):
            yield f"{fault}; if the table has grown, pass grow=True" if height < rows and not self._grow else fault

    def _shape_fault(self, key: str, shape: tuple[int, ...] | None) -> str | None:
        if (stored := self._values[key]).shape != shape:
            return f"{key!r} was saved with the shape {stored.shape}, and needs {shape}"
        return None if shape is None or stored.is_whole else f"it has only some shards of {key!r}"

    def _labels_by_parameter(self, optimizer_key: str) -> dict[str, dict[str, str]]:
        """The key of each saved state, by its label: `table.name` from a fused optimizer, `name` from torch's."""
        labels: dict[str, dict[str, str]] = defaultdict(dict)
        prefix, parameters = f"{optimizer_key}.state.", {*self._state.tables, *self._state.dense}
        for key in self._values:
            parts = key.removeprefix(prefix).split(".")
            owner = next((name for n in (1, 2) if (name := ".".join(parts[:-n])) in parameters), None)
            if key.startswith(prefix) and owner:
                labels[owner][key.removeprefix(f"{prefix}{owner}.")] = key
        elsewhere = [key for key in self._values if key.endswith(f".{FIRST_STATE}") and not key.startswith(prefix)]
        if elsewhere and not labels:
            fault = f"it has nothing under optimizer_key {optimizer_key!r}, but has {elsewhere[0]!r}"
            refuse(self._saved.folder, [fault])
        return labels

    def _saved_state(self, key: str) -> SavedState:
        shape, found = self._values[f"{self._model_key}.{key}"].shape, {}
        for label, stored in self._labels[key].items():
            if (name := label.rpartition(".")[2]) in (STEP, SHARD_STEPS):
                self.step_keys[key] = stored
            else:
                found[FUSED_NAMES.get(name, name)] = StoredState(stored, self._values[stored].shape != shape)
        return found

    def _state_faults(self, key: str, found: SavedState) -> Iterator[str]:
        weights = self._values[f"{self._model_key}.{key}"]
        rows, blocks = (weights.shape or ())[0], len(weights.column_starts)
        for stored, is_by_row in found.values():
            shape = self._values[stored].shape
            by_row = shape if shape in ((rows, blocks), (rows * blocks, 1)) else (rows * blocks,)
            if fault := self._shape_fault(stored, by_row if is_by_row else weights.shape):
                yield fault

    def _match_table(self, key: str, table: LocalTable) -> Iterator[str]:
        found, weights = self._saved_state(key), self._values[f"{self._model_key}.{key}"]
        was_fused = key in self._fused or any("." in label for label in self._labels[key])
        if _kinds(found) == table.states or (table.shape[1] == 1 and found.keys() == table.states.keys()):
            yield from self._state_faults(key, found)
            self.sources[key] = found
            if any(table.states.values()) and weights.column_starts != table.column_starts:
                self.recut.append(table.name)
        elif self._saved.manifest.optimizer_key is None:
            yield f"it has no state of an optimizer for {key!r}"
        elif was_fused or len(weights.chunks) > 1:  # so that it was not data-parallel
            yield f"{key!r} was trained by {_optimizer(_kinds(found))}, and is now by {_optimizer(table.states)}"
        elif table.states:
            self.sources[key] = {}
            self.restarted.append(table.name)

    def _match_dense(self, key: str, own: DenseState | None) -> Iterator[str]:
        labels = self._labels[key]
        if any("." in label for label in labels):
            found = self._saved_state(key)
            if own and _kinds(found) == _dense_kinds(own):
                yield from self._state_faults(key, found)
                self.into_dense[key] = found
            elif found:
                self.dropped.append(label_of(key))
        elif own and own.values and not labels and key in self._state.data_parallel:
            self.restarted.append(self._state.data_parallel[key])
        elif own and own.values and own.values.keys() != labels.keys():
            yield f"the dense optimizer keeps {sorted(own.values)} for {key!r}, but {sorted(labels)} was saved"
        elif own and labels:
            self.dense_values[key] = labels
            for label, stored in labels.items():
                value = own.values.get(label)
                shape = tuple(value.shape) if isinstance(value, Tensor) else self._values[stored].shape
                if fault := self._shape_fault(stored, shape):
                    yield fault


def _kinds(found: SavedState) -> States:
    return {name: stored.is_by_row for name, stored in found.items()}


def _dense_kinds(own: DenseState) -> States:
    if own.is_adam and not own.values:
        return _ADAM_STATES
    values = {name: value for name, value in own.values.items() if name != STEP and isinstance(value, Tensor)}
    return {FUSED_NAMES.get(name, name): value.shape != own.parameter.shape for name, value in values.items()}


def _optimizer(states: States) -> str:
    known = {"SGD": {}, "Adagrad": {FIRST_STATE: False}, "row-wise Adagrad": {FIRST_STATE: True}, "Adam": _ADAM_STATES}
    return next((name for name, kept in known.items() if kept == states), f"one that keeps {sorted(states)}")


def _offsets(tensor: ShardedTensor) -> set[tuple[int, ...]]:
    return {tuple(shard.shard_offsets) for shard in tensor.metadata().shards_metadata}
