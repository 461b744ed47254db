"""Reads and writes some rows of a table by their ids, a bounded block at a time. Every rank must take part."""

from collections.abc import Iterator
from typing import Any, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from optplan.models.common.arrays import Ints
from optplan.models.common.enums import ShardingType
from optplan.models.common.errors import InvalidInput
from optplan.runtime.comm.compiled import NOWHERE
from optplan.runtime.comm.tensors import to_device
from optplan.runtime.lookups.raw.lookup import RawLookup
from optplan.runtime.state.blocks import chunks, span
from optplan.runtime.state.raw.table import RawTable, directory_of
from optplan.runtime.state.table_state import HeldShard, weight_type
from optplan.runtime.step.runner import StepRunner


class RowAccess:
    """Ranks may name the same ids or others. `shards` are this rank's, and `raw` is there for a table of raw ids."""

    def __init__(self, name: str, runner: StepRunner, shards: list[HeldShard], raw: RawTable | None) -> None:
        self._table, self._runner, self._shards, self._raw = runner.routing.plan.job.table(name), runner, shards, raw
        self._ranks, self._device = runner.replicas.everyone, runner.context.device

    def read(self, given: Any) -> Tensor:
        with self._ranks.together():
            ids = self._checked_ids(given)
        wanted, table, replicas = np.unique(np.concatenate(self._ranks.gather(ids))), self._table, self._runner.replicas
        found, places = torch.empty(len(ids), table.dim, device=self._device), wanted.searchsorted(ids)
        copies = replicas.across.size if self._runner.has_drifted else 1
        is_everywhere = self._runner.routing.plan[table.name].sharding_type is ShardingType.DATA_PARALLEL
        answers = replicas.across.rank < copies and not (is_everywhere and replicas.within.rank)
        for some, own, block in self._blocks(wanted, places):
            with self._ranks.together():
                for shard, at, rows in self._held(wanted[span(some)]) if answers else ():
                    block[at, span(shard.columns)] = shard.read(rows)[0].float()
            found[self._moved(own)] = self._summed(block)[self._moved(places[own] - some.start)] / copies
        return found.to(weight_type(table))

    def write(self, given: Any, values: Any) -> None:
        with self._ranks.together():
            ids = self._checked_ids(given)
            values = self._checked_values(values, len(ids))
        by_rank = self._ranks.gather(ids)
        everyones, first = np.concatenate(by_rank), sum(map(len, by_rank[: self._ranks.rank]))
        wanted, from_end = np.unique(everyones[::-1], return_index=True)
        places = wanted.searchsorted(ids)
        places[len(everyones) - 1 - from_end[places] != first + np.arange(len(ids))] = NOWHERE  # a later one wins
        if self._raw:
            self._make_room(self._raw, wanted)
        for some, own, block in self._blocks(wanted, places):
            block[self._moved(places[own] - some.start)] = values[torch.from_numpy(own).to(values.device)].to(block)
            self._summed(block)
            with self._ranks.together():
                for shard, at, rows in self._held(wanted[span(some)]):
                    shard.write(rows, [block[at, span(shard.columns)]])

    def _make_room(self, raw: RawTable, ids: Ints) -> None:
        """Gives every id a row, or else changes nothing."""
        locator, shares = self._runner.locator, []
        locator.agree()
        with self._ranks.together():
            for holder, shards in raw.holders.items():
                own = ids[raw.is_of(holder, ids)]
                for shard in shards:
                    shares.append((shard, lookup := cast(RawLookup, shard.lookup), own))
                    with lookup.pinned(shard.place, locator.held(lookup)) as pinned:
                        if (room := directory_of(shard).room_for(own, pinned)) < len(own):
                            raise InvalidInput(
                                f"table {raw.name!r}: {len(own):,} of these ids belong to a shard that has room for "
                                f"{room:,}; give the table more rows"
                            )
        for shard, lookup, own in shares:
            with lookup.pinned(shard.place, locator.held(lookup)) as pinned:
                lookup.start(shard.place, directory_of(shard).place(own, pinned), locator.initial_sums[raw.name])

    def _blocks(self, wanted: Ints, places: Ints) -> Iterator[tuple[range, Ints, Tensor]]:
        """A few of the wanted ids at a time, with the indices of the `places` among them, and zeros for their rows."""
        order = np.argsort(places)
        in_order = places[order]
        for some in chunks(range(len(wanted)), self._table.dim):
            own = order[slice(*in_order.searchsorted([some.start, some.stop]))]
            yield some, own, torch.zeros(len(some), self._table.dim, device=self._device)

    def _held(self, ids: Ints) -> Iterator[tuple[HeldShard, Tensor, Tensor]]:
        """Each shard that has some of these ids, with their places among them and their rows."""
        for shard in self._shards:
            rows = directory_of(shard).find(ids) if self._raw else ids - shard.rows.start
            if len(places := np.flatnonzero((rows >= 0) & (rows < len(shard.rows)))):
                yield shard, self._moved(places), self._moved(rows[places] + shard.rows.start)

    def _summed(self, block: Tensor) -> Tensor:
        if self._ranks.size > 1:
            dist.all_reduce(block, group=self._ranks.group)
        return block

    def _moved(self, indices: Ints) -> Tensor:
        return to_device(indices, self._device)

    def _checked_ids(self, given: Any) -> Ints:
        ids, table = np.asarray(given.detach().cpu() if isinstance(given, Tensor) else given), self._table
        if ids.ndim != 1 or (len(ids) and ids.dtype.kind not in "iu"):
            raise InvalidInput(
                f"table {table.name!r}: ids must be a list or a one-dimensional tensor of 64-bit integers"
            )
        ids = ids.astype(np.int64)
        for outside in () if table.is_raw else ids[(ids < 0) | (ids >= table.rows)]:
            raise InvalidInput(f"id {outside} is outside table {table.name!r}, whose rows are 0 to {table.rows - 1}")
        return ids

    def _checked_values(self, given: Any, count: int) -> Tensor:
        name, dim = self._table.name, self._table.dim
        try:
            values = torch.as_tensor(given).detach()
        except (TypeError, ValueError, RuntimeError) as error:
            raise InvalidInput(f"table {name!r}: values must be a tensor or an array of numbers; {error}") from error
        if values.shape != (count, dim) and (count or values.numel()):
            raise InvalidInput(f"table {name!r}: {count:,} ids need {count:,} x {dim} values, not {list(values.shape)}")
        return values.reshape(count, dim)
