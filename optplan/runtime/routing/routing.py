"""Who sends what to whom, worked out once from the plan."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from optplan.models.common.arrays import Ints
from optplan.models.common.enums import ComputeKernel, Exchange, Pooling, ShardingType
from optplan.models.common.errors import InvalidInput
from optplan.models.inputs.table import Table
from optplan.models.sharding.placement import Placement
from optplan.plan import Plan
from optplan.runtime.comm.id_ranges import IdRanges
from optplan.runtime.lookups.base import LocalShard, padded
from optplan.runtime.lookups.table_settings import TableSettings, settings_by_table
from optplan.runtime.routing.lookup_kinds import LookupKind, LookupKinds
from optplan.runtime.routing.named_outputs import NamedOutputs


class Stack(NamedTuple):
    """One matrix of the distinct rows that a rank asks for, table below table, from which it makes their outputs.

    Attributes:
        row_bounds: By the name of each table, the rows at which its holders part.
        outputs: Those of each table in turn, as indices into `Routing.outputs`.
    """

    dim: int
    is_sequence: bool
    weighted: bool
    is_mean: bool
    frozen: bool
    row_bounds: dict[str, tuple[int, ...]]
    outputs: list[int]


class ColumnBlock(NamedTuple):
    """A range of a table's columns, whose i-th holder has the rows from `row_bounds[i]` up to `row_bounds[i + 1]`.

    To a holder that sends distinct rows, `table` is a sequence table with one feature.
    """

    table: Table
    first_column: int
    width: int
    row_bounds: tuple[int, ...]
    cache_load_factor: float | None


class TbeFeatures(NamedTuple):
    """For each feature of each column block of the plan: the output that it makes, and its columns.

    `target` is that output too, or else the stack that distinct rows go into. Stacks are numbered on from the outputs.
    """

    target: Ints
    output: Ints
    first_column: Ints
    width: Ints
    padded_width: Ints
    is_sequence: Ints
    holders: Ints


@dataclass(eq=False)
class ShardGroup:
    """Column blocks whose vectors travel together: they agree in the first five fields.

    A holder is a rank with some of their rows, and a consumer is a rank whose batch it looks up. A consumer's vectors
    are the sum over the holders. `features` are indices into `Routing.tbe_features`, block after block.
    """

    module: str
    sharding_type: ShardingType
    exchange: Exchange
    kind: LookupKind
    holders: tuple[int, ...]
    blocks: list[ColumnBlock] = field(default_factory=list)
    features: list[int] = field(default_factory=list)

    @property
    def is_replicated(self) -> bool:
        """Whether this rank is the only holder and the only consumer."""
        return self.sharding_type is ShardingType.DATA_PARALLEL

    def shards_on(self, rank: int) -> Iterator[LocalShard]:
        index = self.holders.index(rank)
        for table, first_column, width, bounds, load_factor in self.blocks:
            rows = bounds[index + 1] - bounds[index]
            yield LocalShard(
                table, bounds[index], first_column, rows, width, load_factor, optimizer=self.kind.optimizer
            )


class Routing(NamedOutputs):
    """A plan as one rank sees it. All ranks list the shard groups, and number the TBEs' features, in the same order.

    Ranks are those of one replica.

    Attributes:
        key_ranges: For each table of raw ids, those of each holder. A load may move them, so that all ids fit.
        stacks: Where the distinct rows arrive.
        means: The outputs whose holders send sums that are yet to be divided by the lengths of their bags.
        consumers: The ranks in the order of a TBE's bags. This one is last, so that what it sends lies together.
        held: This rank's shard groups for each of its lookups.
        held_features: The features of this rank's TBEs, one TBE after the other. `features_per_lookup` counts them.
    """

    def __init__(self, plan: Plan, rank: int, per_table: Mapping[str, TableSettings] | None = None) -> None:
        self.plan, self.rank, self.world_size = plan, rank, plan.job.replica.world_size
        super().__init__(plan.job.tables)
        self.consumers = np.append(np.delete(np.arange(self.world_size), rank), rank)
        kinds, outputs_of = LookupKinds(plan.job), defaultdict(list)
        for index, output in enumerate(self.outputs):
            outputs_of[output.table.name].append(index)
        self.groups = self._groups(kinds, settings_by_table(per_table or {}, plan.job))
        blocks = [block for group in self.groups for block in group.blocks if block.table.is_raw]
        self.key_ranges = {block.table.name: IdRanges.of(block.row_bounds, is_raw=True) for block in blocks}
        if len({(block.table.name, block.row_bounds) for block in blocks}) > len(self.key_ranges):
            raise InvalidInput("all column shards of a table of raw ids must split its rows alike")
        self.stacks = self._stacks(outputs_of)
        self.tbe_features = self._number_features(outputs_of)
        stacked = {index for stack in self.stacks for index in stack.outputs}
        self.means = np.flatnonzero(
            [o.table.pooling is Pooling.MEAN and i not in stacked for i, o in enumerate(self.outputs)]
        )
        self.held: dict[LookupKind, list[ShardGroup]] = {}
        for group in self.groups:
            read = self.tbe_features.output[group.features]
            self.largest_batches[read] = self.largest_batches[read].clip(max=kinds.largest_batch(group.kind))
            if rank in group.holders:
                self.held.setdefault(group.kind, []).append(group)
        by_lookup = [[number for group in groups for number in group.features] for groups in self.held.values()]
        self.held_features = np.array([number for numbers in by_lookup for number in numbers], np.int64)
        self.features_per_lookup = np.array(list(map(len, by_lookup)), np.int64)
        self.has_padding = bool((self.tbe_features.width < self.tbe_features.padded_width).any())

    def id_ranges(self, table: str, row_bounds: tuple[int, ...]) -> IdRanges:
        return self.key_ranges.get(table) or IdRanges(row_bounds)

    def shards_of(self, kind: LookupKind) -> tuple[LocalShard, ...]:
        shards = tuple(shard for group in self.held[kind] for shard in group.shards_on(self.rank))
        if kind.kernel is not ComputeKernel.KEY_VALUE:
            return shards
        from optplan.runtime.lookups.cache import planned_scratch_rows

        placements = {shard.table.name: self.plan[shard.table.name] for shard in shards}
        scratch_rows = {
            (name, planned.offset): rows
            for name, sizes in planned_scratch_rows(self.plan.job, list(placements.values())).items()
            for planned, rows in zip(placements[name].shards, sizes, strict=True)
            if planned.rank == self.rank
        }
        return tuple(replace(s, scratch_rows=scratch_rows[s.table.name, (s.first_row, s.first_column)]) for s in shards)

    def _groups(self, kinds: LookupKinds, settings: Mapping[str, TableSettings]) -> list[ShardGroup]:
        groups: dict[tuple[object, ...], ShardGroup] = {}
        for placement in sorted(self.plan.placements, key=self._place_in_lookup):
            table = self.plan.job.table(placement.table)
            if placement.exchange is Exchange.DISTINCT_ROWS:
                kept: dict[str, Any] = {"dtype": table.dtype, "module": table.module, "ids": table.ids}
                table = Table(table.name, table.rows, table.dim, pooling=Pooling.NONE, **kept)
            is_replicated = placement.sharding_type is ShardingType.DATA_PARALLEL
            for holders, block in self._blocks(table, placement):
                everywhere = placement.shards.ranks.tolist() if is_replicated else list(holders)
                kind = kinds.assign(table, block.width, placement.compute_kernel, settings[table.name], everywhere)
                key = (table.module, placement.sharding_type, placement.exchange, kind, holders)
                (groups.get(key) or groups.setdefault(key, ShardGroup(*key))).blocks.append(block)
        return list(groups.values())

    def _stacks(self, outputs_of: Mapping[str, list[int]]) -> list[Stack]:
        """All blocks of a table's columns have the same row bounds."""
        stacks: dict[tuple[object, ...], Stack] = {}
        for group in self.groups:
            for block in group.blocks if group.exchange is Exchange.DISTINCT_ROWS else ():
                if block.first_column == 0:
                    table = self.plan.job.table(block.table.name)
                    key = (
                        table.dim,
                        table.is_sequence,
                        table.weighted,
                        table.pooling is Pooling.MEAN,
                        bool(group.kind.settings.frozen),
                    )
                    stack = stacks.setdefault(key, Stack(*key, {}, []))
                    stack.row_bounds[table.name] = block.row_bounds
                    stack.outputs.extend(outputs_of[table.name])
        return list(stacks.values())

    def _number_features(self, outputs_of: Mapping[str, list[int]]) -> TbeFeatures:
        stack_of = {name: i for i, stack in enumerate(self.stacks, len(self.outputs)) for name in stack.row_bounds}
        features: list[tuple[int, ...]] = []
        for group in self.groups:
            for table, first_column, width, *_ in group.blocks:
                columns = first_column, width, padded(width, table.dtype)
                for index in outputs_of[table.name][: len(table.feature_names)]:
                    group.features.append(len(features))
                    target = stack_of.get(table.name, index)
                    features.append((target, index, *columns, table.is_sequence, len(group.holders)))
        return TbeFeatures(*np.array(features).T)

    def _place_in_lookup(self, placement: Placement) -> int:
        """Dense tables of one width lie side by side, so that one operation updates them all."""
        return self.plan.job.table(placement.table).dim if placement.compute_kernel is ComputeKernel.DENSE else 0

    def _blocks(self, table: Table, placement: Placement) -> Iterator[tuple[tuple[int, ...], ColumnBlock]]:
        shards = placement.shards
        if placement.sharding_type is ShardingType.DATA_PARALLEL:
            shards = shards[self.rank : self.rank + 1]
        for block in shards.column_blocks():
            ranks, first_rows, columns, _, widths = block.T.tolist()
            yield (
                tuple(ranks),
                ColumnBlock(table, columns[0], widths[0], (*first_rows, table.rows), placement.cache_load_factor),
            )
