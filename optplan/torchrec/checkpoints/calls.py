"""Saves and loads a model that TorchRec or `shard` has sharded."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch._dynamo import OptimizedModule
from torch.nn.parallel import DistributedDataParallel
from torchrec.distributed import DistributedModelParallel

from optplan.display.text import some_tables
from optplan.models.common.errors import InvalidInput
from optplan.models.common.text_files import FilePath, require_path
from optplan.models.common.validation import text
from optplan.runtime import ShardedEmbeddings
from optplan.runtime.state.checkpoint.load import load
from optplan.runtime.state.checkpoint.matching import Match
from optplan.runtime.state.checkpoint.model_state import DenseOptimizer, ModelState, RuntimeState
from optplan.runtime.state.checkpoint.save import save
from optplan.torchrec.checkpoints.dense_optimizer import dense_optimizer_of
from optplan.torchrec.checkpoints.managed_collisions import with_raw_ids
from optplan.torchrec.checkpoints.model_parallel_state import ModelParallelState
from optplan.torchrec.layout_changes import CheckpointWarning


def save_checkpoint(
    path: FilePath,
    model: nn.Module,
    model_key: str = "model",
    optimizer_key: str | None = "optimizer",
    *,
    dense_optimizer: torch.optim.Optimizer | None = None,
    extra: dict[str, Any] | None = None,
) -> None:
    """Writes what `dcp.save` would of `{model_key: model.state_dict(), optimizer_key: fused optimizer's state_dict()}`.

    Every rank must call it, with a folder that all share. A checkpoint that is there stays until this one is complete.

    Args:
        optimizer_key: `None` saves the weights alone.
        dense_optimizer: Its state is saved too, where a `CombinedOptimizer` of it and the fused one would have it.
        extra: Any other state, as values, state dicts, or objects that have a `state_dict`.
    """
    state, dense = _prepare(path, model, model_key, optimizer_key, dense_optimizer)
    save(Path(path), state, extra, dense, model_key, optimizer_key)


def load_checkpoint(
    path: FilePath,
    model: nn.Module,
    model_key: str = "model",
    optimizer_key: str | None = "optimizer",
    *,
    dense_optimizer: torch.optim.Optimizer | None = None,
    extra: dict[str, Any] | None = None,
    grow: bool = False,
    drop_coldest: bool = False,
) -> None:
    """Loads the weights and the optimizer's state that were saved under any plan and world size.

    The checkpoint is one of ours, or a `dcp.save` of `{model_key: model.state_dict(), optimizer_key: fused optimizer's
    state_dict()}`. Every rank must call this. Where a state cannot carry over as it was, it gives a
    `CheckpointWarning`.

    Args:
        optimizer_key: `None` loads the weights alone.
        dense_optimizer: Its state is loaded too, and follows a table that moves into or out of data-parallel.
        extra: It is filled in place with all that was saved under its keys.
        grow: Lets a table have more rows than were saved. The new ones stay as they are.
        drop_coldest: Lets a table of raw ids drop those that it has no room for.

    Raises:
        InvalidInput: The checkpoint is damaged or does not match. Every rank gets the error, and nothing has changed.
    """

    def warn(match: Match) -> None:  # before any change, since the user may have made it an error
        for note in _notes(match):
            warnings.warn(f"{path}: {note}", CheckpointWarning, stacklevel=6)

    state, dense = _prepare(path, model, model_key, optimizer_key, dense_optimizer)
    load(
        Path(path),
        state,
        extra,
        dense,
        model_key,
        optimizer_key,
        grow=grow,
        drop_coldest=drop_coldest,
        adapt=with_raw_ids if state.raw_tables else lambda saved: saved,
        review=warn,
    )


def _prepare(
    path: FilePath, model: nn.Module, model_key: str, optimizer_key: str | None, optimizer: torch.optim.Optimizer | None
) -> tuple[ModelState, DenseOptimizer]:
    while isinstance(model, OptimizedModule | DistributedDataParallel):
        model = model._orig_mod if isinstance(model, OptimizedModule) else model.module
    if not isinstance(model, nn.Module):
        raise InvalidInput(
            f"model must be a DistributedModelParallel or what shard returned, not {type(model).__name__}"
        )
    if isinstance(model, DistributedModelParallel):
        state: ModelState = ModelParallelState(model)
    else:
        state = RuntimeState(model, has_only_tables=type(model) is ShardedEmbeddings)
    with state.ranks.together():
        require_path(path)
        if text("model_key", model_key) == (None if optimizer_key is None else text("optimizer_key", optimizer_key)):
            raise InvalidInput(f"model_key and optimizer_key are both {model_key!r}, and must differ")
        return state, dense_optimizer_of(optimizer, state.parameters())


def _notes(match: Match) -> Iterator[str]:
    if match.recut:
        yield (
            f"the state by row of {some_tables(match.recut)} was carried over to a new column split. Each column "
            "shard has its own, so training will differ from now on; keep_layout=True avoids that"
        )
    if match.restarted:
        yield (
            f"the optimizer starts anew for {some_tables(match.restarted)}, for which the checkpoint has no such "
            "state. TorchRec trains a data-parallel table with the dense optimizer, and SGD has no state"
        )
    if match.dropped:
        yield (
            f"the saved state of {some_tables(match.dropped)} is not loaded, because TorchRec trains a "
            "data-parallel table with the dense optimizer; if that is of the same kind, pass it as dense_optimizer="
        )
