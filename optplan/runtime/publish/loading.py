"""Brings inference lookups up to a folder's newest version. Nothing here needs another process."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from optplan.models.common.arrays import Ints
from optplan.models.common.errors import InvalidInput
from optplan.published.folder import Folder
from optplan.published.index import Index
from optplan.runtime.lookups.base import Lookup
from optplan.runtime.lookups.quant import QuantLookup
from optplan.runtime.lookups.raw.lookup import RawLookup
from optplan.runtime.lookups.raw.residents import NONE_PINNED
from optplan.runtime.publish.rows import NO_IDS, Update

_ATTEMPTS = 5


class Follower(ABC):
    """Holds one version of a folder at a time.

    Attributes:
        index: That of the version, or `None` before the first.
    """

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.index: Index | None = None

    @torch.inference_mode(False)
    def catch_up(self, version: int | None = None) -> int:
        """Goes to this version or the newest. It starts again if the publisher has removed any in the meantime."""
        attempts = _ATTEMPTS
        while True:
            with self._together():
                before, target = self.folder.versions(), version or self.folder.newest()
            way = self.folder.way_to(target := self._agreed(target), self.index)
            try:
                while True:
                    with self._together():
                        index = next(way, None)
                    if index is None:
                        return target
                    self._switch_to(index)
            except InvalidInput:
                attempts -= 1
                if not attempts or self._agreed(set(before) <= set(self.folder.versions())):
                    raise

    @abstractmethod
    def _switch_to(self, index: Index) -> None:
        """Sets `index`. It must have read and checked everything before it changes anything."""

    def _together(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _agreed(self, value: Any) -> Any:
        return value


def read_dense(folder: Folder, index: Index) -> dict[str, Tensor]:
    return safetensors.torch.load(folder.read(index, index.dense)) if index.dense else {}


def require_room(lookup: Lookup, place: int, updates: Sequence[Update], is_full: bool) -> None:
    """A shard of raw ids must not evict what the trainer has kept."""
    if isinstance(lookup, RawLookup):
        directory, shard = lookup.directories[place], lookup.shards[place]
        needed = sum(len(update.ids) for update in updates)
        if not is_full:
            named = np.concatenate([NO_IDS, *(ids for each in updates for ids in (each.ids, each.evicted))])
            needed += directory.stats.used - int(np.count_nonzero(directory.find(named) >= 0))
        if needed > shard.rows:
            raise InvalidInput(
                f"table {shard.table.name!r}: a shard of {shard.rows:,} rows would get {needed:,} raw ids; "
                "plan the table with more rows"
            )


def store(lookup: Lookup, place: int, updates: Sequence[Update]) -> None:
    """The updates have only the shard's own rows and columns. All evictions come first, which make the room."""
    if isinstance(lookup, RawLookup):
        directory = lookup.directories[place]
        for update in updates:
            slots = directory.find(update.evicted)
            directory.evict(slots[slots >= 0])
        for update in updates:
            directory.place(ids := cast(Ints, update.ids), NONE_PINNED)
            cast(QuantLookup, lookup.inner).write_packed(place, torch.from_numpy(directory.find(ids)), update.packed)
        return
    first = lookup.shards[place].first_row
    for _, own, packed, _ in updates:
        rows = slice(own.start - first, own.stop - first) if isinstance(own, range) else torch.from_numpy(own - first)
        cast(QuantLookup, lookup).write_packed(place, rows, packed)
