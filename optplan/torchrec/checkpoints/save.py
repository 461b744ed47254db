"""Writes a model's checkpoint in TorchRec's form, a few rows at a time."""

import re
import secrets
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Size, nn
from torch.distributed.checkpoint.filesystem import _StoragePrefix
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

from optplan.models.common.errors import InvalidInput, OptplanError
from optplan.models.common.text_files import FilePath, require_path
from optplan.runtime.state.checkpoint.calls import Writer, call, naming_failures
from optplan.torchrec.checkpoints.dense_optimizer import dense_states
from optplan.torchrec.checkpoints.model_state import Block, FusedTable, ModelState
from optplan.torchrec.checkpoints.models import check_keys, state_of

_DATA_FILE = re.compile(r"__\d+_([0-9a-f]{16}_)?\d+\.distcp")  # ours, and torch's own


def save_checkpoint(
    path: FilePath,
    model: nn.Module,
    model_key: str = "model",
    optimizer_key: str | None = "optimizer",
    *,
    dense_optimizer: torch.optim.Optimizer | None = None,
) -> None:
    """Writes what `dcp.save` would of `{model_key: model.state_dict(), optimizer_key: fused optimizer's state_dict()}`.

    Every rank must call it, with a folder that all share. A checkpoint that is there stays until this one is complete.

    Args:
        optimizer_key: `None` saves the weights alone.
        dense_optimizer: Its state is saved too, where a `CombinedOptimizer` of it and the fused one would have it.
    """
    state = state_of(model)
    ranks, token = state.ranks, state.ranks.share(secrets.token_hex(8))
    with ranks.together():
        require_path(path)
        check_keys(model_key, optimizer_key)
        values: dict[str, Any] = {model_key: state.dense}
        if optimizer_key is not None:
            values[optimizer_key] = state.step_counts()
            for name, dense in dense_states(dense_optimizer, state.parameters()).items():
                values[optimizer_key].setdefault("state", {})[name] = dense.values
    folder = Path(path)
    marker = folder / f"__0_{token}_0.distcp"
    with ranks.together(), naming_failures(folder, "cannot write a checkpoint there"):
        if ranks.rank == 0:
            folder.mkdir(parents=True, exist_ok=True)
            marker.touch()
    try:
        with ranks.together():
            if not marker.exists():  # or the last checkpoint would give way to one that lacks this rank's shards
                raise InvalidInput(f"{folder}: this is not the folder that rank 0 saves to; all ranks must share one")
        planner = _PiecePlanner(state, model_key, optimizer_key)
        call(dcp.save, values, folder, ranks, planner=planner, storage_writer=_WriterBeside(folder, token))
    except OptplanError:  # after any other error, such as Ctrl-C, the new checkpoint may be the current one
        for file in folder.glob(f"__{ranks.rank}_{token}_*"):
            file.unlink()
        raise
    with ranks.together(), naming_failures(folder, "the checkpoint is saved, but the last one's files remain"):
        for file in folder.iterdir() if ranks.rank == 0 else ():
            if _DATA_FILE.fullmatch(file.name) and token not in file.name:
                file.unlink()


class _WriterBeside(Writer):
    """Gives the files new names, so that only the metadata, which is written last, replaces the old checkpoint's."""

    def __init__(self, folder: Path, token: str) -> None:
        super().__init__(folder)
        self._token = token

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan  # torch's would warn that it overwrites

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        return [replace(p, storage_data=_StoragePrefix(f"__{rank}_{self._token}_")) for rank, p in enumerate(plans)]


class _PiecePlanner(dcp.DefaultSavePlanner):
    """Adds the tables in pieces, and reads each only when the writer asks for it. torch would copy whole shards."""

    def __init__(self, state: ModelState, model_key: str, optimizer_key: str | None) -> None:
        super().__init__()
        self._sources: dict[MetadataIndex, tuple[Block, range, int, TensorWriteData]] = {}
        self._paths: dict[str, tuple[str, ...]] = {}
        for key, table in state.tables.items():
            paths: list[tuple[str, ...]] = [(model_key, key)]
            if optimizer_key is not None:
                paths += [(optimizer_key, "state", key, f"{table.name}.{name}") for name in table.states]
            self._paths |= {".".join(path): path for path in paths}
            for block, rows in _pieces(table):
                for part, path in enumerate(paths):
                    data = _describe(table, block, rows, part)
                    self._sources[MetadataIndex(".".join(path), data.chunk.offsets)] = block, rows, part, data

    def create_local_plan(self) -> SavePlan:
        plan = super().create_local_plan()
        items = [WriteItem(index, WriteItemType.SHARD, tensor_data=data) for index, (*_, data) in self._sources.items()]
        return replace(plan, items=plan.items + items, planner_data=plan.planner_data | self._paths)

    def resolve_data(self, write_item: WriteItem) -> Any:
        if write_item.index not in self._sources:
            return super().resolve_data(write_item)
        block, rows, part, data = self._sources[write_item.index]
        return block.read(rows)[part].to(data.properties.dtype).reshape(data.chunk.sizes).contiguous()


def _pieces(table: FusedTable) -> Iterator[tuple[Block, range]]:
    """The writer keeps each tensor's last piece in memory until it has written all, so that piece is a single row."""
    for block, rows in table.pieces():
        parts = (rows[:-1], rows[-1:]) if rows.stop == block.rows.stop else (rows,)
        yield from ((block, part) for part in parts if part)


def _describe(table: FusedTable, block: Block, rows: range, part: int) -> TensorWriteData:
    """Places a piece of the weights, which are part 0, or of a state."""
    properties, height = TensorProperties(dtype=torch.float32 if part else table.dtype), table.shape[0]
    if part and list(table.states.values())[part - 1]:
        along = table.column_starts.index(block.columns.start) * height + rows.start
        chunk = ChunkStorageMetadata(Size([along]), Size([len(rows)]))
        return TensorWriteData(chunk, properties, Size([height * len(table.column_starts)]))
    chunk = ChunkStorageMetadata(Size([rows.start, block.columns.start]), Size([len(rows), len(block.columns)]))
    return TensorWriteData(chunk, properties, Size(table.shape))
