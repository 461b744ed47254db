"""Refreshes the shards of an inference plan from a folder of versions."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from torch import Tensor

from optplan.models.common.arrays import Ints
from optplan.models.common.enums import DataType
from optplan.models.common.errors import PlanMismatch
from optplan.models.inputs.table import Table
from optplan.published.folder import Folder
from optplan.published.index import Index, Part
from optplan.runtime.lookups.packing import pack, packed_columns, unpack
from optplan.runtime.lookups.raw.lookup import RawLookup
from optplan.runtime.publish.loading import Follower, read_dense, require_room, store
from optplan.runtime.publish.rows import Update, read_updates
from optplan.runtime.state.blocks import overlap, span
from optplan.runtime.state.raw.table import RawTable
from optplan.runtime.state.table_state import HeldShard, held_shards
from optplan.runtime.step.runner import StepRunner


class ShardedFollower(Follower):
    """Each rank reads the files that have its rows, and keeps its part in host memory until all have theirs."""

    def __init__(self, folder: Folder, runner: StepRunner, raw_table: Callable[[str], RawTable]) -> None:
        super().__init__(folder)
        self._runner, self._ranks, self._raw_table = runner, runner.replicas.everyone, raw_table
        self.dense: dict[str, Tensor] = {}

    def _switch_to(self, index: Index) -> None:
        held, staged = held_shards(self._runner.lookups.values()), defaultdict(list)

        def is_wanted(part: Part) -> bool:
            table, rows = index.tables[part.table], range(part.start, part.stop)
            return any(table.is_raw or overlap(rows, shard.rows) for shard in held[table.name])

        with self._ranks.together():
            self._require_planned(index)
            for update in read_updates(self.folder, index, is_wanted):
                for shard in held[update.table.name]:
                    staged[shard].append(self._part_of(update, shard))
            for shard, updates in staged.items():
                require_room(shard.lookup, shard.place, updates, index.is_full)
            dense = read_dense(self.folder, index)
        for lookup in self._runner.lookups.values() if index.is_full else ():
            for directory in lookup.directories if isinstance(lookup, RawLookup) else ():
                directory.evict(np.flatnonzero(directory.rows.heats))
        for shard, updates in staged.items():
            store(shard.lookup, shard.place, updates)
        self.index, self.dense = index, dense

    def _together(self) -> AbstractContextManager[None]:
        return self._ranks.together()

    def _agreed(self, value: Any) -> Any:
        return self._ranks.share(value)

    def _require_planned(self, index: Index) -> None:
        published = {table.name: table for table in index.tables}
        for table in self._runner.routing.plan.job.tables:
            if fault := _fault(table, published.get(table.name)):
                raise PlanMismatch(f"{self.folder.path}: in version {index.version}, table {table.name!r} {fault}")

    def _part_of(self, update: Update, shard: HeldShard) -> Update:
        """A row is quantised whole before it is cut, so every plan serves the same values."""
        table, ids, packed, evicted = update
        if table.is_raw:
            is_own = self._are_own(np.asarray(ids), shard)
            ids, packed, evicted = np.asarray(ids)[is_own], packed[is_own], evicted[self._are_own(evicted, shard)]
        elif isinstance(ids, range):
            own = overlap(ids, shard.rows) or ids[:0]
            ids, packed = own, packed[span(own, ids.start)]
        else:
            within = slice(*ids.searchsorted([shard.rows.start, shard.rows.stop]))
            ids, packed = ids[within], packed[within]
        if (dtype := shard.shard.table.dtype) is not table.dtype and len(ids):
            packed = pack(unpack(packed, table.dim, table.dtype), dtype)
        return Update(table, ids, packed_columns(packed, shard.columns, dtype).clone(), evicted)

    def _are_own(self, ids: Ints, shard: HeldShard) -> np.ndarray:
        table = self._raw_table(shard.shard.table.name)
        return table.is_of(table.row_bounds.index(shard.rows.start), ids)


def _fault(planned: Table, published: Table | None) -> str | None:
    if published is None:
        return "is missing"
    for field in ("ids", "dim", "pooling", "weighted", *(() if planned.is_raw else ("rows",))):
        if getattr(planned, field) != getattr(published, field):
            return f"has {field}={getattr(published, field)}, but the plan has {getattr(planned, field)}"
    if planned.dtype not in (published.dtype, DataType.FP32) and published.dtype is not DataType.FP32:
        return f"is {published.dtype}, and the plan's {planned.dtype} would round it twice; plan for {published.dtype}"
    return None
