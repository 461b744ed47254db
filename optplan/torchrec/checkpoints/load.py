"""Fills a model from a checkpoint in TorchRec's form, whatever plan that was saved under."""

import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn

from optplan.models.common.text_files import FilePath, require_path
from optplan.runtime.state.checkpoint.calls import call, naming_failures
from optplan.torchrec.checkpoints.dense_optimizer import DenseState, dense_states
from optplan.torchrec.checkpoints.matching import Match, SavedState, StoredState
from optplan.torchrec.checkpoints.model_state import FIRST_STATE, FusedTable
from optplan.torchrec.checkpoints.models import check_keys, state_of
from optplan.torchrec.checkpoints.saved import SavedCheckpoint
from optplan.torchrec.layout_changes import CheckpointWarning


@torch.no_grad()
def load_checkpoint(
    path: FilePath,
    model: nn.Module,
    model_key: str = "model",
    optimizer_key: str | None = "optimizer",
    *,
    dense_optimizer: torch.optim.Optimizer | None = None,
) -> None:
    """Loads the weights and the optimizer's state that were saved under any plan and world size.

    The checkpoint is a `dcp.save` of `{model_key: model.state_dict(), optimizer_key: fused optimizer's state_dict()}`.
    Every rank must call this. Where a state cannot carry over as it was, it gives a `CheckpointWarning`.

    Args:
        optimizer_key: `None` loads the weights alone.
        dense_optimizer: Its state is loaded too, and follows a table that moves into or out of data-parallel.

    Raises:
        InvalidInput: The checkpoint does not match. Every rank gets the error, and nothing has changed.
    """
    state = state_of(model)
    with state.ranks.together():
        require_path(path)
        check_keys(model_key, optimizer_key)
        folder, dense = Path(path), dense_states(dense_optimizer, state.parameters())
        with naming_failures(folder, "the checkpoint is damaged"):
            saved = SavedCheckpoint(folder)
        match = Match(saved, state, dense, model_key, optimizer_key)
        for note in match.notes():  # before any change, since the user may have made it an error
            warnings.warn(f"{folder}: {note}", CheckpointWarning, stacklevel=3)

    values = {model_key: state.dense} | ({optimizer_key: {"state": match.dense_values}} if optimizer_key else {})
    call(dcp.load, values, folder, state.ranks)
    with state.ranks.together(), naming_failures(folder, "the checkpoint is damaged, and was only partly loaded"):
        state.commit_dense()
        # Of a shared collection's paths, the first must win: TorchRec may have left another unsharded and untrained.
        for key, table in reversed(state.tables.items()):
            _load_table(saved, f"{model_key}.{key}", table, match.sources.get(key))
        steps = int(saved.read(match.steps_key, range(1))) if match.steps_key else None
        for name, loaded in match.dense_values.items():
            own = dense[name]
            own.values.update({k: _beside(own.parameter, v) for k, v in loaded.items() if own.values.get(k) is not v})
        for name, source in match.into_dense.items():
            _load_dense_state(saved, f"{model_key}.{name}", dense[name], source, steps)
        state.resume(steps)


def _load_table(saved: SavedCheckpoint, key: str, table: FusedTable, source: SavedState | None) -> None:
    """Without a source, the table's state is left as it is, and with an empty one it starts anew."""
    for block, rows in table.pieces():
        values = [saved.read(key, rows, block.columns)]
        for name, by_row in table.states.items() if source is not None else ():
            if not source:
                values.append(torch.zeros(len(rows), 1 if by_row else len(block.columns)))
            else:
                values.append(_read_state(saved, key, source[name], rows, block.columns))
        block.write(rows, values)


def _load_dense_state(saved: SavedCheckpoint, key: str, own: DenseState, source: SavedState, steps: int | None) -> None:
    """Gives the dense optimizer the state of a table that has become data-parallel."""
    rows, columns = map(range, own.parameter.shape)
    for name, stored in source.items():
        name = ("exp_avg" if own.is_adam else "sum") if name == FIRST_STATE else name
        own.values[name] = _read_state(saved, key, stored, rows, columns).to(own.parameter)
    if own.is_adam:
        own.values["step"] = torch.tensor(float(steps or 0)).to(own.values.get("step", torch.empty(0)))


def _read_state(saved: SavedCheckpoint, weights_key: str, stored: StoredState, rows: range, columns: range) -> Tensor:
    if stored.is_by_row:
        return saved.read_by_row(stored.key, weights_key, rows, columns)
    return saved.read(stored.key, rows, columns)


def _beside(parameter: Tensor, value: object) -> object:
    """torch's optimizers keep a count of steps on the host, and the rest with the parameter."""
    return value.to(parameter.device) if isinstance(value, Tensor) and value.ndim else value
