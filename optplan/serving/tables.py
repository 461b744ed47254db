"""The tables of a published folder, whole, in this process."""

import threading
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from optplan.models.common.errors import OptplanError
from optplan.models.common.limits import MAX_SHARDS
from optplan.models.common.text_files import FilePath
from optplan.models.common.validation import listed, whole_number
from optplan.models.inputs.table import Table
from optplan.published.folder import Folder
from optplan.published.index import Index
from optplan.runtime.publish.loading import Follower, read_dense, require_room, store
from optplan.runtime.publish.rows import read_updates
from optplan.runtime.routing.named_outputs import checked_concatenations
from optplan.serving.lookups import WholeTables
from optplan.serving.turns import Turns


class Tables(Follower):
    """Looks up batches as the trainer does. Any number of threads may, while another calls `refresh`.

    Args:
        version: The one to start from. By default the newest.
        concatenate, compact: As for `ShardedEmbeddings`. By default they are the trainer's.

    Attributes:
        dense: The other weights that were published with the version, by their names, on the CPU.
    """

    index: Index
    _whole: WholeTables

    def __init__(
        self,
        folder: FilePath,
        *,
        version: int | None = None,
        concatenate: Mapping[str, Sequence[str]] | None = None,
        compact: Sequence[str] | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        super().__init__(Folder(folder))
        self._concatenate = None if concatenate is None else checked_concatenations(concatenate)
        self._compact = None if compact is None else listed("compact", compact, MAX_SHARDS)
        self.device = torch.empty(0, device=device).device
        self.dense: dict[str, Tensor] = {}
        self._turns, self._refreshing = Turns(), threading.Lock()
        self.catch_up(None if version is None else whole_number("version", version, 1, 2**62))

    @property
    def version(self) -> int:
        return self.index.version

    @property
    def tables(self) -> tuple[Table, ...]:
        """Each has the type in which it was published."""
        return self.index.tables

    @torch._disable_dynamo
    def __call__(self, batch: Any) -> dict[str, Any]:
        """Takes a `Batch` or a `KeyedJaggedTensor`, and gives what `ShardedEmbeddings` would."""
        with self._turns:
            return self._whole.look_up(batch, None)

    @torch._disable_dynamo
    def look_up(self, batch: Any, tables: Collection[str] | None = None) -> dict[str, Any]:
        """Looks up only these tables. The batch needs only their features."""
        with self._turns:
            return self._whole.look_up(batch, tables)

    def pinned(self) -> AbstractContextManager[None]:
        """A context in which all lookups, `version` and `dense` are of one version. A refresh waits for its end."""
        return self._turns

    def refresh(self) -> int:
        """Applies the new versions in order, and returns the number of the last.

        Raises:
            InvalidInput: A version is missing, damaged or another run's. The one before it goes on serving.
        """
        if self._turns.is_reading:
            raise OptplanError("refresh() would wait for ever within pinned(), or within the served model's forward")
        with self._refreshing:
            return self.catch_up()

    def __repr__(self) -> str:
        return f"<Tables {[table.name for table in self.tables]} at version {self.version} of {self.folder.path}>"

    def _switch_to(self, index: Index) -> None:
        """A full version is built beside the old one. A delta is read whole, and lookups wait only for its copying."""
        dense, staged = read_dense(self.folder, index), defaultdict(list)
        self._check(index, dense)
        whole = self._new_tables(index) if index.is_full else self._whole
        for update in read_updates(self.folder, index):
            lookup, place = whole.places[update.table.name]
            if index.is_full:
                store(lookup, place, [update])
            else:
                staged[lookup, place].append(update)
        for (lookup, place), updates in staged.items():
            require_room(lookup, place, updates, is_full=False)
        with self._turns.writing():
            for (lookup, place), updates in staged.items():
                store(lookup, place, updates)
            self._adopt(dense)
            self._whole, self.index, self.dense = whole, index, dense

    def _new_tables(self, index: Index) -> WholeTables:
        concatenate = index.concatenate if self._concatenate is None else self._concatenate
        compact = index.compact if self._compact is None else self._compact
        return WholeTables(index.tables, concatenate, compact, self.device)

    def _check(self, index: Index, dense: Mapping[str, Tensor]) -> None:
        """Lets a subclass refuse a version."""

    def _adopt(self, dense: Mapping[str, Tensor]) -> None:
        """Lets a subclass take a version's dense weights while no lookup runs."""
