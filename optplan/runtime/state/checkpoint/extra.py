"""Any other state that a job saves with its tables, and gets back whole, even into a dict that lacks some of it.

An *outline* is that state's nesting, with each value replaced by its flat key. A running table's tensor is saved once,
with the tables, and its place has a tuple of the table's name, the value's name, and whether it is flat.
"""

from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint._traverse import set_element
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves

from optplan.models.common.errors import InvalidInput
from optplan.runtime.state.checkpoint.errors import refuse
from optplan.runtime.state.checkpoint.keyed import make_entries
from optplan.runtime.state.checkpoint.manifest import EXTRA
from optplan.runtime.state.checkpoint.model_state import ModelState
from optplan.runtime.state.checkpoint.saved import Saved
from optplan.runtime.state.checkpoint.stored import Stored
from optplan.runtime.state.live import live_matrix, live_tensor

_ABSENT = object()


def expanded(extra: object) -> dict[Any, Any]:
    """`extra`, with the state dict of each object that has one."""
    if not isinstance(extra, Mapping | None):
        raise InvalidInput(f"extra must be a dict, not a {type(extra).__name__}")
    return {key: each.state_dict() if isinstance(each, Stateful) else each for key, each in (extra or {}).items()}


def outline_of(value: Any, key: str, flat: Mapping[str, Any], is_saved_as_table: Callable[[object], bool]) -> Any:
    """`flat` is what torch has made of the value, and keeps neither empty dicts nor the types of keys."""
    if flat.get(key, _ABSENT) is value:
        matrix = live_matrix(value) if is_saved_as_table(value) else None
        return (matrix.parameter.table_name, matrix.value, matrix.is_flat) if matrix else key
    inner = {name: outline_of(each, f"{key}.{name}", flat, is_saved_as_table) for name, each in _items(value)}
    return inner if isinstance(value, Mapping) else list(inner.values())


class Extra:
    """Restores the top keys that it is given, or all if it is given none. Nothing changes before `fill`.

    Attributes:
        needed: The values that it will read.
        tensors: Those that it was given.
    """

    def __init__(self, extra: dict[Any, Any], saved: Saved, state: ModelState) -> None:
        self._extra, self._given, self._saved = extra, expanded(extra), saved
        self._tables = {parameter.table_name: parameter for parameter in state.table_parameters.values()}
        outlines, rank = saved.manifest.outlines, state.ranks.rank
        if outlines:
            outline = dict(ChainMap(*outlines[rank : rank + 1], *outlines))
        else:
            outline = _keyed_like(extra, _outline_from_paths(saved, is_asked=bool(extra)))
        if extra and not outline:
            raise InvalidInput(f"{saved.folder}: the checkpoint was saved without extra state")
        self._outline = {key: each for key, each in outline.items() if not extra or key in extra}
        self.needed = [saved.values[leaf] for leaf in tree_leaves(self._outline, _is_table) if isinstance(leaf, str)]
        groups = [group for each in extra.values() for group in getattr(each, "param_groups", ())]
        self.tensors = [leaf for leaf in tree_leaves(self._given) if isinstance(leaf, Tensor)]
        self._models = [*state.dense.values(), *self.tensors, *(each for group in groups for each in group["params"])]
        self._fills: list[tuple[Stored, Tensor]] = []
        self._faults: list[str] = []

    def prepare(self) -> None:
        """Raises `InvalidInput` unless the checkpoint has all that was asked for, in its shapes."""
        self._restored = self._restore(self._given, self._outline, EXTRA)
        refuse(self._saved.folder, self._faults)

    def fill(self) -> None:
        for stored, tensor in self._fills:
            stored.fill(tensor)
        for key, value in self._restored.items():
            value = _updated(self._given.get(key), value)
            if isinstance(own := self._extra.get(key), Stateful):
                if isinstance(own, torch.optim.Optimizer) and hasattr(own, "params"):
                    make_entries(own, value["state"])
                own.load_state_dict(value)
            else:
                self._extra[key] = value

    def _restore(self, given: Any, outline: Any, key: str, is_state: bool = False) -> Any:
        """The saved state. It has the given tensors where they fit, and others that are yet to be filled."""
        if _is_table(outline):
            if outline[0] in self._tables and not live_matrix(given):
                return live_tensor(self._tables[outline[0]], *outline[1:])
            if given is not _ABSENT and not live_matrix(given):
                self._faults.append(f"{key!r} was saved as table {outline[0]!r}, which the model lacks")
            return given
        if isinstance(outline, str):
            return self._restore_value(given, self._saved.values[outline], key, is_state)
        if isinstance(outline, list):
            old = dict(_items(given)) if isinstance(given, list) else {}
            return [self._restore(old.get(i, _ABSENT), each, f"{key}.{i}", is_state) for i, each in enumerate(outline)]
        own = given if isinstance(given, Mapping) else {}
        outline = _keyed_like(own, outline)
        if _is_optimizer(own) and _is_optimizer(outline) and isinstance(outline["param_groups"], list):
            return self._restore_optimizer(own, outline, key)
        found = {n: self._restore(own.get(n, _ABSENT), each, f"{key}.{n}", is_state) for n, each in outline.items()}
        for name in [name for name in own if name not in outline]:
            if all(map(live_matrix, tree_leaves(own[name]))) and own[name] is not None:
                found[name] = own[name]
            elif not is_state:
                self._faults.append(f"it lacks '{key}.{name}'")
        return {name: value for name, value in found.items() if value is not _ABSENT}

    def _restore_optimizer(self, given: Mapping[str, Any], outline: dict[str, Any], key: str) -> dict[str, Any]:
        """An optimizer has a state only for the parameters that it has stepped, and may have other settings by now."""
        settings = {name: each for name, each in outline.items() if name != "state"}
        found = self._restore(
            {name: given[name] for name in settings if name != "param_groups" and name in given}, settings, key
        )
        numbers = {str(each): each for group in found["param_groups"] for each in group["params"]}
        tables = {each for each, state in given["state"].items() if all(map(live_matrix, state.values()))}
        for own, saved in zip(given["param_groups"], found["param_groups"], strict=False):
            others = [each for each in own["params"] if each not in tables]
            if len(saved["params"]) == len(others) < len(own["params"]):  # it was saved without the tables
                numbers |= dict(zip(map(str, saved["params"]), others, strict=True))
                saved["params"] = own["params"]
        states = {numbers.get(str(name), name): each for name, each in outline.get("state", {}).items()}
        return found | {"state": self._restore(given["state"], states, f"{key}.state", True)}

    def _restore_value(self, given: Any, stored: Stored, key: str, is_state: bool) -> Any:
        if stored.shape is None:
            return stored.value()
        if isinstance(given, Tensor) and tuple(given.shape) != stored.shape:
            self._faults.append(f"{key!r} was saved with the shape {stored.shape}, and needs {tuple(given.shape)}")
        elif not stored.is_whole:
            self._faults.append(f"it has only some shards of {key!r}")
        elif not isinstance(given, Tensor) or (type(given) is Tensor and given.is_meta):
            given = _blank(stored, self._models if is_state else ())
        self._fills.append((stored, given))
        return given


def _blank(stored: Stored, parameters: Iterable[Any]) -> Tensor:
    """Under FSDP, an optimizer's state must be sharded as its parameter is, which only its shape tells."""
    alike = [each for each in parameters if isinstance(each, Tensor) and tuple(each.shape) == stored.shape]
    sharded = [each for each in alike if isinstance(each, DTensor)]
    if sharded and (len(sharded) == len(alike) or len(stored.chunks) > 1):
        return torch.empty_like(sharded[0].detach(), dtype=stored.dtype)
    return torch.empty(stored.shape or (), dtype=stored.dtype, device="cpu")


def _updated(given: Any, restored: Any) -> Any:
    """Puts what was restored into the caller's own dicts and lists."""
    if isinstance(given, MutableMapping) and isinstance(restored, dict):
        for name in [name for name in given if name not in restored]:
            del given[name]
        for name, value in restored.items():
            given[name] = _updated(given.get(name), value)
        return given
    if isinstance(given, list) and isinstance(restored, list):
        given[:] = [_updated(given[i] if i < len(given) else None, value) for i, value in enumerate(restored)]
        return given
    return restored


def _outline_from_paths(saved: Saved, is_asked: bool) -> dict[Any, Any]:
    """Of a checkpoint that a job wrote itself, any key may be asked for."""
    outline: dict[str, Any] = {}
    for key, value in saved.values.items():
        if value.path[0] == EXTRA or (is_asked and not saved.manifest.tables):
            set_element(outline, value.path, key)
    return outline.get(EXTRA, {}) if saved.manifest.tables else outline


def _keyed_like(given: Mapping[Any, Any], outline: Mapping[Any, Any]) -> dict[Any, Any]:
    """torch saves every key as text."""
    names = {str(name): name for name in given if name not in outline}
    return {names.get(name, name): each for name, each in outline.items()}


def _items(value: Any) -> Iterator[tuple[Any, Any]]:
    return iter(value.items()) if isinstance(value, Mapping) else enumerate(value)


def _is_table(outline: object) -> bool:
    return isinstance(outline, tuple)


def _is_optimizer(value: Mapping[Any, Any]) -> bool:
    return "param_groups" in value
