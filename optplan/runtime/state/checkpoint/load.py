"""Fills a rank's shards from a checkpoint, one chunk of rows at a time."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, ReadItem

from optplan.models.common.enums import Optimizer
from optplan.models.common.errors import InvalidInput
from optplan.plan import Plan
from optplan.runtime.comm.ranks import Ranks
from optplan.runtime.lookups.optimizers import STATE_NAMES
from optplan.runtime.state.checkpoint.calls import call, naming_failures
from optplan.runtime.state.checkpoint.manifest import EXTRA, TABLES, Manifest, keys_of
from optplan.runtime.state.table_state import HeldShard, Patch, overlap


def load_checkpoint(
    folder: Path,
    plan: Plan,
    held: Mapping[str, list[HeldShard]],
    ranks: Ranks,
    extra: dict[str, Any] | None,
    weights_only: bool,
) -> tuple[int, float | None]:
    with_state = not (weights_only or plan.job.inference)
    with ranks.together(), naming_failures(folder, "the checkpoint is damaged"):
        manifest = Manifest.read(folder)
        manifest.require_fit(plan, with_state)
        reader = _PatchReader(
            folder / manifest.save / TABLES, manifest, STATE_NAMES[plan.job.optimizer] if with_state else ()
        )
        if extra and not (folder / manifest.save / EXTRA).is_dir():
            raise InvalidInput(f"{folder}: the checkpoint was saved without extra state")
    if extra:
        call(dcp.load, extra, folder / manifest.save / EXTRA, ranks)
    with ranks.together(), naming_failures(folder, "the checkpoint is damaged, and was only partly loaded"):
        for name, shards in held.items():
            for shard in shards:
                for rows in shard.chunks():
                    shard.write(rows, reader.read(name, rows, shard.shard.columns))
    return (manifest.steps, manifest.learning_rate) if with_state else (0, None)


class _PatchReader(dcp.DefaultLoadPlanner):
    """Reads any rectangle of a saved table. It is its own planner, which tells torch's reader where values go."""

    def __init__(self, folder: Path, manifest: Manifest, states: tuple[str, ...]) -> None:
        super().__init__()
        self._manifest, self._states = manifest, states
        self._targets: dict[MetadataIndex, torch.Tensor] = {}
        self._reader = dcp.FileSystemReader(folder)
        metadata = self._reader.read_metadata()
        self._reader.set_up_storage_reader(metadata, is_coordinator=False)
        self._chunks = {
            key: np.array([(*chunk.offsets, *chunk.sizes) for chunk in tensor.chunks])
            for key, tensor in metadata.state_dict_metadata.items()
            if isinstance(tensor, TensorStorageMetadata)
        }
        ends: dict[str, int] = {}
        for stored in metadata.storage_data.values():
            ends[stored.relative_path] = max(ends.get(stored.relative_path, 0), stored.offset + stored.length)
        for name, end in ends.items():
            if (folder / name).stat().st_size < end:
                raise InvalidInput(f"{folder / name}: the checkpoint is damaged; this file is cut short")

    def read(self, table: str, rows: range, columns: range) -> list[Patch]:
        keys = keys_of(table, self._states)
        chunks = self._chunks[keys[0]]
        near = chunks[(chunks[:, 0] < rows.stop) & (rows.start < chunks[:, 0] + chunks[:, 2])]
        patches, items = [], []
        self._targets = {}
        for row, column, height, width in near.tolist():
            down, across = overlap(rows, range(row, row + height)), overlap(columns, range(column, column + width))
            if across:
                wanted = [self._item(table, key, key != keys[0], (row, column), down, across) for key in keys]
                patches.append(Patch(down.start, across.start, [self.resolve_tensor(item) for item in wanted]))
                items += wanted
        if sum(patch.values[0].numel() for patch in patches) != len(rows) * len(columns):
            raise InvalidInput(f"the checkpoint is damaged; it lacks a part of table {table!r}")
        self._reader.read_data(LoadPlan(items), self).wait()
        return patches

    def resolve_tensor(self, read_item: ReadItem) -> torch.Tensor:
        return self._targets[read_item.dest_index]

    def _item(
        self, table: str, key: str, is_state: bool, chunk: tuple[int, int], down: range, across: range
    ) -> ReadItem:
        row, column = chunk
        if is_state and self._manifest.optimizer is Optimizer.ROWWISE_ADAGRAD:
            column = self._manifest.tables[table].column_starts.index(column)
            across = range(column, column + 1)
        index, size = MetadataIndex(key, (row, column)), torch.Size([len(down), len(across)])
        self._targets[index] = torch.empty(size)
        within = torch.Size([down.start - row, across.start - column])
        return ReadItem(LoadItemType.TENSOR, index, torch.Size([0, 0]), index, within, size)
