"""Finds the ids whose rows have changed on this rank, for each folder that is published to."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from optplan.models.common.arrays import Flags, Ints
from optplan.published.index import Index
from optplan.runtime.lookups.base import Lookup
from optplan.runtime.lookups.raw.lookup import RawLookup
from optplan.runtime.lookups.touched import TouchedRows
from optplan.runtime.step.runner import StepRunner

MOST_FOLDERS = 8
_LEAST_BACKLOG = 2**20

Tenants = dict[tuple[Lookup, int], tuple[Ints, Flags]]
"""For each shard of raw ids, the id in each slot and whether the slot has one."""


@dataclass
class Backlog:
    """The last version in a folder, and the ids of each table that have changed since, in order."""

    index: Index
    ids: dict[str, Ints] = field(default_factory=dict)

    def add(self, ids: Mapping[str, list[Ints]]) -> None:
        for name, lists in ids.items():
            self.ids[name] = in_order([*lists, self.ids[name]] if name in self.ids else lists)


class Changes:
    """Steps fill one record, however many folders there are. A publish empties it into the backlog of each.

    Evictions are found by comparison with the last publish, so ids that come and go in between cost nothing.
    """

    def __init__(self, runner: StepRunner) -> None:
        self._runner, self._backlogs = runner, dict[Path, Backlog]()
        self._touched = TouchedRows(runner.lookups.values(), runner.context.device)
        self._tenants = self._copy_tenants()
        runner.records.append(self._touched)
        for lookup in runner.lookups.values():
            lookup.note_rows = partial(self._touched.note_rows, lookup)

    def since_last(self, folder: Path) -> Backlog | None:
        """It stays until `published` replaces it, so a publish that fails loses nothing."""
        changed = self._changed(tenants := self._copy_tenants())
        most = max(sum(table.rows for table in self._runner.routing.plan.job.tables), _LEAST_BACKLOG)
        for path, backlog in list(self._backlogs.items()):
            backlog.add(changed)
            if path != folder and sum(map(len, backlog.ids.values())) > most:  # raw ids would pile up for ever
                del self._backlogs[path]
        self._touched.clear()
        self._tenants = tenants
        return self._backlogs.get(folder)

    def published(self, folder: Path, index: Index) -> None:
        others = [(path, backlog) for path, backlog in self._backlogs.items() if path != folder]
        self._backlogs = dict([*others, (folder, Backlog(index))][-MOST_FOLDERS:])

    def stop(self) -> None:
        self._runner.records = [record for record in self._runner.records if record is not self._touched]
        for lookup, _ in self._touched.shards:
            lookup.note_rows = None

    def _copy_tenants(self) -> Tenants:
        return {
            (lookup, place): lookup.directories[place].ids_at(np.arange(lookup.shards[place].rows))
            for lookup, place in self._touched.shards
            if isinstance(lookup, RawLookup)
        }

    def _changed(self, tenants: Tenants) -> dict[str, list[Ints]]:
        changed: dict[str, list[Ints]] = defaultdict(list)
        if not self._touched.is_empty:
            touched, counts = (each.cpu().numpy() for each in self._touched.distinct())
            for (lookup, place), rows in zip(self._touched.shards, np.split(touched, counts.cumsum()), strict=False):
                shard = lookup.shards[place]
                if shard.table.is_raw:
                    (ids, is_used), slots = tenants[lookup, place], rows[rows < shard.rows]
                    changed[shard.table.name].append(ids[slots[is_used[slots]]])
                elif len(rows):
                    changed[shard.table.name].append(rows + shard.first_row)
        for (lookup, place), (ids, is_used) in tenants.items():
            former, was_used = self._tenants[lookup, place]
            changed[lookup.shards[place].table.name].append(former[was_used & ((ids != former) | ~is_used)])
        return changed


def in_order(lists: list[Ints]) -> Ints:
    """The distinct ids of all lists. `np.unique` would hash them, which takes ten times as long."""
    ids = np.sort(np.concatenate(lists))
    return np.append(ids[:1], ids[1:][ids[1:] != ids[:-1]])
