"""Writes a checkpoint beside the last one, and then switches to it in one step."""

import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

from optplan.models.common.enums import ShardingType
from optplan.models.common.errors import InvalidInput
from optplan.plan import Plan
from optplan.runtime.comm.ranks import Ranks
from optplan.runtime.state.checkpoint.calls import Writer, call, naming_failures
from optplan.runtime.state.checkpoint.manifest import EXTRA, SAVE_NAME, TABLES, Manifest, SavedTable, keys_of
from optplan.runtime.state.table_state import HeldShard, read_all, state_names, weight_type


def save_checkpoint(
    folder: Path,
    plan: Plan,
    held: Mapping[str, list[HeldShard]],
    steps: int,
    learning_rate: float | None,
    ranks: Ranks,
    extra: dict[str, Any] | None,
) -> None:
    manifest = Manifest(
        save=ranks.share(f"save-{secrets.token_hex(8)}"),
        optimizer=None if plan.job.inference else plan.job.optimizer,
        steps=steps,
        learning_rate=learning_rate,
        tables={t.name: SavedTable(t.rows, t.dim, plan[t.name].shards.column_starts) for t in plan.job.tables},
    )
    draft = folder / manifest.save
    with ranks.together(), naming_failures(folder, "cannot write a checkpoint there"):
        if ranks.rank == 0:
            draft.mkdir(parents=True)
    try:
        with ranks.together():
            if not draft.is_dir():  # or the last checkpoint would give way to one that lacks this rank's shards
                raise InvalidInput(f"{folder}: this is not the folder that rank 0 saves to; all ranks must share one")
        planner = _ChunkPlanner(plan, held, manifest, ranks.rank)
        call(dcp.save, {}, draft / TABLES, ranks, planner=planner, storage_writer=Writer(draft / TABLES))
        if extra:
            call(dcp.save, extra, draft / EXTRA, ranks, storage_writer=Writer(draft / EXTRA))
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)
        raise
    with ranks.together(), naming_failures(folder, "cannot finish the checkpoint"):
        if ranks.rank == 0:
            _switch(folder, manifest)


def _switch(folder: Path, manifest: Manifest) -> None:
    for directory in (*(folder / manifest.save).iterdir(), folder / manifest.save):
        _sync(directory)
    manifest.write(folder)
    _sync(folder)
    for entry in folder.iterdir():
        if SAVE_NAME.fullmatch(entry.name) and entry.name != manifest.save:
            shutil.rmtree(entry, ignore_errors=True)


def _sync(directory: Path) -> None:
    """Makes the names in a directory outlast a power cut."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class _ChunkPlanner(dcp.DefaultSavePlanner):
    """Lists a rank's shards in chunks of rows, and reads each only when the writer asks for it.

    Of several copies of a table, only the first is written.
    """

    def __init__(self, plan: Plan, held: Mapping[str, list[HeldShard]], manifest: Manifest, rank: int) -> None:
        super().__init__()
        self._sharding, self._manifest = plan, manifest
        self._sources: dict[MetadataIndex, tuple[HeldShard, range, int]] = {}
        self._items = [
            item
            for name, shards in held.items()
            if rank < (1 if plan[name].sharding_type is ShardingType.DATA_PARALLEL else plan.job.replica.world_size)
            for shard in shards
            for rows in _chunks(shard)
            for item in self._items_of(shard, rows)
        ]

    def create_local_plan(self) -> SavePlan:
        return SavePlan(self._items, planner_data={})

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor:
        shard, rows, part = self._sources[write_item.index]
        values = read_all([shard], rows, shard.shard.columns)[0].values[part]
        return values.to(torch.float32 if part else weight_type(shard.shard.table)).contiguous()

    def _items_of(self, held: HeldShard, rows: range) -> Iterator[WriteItem]:
        shard, table = held.shard, held.shard.table
        starts = self._manifest.tables[table.name].column_starts
        for part, key in enumerate(keys_of(table.name, state_names(self._sharding, table.name))):
            column, width, dim = shard.first_column, shard.width, table.dim
            if part and shard.is_rowwise:
                column, width, dim = starts.index(column), 1, len(starts)
            chunk = ChunkStorageMetadata(torch.Size([rows.start, column]), torch.Size([len(rows), width]))
            properties = TensorProperties(dtype=torch.float32 if part else weight_type(table))
            index = MetadataIndex(key, chunk.offsets)
            self._sources[index] = held, rows, part
            data = TensorWriteData(chunk, properties, torch.Size([table.rows, dim]))
            yield WriteItem(index, WriteItemType.SHARD, tensor_data=data)


def _chunks(shard: HeldShard) -> list[range]:
    """The writer keeps each tensor's last chunk in memory until it has written all, so that chunk is a single row."""
    *first, last = shard.chunks()
    return [rows for rows in (*first, last[:-1], last[-1:]) if rows]
