"""Decides what the next version in a folder is, and makes it appear on behalf of all ranks."""

import secrets
import warnings
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from optplan.models.common.enums import DataType
from optplan.models.common.errors import InvalidInput
from optplan.models.common.text_files import FilePath
from optplan.models.common.validation import choice, flag, mapping, text, whole_number
from optplan.published.folder import Draft, Folder
from optplan.published.index import File, Index, as_published
from optplan.runtime.comm.ranks import Ranks
from optplan.runtime.publish.changes import Changes
from optplan.runtime.publish.selection import select
from optplan.runtime.publish.writing import write_rows
from optplan.runtime.state.live import live_matrix
from optplan.runtime.state.raw.live import is_id_tensor
from optplan.runtime.step.runner import StepRunner


class Publisher:
    """It records nothing before the first publish."""

    def __init__(self) -> None:
        self._changes: Changes | None = None
        self._last: dict[Path, tuple[str, int]] = {}  # on rank 0, the run and the last version in each folder

    def start_over(self) -> None:
        """Drops the record, so that the next version in each folder is full."""
        if self._changes:
            self._changes.stop()
        self._changes = None

    def publish(
        self,
        runner: StepRunner,
        path: FilePath,
        dtype: DataType | str,
        full: bool,
        keep: int | None,
        dense: Mapping[str, Any] | None,
        outputs: Mapping[str, Any],
        has_resumed: bool,
    ) -> int:
        """`outputs` are the fields of the index that shape them. A resumed job goes on with the folder's run."""
        ranks = runner.replicas.everyone
        with ranks.together():
            folder, dtype, full = Folder(path), choice("dtype", dtype, DataType), flag("full", full)
            keep = None if keep is None else whole_number("keep", keep, 1, 2**31)
            tensors = None if dense is None else _dense_tensors(dense)
            self._changes = changes = self._changes or Changes(runner)
            backlog = changes.since_last(folder.path)
        asked = dtype.value, full, keep, None if tensors is None else len(tensors)
        if not ranks.all(ranks.share(asked) == asked):
            raise InvalidInput("every rank must give publish the same dtype, full, keep and dense")
        tables = tuple(as_published(table, dtype) for table in runner.routing.plan.job.tables)
        parent = backlog.index if backlog and not full and backlog.index.tables == tables else None
        parent = parent if ranks.all(parent is not None) else None
        first = None
        with ranks.together():
            if ranks.rank == 0:
                first = folder.new_draft(), self._next(folder, parent, keep, has_resumed)
        draft, index = ranks.share(first)
        try:
            selections = select(runner, None if index.is_full or not backlog else backlog.ids)
            files = write_rows(draft, tables, selections, ranks, runner.context.device)
            dense_file = None if tensors is None else _write_dense(draft, tensors, ranks)
            index = replace(index, tables=tables, files=files, dense=dense_file, **outputs)
            with ranks.together():
                if ranks.rank == 0:
                    folder.commit(draft, index)
        finally:
            if ranks.rank == 0:
                draft.discard()
        changes.published(folder.path, replace(index, files=()))
        self._last[folder.path] = index.run, index.version
        if keep and ranks.rank == 0:
            _prune(folder, keep, index.base)
        ranks.all(True)  # so that every rank finds the folder as this call leaves it
        return index.version

    def _next(self, folder: Folder, parent: Index | None, keep: int | None, has_resumed: bool) -> Index:
        """The next version's identity. It is a delta if it can be, and the folder then still has at most `keep`."""
        run, last = self._last.get(folder.path, (None, 0))
        number = max([last, *folder.versions()]) + 1
        if parent and ((keep and number - parent.base >= keep) or not folder.ends_with(parent)):
            parent = None
        run = run or (folder.newest_run() if has_resumed else None) or secrets.token_hex(4)
        now = datetime.now(UTC).isoformat(timespec="seconds")
        parent_id, base = (parent.id, parent.base) if parent else (None, number)
        return Index(number, run, secrets.token_hex(8), parent_id, base, now, ())


def _dense_tensors(dense: Mapping[str, Any]) -> dict[str, Tensor]:
    """Leaves out the sharded tables, so that a whole model's `state_dict` will do."""
    tensors = {
        text("a key of dense", key): each
        for key, each in mapping("dense", dense).items()
        if not (live_matrix(each) or is_id_tensor(each))
    }
    for key, value in tensors.items():
        if not isinstance(value, Tensor):
            raise InvalidInput(
                f"cannot publish {key!r}: it is a {type(value).__name__}, and a version has only tensors"
            )
    return tensors


def _write_dense(draft: Draft, tensors: Mapping[str, Tensor], ranks: Ranks) -> File | None:
    """Only rank 0 gets the file, which has its values. Those of FSDP2 are gathered one at a time."""
    whole = {}
    for key, tensor in tensors.items():
        tensor = getattr(tensor, "full_tensor", tensor.detach)()
        if ranks.rank == 0:
            whole[key] = tensor.detach().to("cpu", copy=True).contiguous()
    with ranks.together():
        return draft.write("dense.safetensors", safetensors.torch.save(whole)) if ranks.rank == 0 else None


def _prune(folder: Folder, keep: int, base: int) -> None:
    try:
        folder.prune(keep, base)
    except InvalidInput as error:  # the version is there, so this is no failure of the publish
        warnings.warn(str(error), stacklevel=2)
