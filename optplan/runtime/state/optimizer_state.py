"""Puts the tables' state into the optimizers that hold them, where torch and TorchRec look for it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from optplan.models.common.errors import InvalidInput
from optplan.runtime.state.full_state_dict import gather_in_full_state_dicts
from optplan.runtime.state.live import STEP, live_tensor
from optplan.runtime.state.table_state import state_names, weight_type
from optplan.runtime.state.table_tensor import TableTensor
from optplan.runtime.training.optimizers import FusedOptimizer
from optplan.runtime.training.parameters import TableParameter

FIRST_STATE = "momentum1"  # TorchRec's name, whatever the optimizer
FUSED_NAMES = {"sum": FIRST_STATE, "exp_avg": FIRST_STATE}

StateDict = dict[str, Any]


class TableState(MutableMapping[str, TableTensor]):
    """A table's optimizer state, under torch's keys. SGD has a count of steps only where that seeds FP16's rounding."""

    is_flat = False

    def __init__(self, parameter: TableParameter) -> None:
        self._parameter = parameter

    def values_by_key(self) -> dict[str, str]:
        states, is_half = _kept_for(self._parameter)
        return {name: name for name in (STEP, *states)} if states or is_half else {}

    def __getitem__(self, key: str) -> TableTensor:
        return live_tensor(self._parameter, self.values_by_key()[key], self.is_flat)

    def __setitem__(self, key: str, value: Any) -> None:
        """What an optimizer's constructor makes for the one element of the table's parameter is no state of its."""
        if key != STEP and key in self and tuple(value.shape) != (1, 1):
            self[key].copy_(value)

    def __delitem__(self, key: str) -> None:
        raise InvalidInput(f"the plan keeps {key!r} for table {self._parameter.table_name!r}; set it to zero instead")

    def __iter__(self) -> Iterator[str]:
        return iter(self.values_by_key())

    def __len__(self) -> int:
        return len(self.values_by_key())


class FusedState(TableState):
    """The same under TorchRec's keys, for a `KeyedOptimizer`. It has the count of steps only where that matters."""

    is_flat = True

    def __init__(self, parameter: TableParameter, label: str) -> None:
        super().__init__(parameter)
        self._label = label

    def values_by_key(self) -> dict[str, str]:
        states, is_half = _kept_for(self._parameter)
        names = [*states, STEP] if "exp_avg" in states or is_half else states
        return {f"{self._label}.{FUSED_NAMES.get(name, name)}": name for name in names}


class _States(defaultdict[Any, Any]):
    """An optimizer's `state`. TorchRec's wrappers read it directly, and run no hooks.

    A table's entry appears when a plain parameter's would, since torch takes any entry as a sign that all exist.
    """

    def __init__(self, factory: Any = dict, *entries: Any) -> None:
        super().__init__(factory, *entries)

    def __missing__(self, parameter: Any) -> Any:
        if not isinstance(parameter, TableParameter) or parameter.is_stepped_in_backward:
            return super().__missing__(parameter)
        return self.setdefault(parameter, TableState(parameter))


def hold_table_state(optimizer: Optimizer) -> None:
    """Makes an optimizer's state dict have the state of the tables that it steps."""
    if isinstance(optimizer.state, _States):
        return
    optimizer.state, loader = _States(dict, optimizer.state), _Loader()
    optimizer.register_step_post_hook(_add_entries)
    optimizer.register_state_dict_post_hook(_add_to_state_dict, prepend=True)
    optimizer.register_load_state_dict_pre_hook(loader.take_tables)
    optimizer.register_load_state_dict_post_hook(loader.load_tables, prepend=True)


def _kept_for(parameter: TableParameter) -> tuple[tuple[str, ...], bool]:
    """A table's states, and whether its weights are FP16. Every step asks, so this must not wait for a prefetch."""
    plan, name = parameter.trainer.runner.routing.plan, parameter.table_name
    return state_names(plan, name) if name in plan else (), weight_type(parameter.table) == torch.float16


def _tables(optimizer: Optimizer, groups: Sequence[Mapping[str, Any]]) -> Iterator[tuple[Any, TableParameter]]:
    """Each table's parameter, with its key in a state dict that has these groups."""
    for own, saved in zip(optimizer.param_groups, groups, strict=False):
        for key, parameter in zip(saved["params"], own["params"], strict=False):
            if isinstance(parameter, TableParameter):
                yield key, parameter


def _state_of(optimizer: Optimizer, parameter: TableParameter) -> Mapping[str, TableTensor]:
    """It is empty for a table that the optimizer passes over, and for one that is gone."""
    owner = parameter.trainer and parameter.owner
    is_there = owner is not None and owner.table_parameters.get(parameter.table_name) is parameter
    is_stepped = is_there and parameter.is_stepped_in_backward == isinstance(optimizer, FusedOptimizer)
    return TableState(parameter) if is_stepped else {}


def _add_entries(optimizer: Optimizer, *_: Any) -> None:
    for _, parameter in _tables(optimizer, optimizer.param_groups):
        is_due = parameter not in optimizer.state and parameter.trainer and any(_kept_for(parameter))
        if is_due and parameter.requires_grad and (state := _state_of(optimizer, parameter)):
            optimizer.state[parameter] = state


def _add_to_state_dict(optimizer: Optimizer, packed: StateDict) -> None:
    gather_in_full_state_dicts()
    for key, parameter in _tables(optimizer, packed["param_groups"]):
        state = _state_of(optimizer, parameter)
        if state and (key in packed["state"] or parameter.requires_grad or parameter.steps):
            is_anothers = not parameter.is_stepped_in_backward and parameter.trainer.succession.is_of_another(
                optimizer, parameter.table_name
            )
            packed["state"][key] = {name: torch.zeros_like(own) if is_anothers else own for name, own in state.items()}
        else:
            packed["state"].pop(key, None)
    # `set_state_dict` wants an entry for every parameter, unless none has one.
    is_sgd = isinstance(optimizer, torch.optim.SGD) and not optimizer.defaults["momentum"]
    for own, group in zip(optimizer.param_groups, packed["param_groups"], strict=True) if packed["state"] else ():
        for key, parameter in zip(group["params"], own["params"], strict=True):
            if is_sgd or isinstance(parameter, TableParameter):
                packed["state"].setdefault(key, {})


class _Loader:
    """Checks the tables' state before torch loads the rest, and writes it afterwards, so a refusal changes nothing."""

    def __init__(self) -> None:
        self._pending: dict[TableParameter, list[tuple[TableTensor, Any]]] = {}

    def take_tables(self, optimizer: Optimizer, packed: StateDict) -> StateDict:
        self._pending, states, groups = {}, dict(packed["state"]), list(packed["param_groups"])
        for place, (own, saved) in enumerate(zip(optimizer.param_groups, groups, strict=False)):
            if "own_rate" in saved and "maximize" in saved:  # the first is only the fused one's, the second torch's
                raise InvalidInput(
                    "set_state_dict has mixed the groups of fused_optimizer and of another optimizer that holds the "
                    "same tables; save fused_optimizer.state_dict() under a key of its own"
                )
            # An optimizer that was saved without the tables has only the other parameters.
            is_table = [isinstance(parameter, TableParameter) for parameter in own["params"]]
            if any(is_table) and is_table.count(False) == len(saved["params"]):
                keys = iter(saved["params"])
                groups[place] = {**saved, "params": [None if flag else next(keys) for flag in is_table]}
                groups[place].pop("param_names", None)
        if [len(group["params"]) for group in groups] != [len(group["params"]) for group in optimizer.param_groups]:
            return packed  # for torch to refuse
        for key, parameter in _tables(optimizer, groups):
            given = states.pop(key, {})
            if key is not None and (state := _state_of(optimizer, parameter)):
                self._pending[parameter] = _matched(parameter.table_name, state, given)
        return packed | {"state": states, "param_groups": groups}

    def load_tables(self, optimizer: Optimizer) -> None:
        pending, self._pending = self._pending, {}
        for parameter, pairs in pending.items():
            for own, given in pairs:
                own.load(given)
            parameter.trainer.succession.note_load(parameter.table_name, optimizer)
        optimizer.state = _States(dict, optimizer.state)
        if optimizer.state:
            _add_entries(optimizer)


def _matched(table: str, state: Mapping[str, TableTensor], given: Mapping[str, Any]) -> list[tuple[TableTensor, Any]]:
    """As in torch, a table for which nothing is given starts anew."""
    if not given:
        return [(own, torch.zeros([]).expand(own.shape)) for own in state.values()]
    if given.keys() - {STEP} != state.keys() - {STEP}:
        raise InvalidInput(f"the optimizer keeps {sorted(state)} for table {table!r}, and was given {sorted(given)}")
    pairs = []
    for key in [key for key in state if key in given]:
        own, value = state[key], given[key]
        value = torch.tensor(value) if isinstance(value, int | float) else value
        if fault := own.fault_of(value):
            raise InvalidInput(f"cannot load the optimizer's {key!r} of table {table!r}: {fault}")
        pairs.append((own, value))
    return pairs
