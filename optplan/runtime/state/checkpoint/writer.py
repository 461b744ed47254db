"""Writes a checkpoint beside the last one, and then switches to it in one step."""

import io
import os
import re
import secrets
import shutil
import warnings
import zlib
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION, _StorageInfo
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from optplan.files.atomic import sync_folder
from optplan.models.common.errors import InvalidInput, OptplanError
from optplan.runtime.comm.ranks import Ranks
from optplan.runtime.state.checkpoint.errors import naming_failures
from optplan.runtime.state.checkpoint.manifest import METADATA, Manifest, write_metadata
from optplan.runtime.state.checkpoint.saved import VERSION_1_FILE, VERSION_1_SAVE
from optplan.runtime.state.table_tensor import TableTensor

_OWN_FILE = re.compile(r"__\d+_([0-9a-f]{16}_)?\d+\.(distcp|metadata)")  # torch names its files so too


def write(folder: Path, values: dict[str, Any], paths: Mapping[str, Any], manifest: Manifest, ranks: Ranks) -> None:
    """Saves flat values, of which each has a path in the nested state. Of several copies, the first rank's is taken."""
    token = ranks.share(secrets.token_hex(8))
    draft = folder / f"__0_{token}_0.metadata"
    with ranks.together(), naming_failures(folder, "cannot write a checkpoint there"):
        if ranks.rank == 0:
            folder.mkdir(parents=True, exist_ok=True)
            draft.touch()
    writer = _Writer(folder / f"__{ranks.rank}_{token}_0.distcp", draft, paths, manifest)
    try:
        with ranks.together():
            if not draft.exists():  # or the last checkpoint would give way to one that lacks this rank's shards
                raise InvalidInput(f"{folder}: this is not the folder that rank 0 saves to; all ranks must share one")
        _save(values, writer, folder, ranks)
    except BaseException:
        for file in folder.glob(f"__{ranks.rank}_{token}_*"):
            file.unlink()
        raise
    with ranks.together(), naming_failures(folder, "cannot finish the checkpoint"):
        if ranks.rank == 0:
            _switch(folder, draft, token)


def _save(values: dict[str, Any], writer: "_Writer", folder: Path, ranks: Ranks) -> None:
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False, dedup_save_to_lowest_rank=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")  # that a single process is assumed
        try:
            dcp.save(values, storage_writer=writer, planner=planner, process_group=ranks.group, no_dist=ranks.size == 1)
        except dcp.CheckpointException as error:
            rank, (cause, _) = min(error.failures.items())
            raise OptplanError(f"{folder}: rank {rank} could not save: {cause}") from error


class _Writer(dcp.FileSystemWriter):
    """Has one chunk in memory at a time, and gives each a checksum. torch's own would keep one of each tensor."""

    def __init__(self, file: Path, draft: Path, paths: Mapping[str, Any], manifest: Manifest) -> None:
        super().__init__(file.parent)
        self._file, self._draft, self._paths, self._manifest = file, draft, paths, manifest

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return replace(plan, planner_data=self._paths)

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        self._paths = dict(ChainMap(*(plan.planner_data for plan in plans)))
        return plans

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        results = []
        with open(self._file, "wb") as file:
            for item in plan.items:
                data = _archive(planner.resolve_data(item))
                place = _StorageInfo(self._file.name, file.tell(), file.write(data))
                vars(place)["crc32"] = zlib.crc32(data)
                results.append(WriteResult(item.index, place.length, place))
            file.flush()
            os.fsync(file.fileno())
        done: Future[list[WriteResult]] = Future()
        done.set_result(results)
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        places = {result.index: result.storage_data for own in results for result in own}
        whole = Metadata(metadata.state_dict_metadata, self._paths, places, version=CURRENT_DCP_VERSION)
        write_metadata(self._draft, whole, self._manifest)


def _archive(value: torch.Tensor | io.BytesIO) -> memoryview:
    if isinstance(value, io.BytesIO):
        return value.getbuffer()
    buffer, tensor = io.BytesIO(), value.detach().cpu()
    is_view = not isinstance(tensor, TableTensor) and tensor.untyped_storage().nbytes() != tensor.nbytes
    torch.save(tensor.clone() if is_view else tensor, buffer)
    return buffer.getbuffer()


def _switch(folder: Path, draft: Path, token: str) -> None:
    sync_folder(folder)
    draft.replace(folder / METADATA)
    sync_folder(folder)
    (folder / VERSION_1_FILE).unlink(missing_ok=True)
    for entry in folder.iterdir():
        if VERSION_1_SAVE.fullmatch(entry.name):
            shutil.rmtree(entry, ignore_errors=True)
        elif _OWN_FILE.fullmatch(entry.name) and token not in entry.name:
            entry.unlink()
