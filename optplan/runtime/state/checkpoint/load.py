"""Fills a model from a checkpoint, whatever plan that was saved under."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.distributed.checkpoint._traverse import set_element

from optplan.runtime.state.blocks import LocalTable, overlap
from optplan.runtime.state.checkpoint.errors import naming_failures, refuse
from optplan.runtime.state.checkpoint.extra import Extra
from optplan.runtime.state.checkpoint.keyed import resume_warm_ups
from optplan.runtime.state.checkpoint.manifest import INITIAL_RATE, MODEL, OPTIMIZER
from optplan.runtime.state.checkpoint.matching import Match, SavedState, StoredState
from optplan.runtime.state.checkpoint.model_state import DenseOptimizer, DenseState, ModelState
from optplan.runtime.state.checkpoint.raw_ids import SavedSource, saved_parts
from optplan.runtime.state.checkpoint.saved import DAMAGED, Saved
from optplan.runtime.state.checkpoint.stored import Stored
from optplan.runtime.state.checkpoint.table_names import under_keys_of
from optplan.runtime.state.live import STEP
from optplan.runtime.state.optimizer_state import FIRST_STATE
from optplan.runtime.state.raw.arrange import Arrangement, arrange, fill


@torch.inference_mode(False)
@torch.no_grad()
def load(
    folder: Path,
    state: ModelState,
    extra: dict[Any, Any] | None,
    dense: DenseOptimizer = DenseOptimizer(),  # noqa: B008
    model_key: str = MODEL,
    optimizer_key: str | None = OPTIMIZER,
    *,
    restarts: bool = False,
    grow: bool = False,
    drop_coldest: bool = False,
    adapt: Callable[[Saved], Saved] = lambda saved: saved,
    review: Callable[[Match], None] = lambda match: None,
) -> None:
    """Checks all of the checkpoint on all ranks before it changes anything.

    Args:
        optimizer_key: With `None`, the optimizer's state stays as it is, or starts anew if `restarts`.
        grow: Lets an ordinary table have more rows than were saved. Those keep their weights.
        drop_coldest: Lets a table of raw ids drop those that it has no room for.
        adapt: Puts what another program saved into our terms.
        review: Hears of what will not carry over as it was, and may raise.
    """
    ranks = state.ranks
    with ranks.together():
        saved = adapt(Saved.open(folder, ranks.rank, state.has_only_tables))
        others = None if extra is None else Extra(extra, saved, state)
        if saved.manifest.has_only_tables:
            _leave_dense_to(others, state, folder)
        fitted = saved
        if saved.manifest.has_only_tables or state.has_only_tables:
            fitted = under_keys_of(state, saved, model_key, optimizer_key)
        match = Match(fitted, state, dense.states, model_key, optimizer_key, grow)
        review(match)
        needed = {key: fitted.values[key] for key in match.keys()}  # noqa: SIM118
    saved.verify([*needed.values(), *(others.needed if others else ())], ranks)
    with ranks.together(), naming_failures(folder, DAMAGED):
        steps = {key: _count(needed[stored]) for key, stored in match.step_keys.items()}
        steps |= fitted.manifest.steps if optimizer_key else dict.fromkeys(state.tables if restarts else (), 0)
        for key, parameter in state.table_parameters.items():
            # TorchRec saves no count, and Adagrad's first step would set the sums to their initial value.
            if match.sources.get(key, {}).keys() == {FIRST_STATE}:
                steps.setdefault(key, max(parameter.steps, 1))
        if others:
            others.prepare()

    def reader(key: str) -> Callable[[range, range], list[Tensor]]:
        is_replaced = key in state.raw_tables and optimizer_key is None  # the present state is that of other ids
        source = {} if restarts or is_replaced else match.sources.get(key)
        return partial(_read_table, needed, f"{model_key}.{key}", state.tables[key], source)

    raw: dict[str, tuple[SavedSource, Arrangement]] = {}
    for key, ids in state.raw_tables.items():
        saved_ids = SavedSource(saved_parts(needed, f"{model_key}.{key}"), state.tables[key].shape[1], reader(key))
        raw[key] = saved_ids, arrange(ids, saved_ids, ranks, drop_coldest)

    with ranks.together(), naming_failures(folder, "the checkpoint was only partly loaded"):
        values, paths = flatten_state_dict(state.dense)
        for key, value in values.items():
            set_element(state.dense, paths[key], _loaded(needed[f"{model_key}.{key}"], value))
        # Of a shared collection's paths, the first must win: TorchRec may have left another unsharded and untrained.
        for key, table in reversed(state.tables.items()):
            if key in raw:
                fill(state.raw_tables[key], *raw[key])
            if key not in raw or raw[key][1].keeps_slots:
                _load_table(table, reader(key), (needed[f"{model_key}.{key}"].shape or ())[0])
        for key, labels in match.dense_values.items():
            own = dense.states[key]
            own.values.update({label: _dense_value(needed[stored], own, label) for label, stored in labels.items()})
        for key, source in match.into_dense.items():
            _load_dense_state(needed, f"{model_key}.{key}", dense.states[key], source, steps.get(key, 0))
        if optimizer_key and len(dense.groups) == len(saved.manifest.groups):
            for group, settings in zip(dense.groups, saved.manifest.groups, strict=True):
                _set_group(group, settings)
        state.resume(steps, fitted.manifest.rates if optimizer_key else {})
        for key, group in state.groups().items() if optimizer_key else ():
            if key in fitted.manifest.initial_rates and fitted.manifest.rates[key][1] == group["own_rate"]:
                group[INITIAL_RATE] = fitted.manifest.initial_rates[key]
        if others:
            others.fill()
        resume_warm_ups({None: dense.whole if optimizer_key else None, **(extra or {})}, saved.manifest.warm_ups)


def _leave_dense_to(extra: Extra | None, state: ModelState, folder: Path) -> None:
    """A checkpoint of the tables alone serves a whole model only if `extra` has the rest of that."""
    tensors = {_address(tensor) for tensor in (extra.tensors if extra else ())}
    tables = {key: state.dense[key] for key in state.data_parallel}
    others = {key: value for key, value in state.dense.items() if key not in tables and isinstance(value, Tensor)}
    faults = [f"it lacks {key!r}" for key, value in others.items() if _address(value) not in tensors]
    refuse(
        folder, faults, "; ShardedEmbeddings.save wrote it, so ask for the rest of the model as it was saved, in extra"
    )
    state.dense = tables


def _address(tensor: Any) -> int:
    return getattr(tensor, "_local_tensor", tensor).data_ptr()


def _loaded(stored: Stored, value: Any) -> Any:
    return stored.fill(value) if isinstance(value, Tensor) and stored.shape is not None else stored.value()


def _count(stored: Stored) -> int:
    return int(torch.as_tensor(stored.value()).max())


def _load_table(table: LocalTable, read: Callable[[range, range], list[Tensor]], saved_rows: int) -> None:
    """The rows that a table has gained stay as they are."""
    for shard, rows in table.spans():
        if rows := overlap(rows, range(saved_rows)):
            shard.write(rows, read(rows, shard.columns))


def _read_table(
    values: Mapping[str, Stored], key: str, table: LocalTable, source: SavedState | None, rows: range, columns: range
) -> list[Tensor]:
    """Without a source it gives no state, and with an empty one, a state that starts anew."""
    if source:
        states = [_read_state(values, key, source[name], rows, columns) for name in table.states]
    else:
        kept = () if source is None else table.states.values()
        states = [torch.zeros(len(rows), 1 if by_row else len(columns)) for by_row in kept]
    return [values[key].read(rows, columns), *states]


def _dense_value(stored: Stored, own: DenseState, label: str) -> Any:
    """torch's optimizers keep a count of steps on the host, and the rest with the parameter and sharded like it."""
    if label in own.values or not stored.shape:
        return _loaded(stored, own.values.get(label))
    if stored.shape == tuple(own.parameter.shape):
        return stored.fill(torch.empty_like(own.parameter.detach(), dtype=stored.dtype))
    return stored.value().to(own.parameter.device)


def _load_dense_state(values: Mapping[str, Stored], key: str, own: DenseState, source: SavedState, steps: int) -> None:
    """Gives the dense optimizer the state of a table that has become data-parallel."""
    rows, columns = map(range, own.parameter.shape)
    for name, stored in source.items():
        name = ("exp_avg" if own.is_adam else "sum") if name == FIRST_STATE else name
        own.values[name] = _read_state(values, key, stored, rows, columns).to(own.parameter)
    if own.is_adam:
        own.values[STEP] = torch.tensor(float(steps)).to(own.values.get(STEP, torch.empty(0)))


def _read_state(values: Mapping[str, Stored], key: str, stored: StoredState, rows: range, columns: range) -> Tensor:
    if stored.is_by_row:
        return values[stored.key].read_by_row(values[key], rows, columns)
    return values[stored.key].read(rows, columns)


def _set_group(group: dict[str, Any], settings: Mapping[str, Any]) -> None:
    for name in settings.keys() & {*group, INITIAL_RATE}:
        group[name] = group[name].fill_(settings[name]) if isinstance(group.get(name), Tensor) else settings[name]
