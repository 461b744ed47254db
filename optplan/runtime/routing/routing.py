"""Who sends what to whom, worked out once from the plan."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from optplan.models.common.enums import ComputeKernel, DataType, Optimizer, ShardingType
from optplan.models.common.errors import InvalidInput
from optplan.models.inputs.job import Job
from optplan.models.inputs.table import Table
from optplan.models.sharding.placement import Placement
from optplan.plan import Plan
from optplan.runtime.lookups.base import LocalShard, padded
from optplan.runtime.lookups.dense import is_large


class LookupKind(NamedTuple):
    """Shards share a TBE if they agree in all of these fields. A field that does not matter to them is `None`."""

    kernel: ComputeKernel
    is_sequence: bool
    weighted: bool
    dtype: DataType | None
    padded_width: int | None
    unpadded_part: float | None
    module: str | None
    large_table: str | None
    batch_octave: int | None


class Output(NamedTuple):
    """An output is the vectors of one feature from one table. `feature` is an index into `Routing.features`."""

    key: str
    table: Table
    feature: int


class ColumnBlock(NamedTuple):
    """A range of a table's columns, whose i-th holder has the rows from `row_bounds[i]` up to `row_bounds[i + 1]`."""

    table: Table
    first_column: int
    width: int
    row_bounds: tuple[int, ...]
    cache_load_factor: float | None


class TbeFeature(NamedTuple):
    """One feature that reads one column block. `block` counts its table's column blocks from the left."""

    output: int
    block: int
    feature: int
    width: int
    padded_width: int
    row_bounds: tuple[int, ...]


@dataclass(eq=False)
class ShardGroup:
    """Column blocks whose vectors travel together: they have one module, sharding type, kind of TBE and holders.

    A holder is a rank with some of their rows, and a consumer is a rank whose batch it looks up. A consumer's vectors
    are the sum over the holders. `pod` is set where that sum is taken within a host before it crosses to another.
    """

    module: str
    sharding_type: ShardingType
    kind: LookupKind
    holders: tuple[int, ...]
    consumers: range
    pod: range | None
    blocks: list[ColumnBlock] = field(default_factory=list)
    features: list[TbeFeature] = field(default_factory=list)

    @cached_property
    def sources(self) -> np.ndarray:
        return np.array([feature.feature for feature in self.features])

    @cached_property
    def widths(self) -> list[int]:
        return [feature.padded_width for feature in self.features]

    @property
    def splits_rows(self) -> bool:
        return len(self.holders) > 1

    def relay(self, consumer: int) -> int:
        """The rank that sums this consumer's vectors."""
        return consumer if self.pod is None else self.pod[consumer % len(self.pod)]

    def shards_on(self, rank: int) -> Iterator[LocalShard]:
        index = self.holders.index(rank)
        for table, first_column, width, bounds, load_factor in self.blocks:
            yield LocalShard(table, bounds[index], first_column, bounds[index + 1] - bounds[index], width, load_factor)


class Routing:
    """A plan as one rank sees it. All ranks list the shard groups in the same order.

    Attributes:
        held: This rank's shard groups for each of its lookups, in the order of that TBE's features.
        phases: The shard groups of each exchange.
        block_widths: The widths of each output's column blocks.
    """

    def __init__(self, plan: Plan, rank: int) -> None:
        self.plan, self.rank, self.world_size = plan, rank, plan.job.topology.world_size
        self.features, self.outputs = _outputs(plan.job.tables)
        if len({output.key for output in self.outputs}) < len(self.outputs):
            raise InvalidInput("two outputs would have the same name, of the form feature@table; rename a feature")
        self.block_widths: list[list[int]] = [[] for _ in self.outputs]
        self.groups = self._groups()
        self.held: dict[LookupKind, list[ShardGroup]] = {}
        self.phases: dict[tuple[str, ShardingType], list[ShardGroup]] = {}
        for group in self.groups:
            self.phases.setdefault((group.module, group.sharding_type), []).append(group)
            if rank in group.holders:
                self.held.setdefault(group.kind, []).append(group)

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

    def _groups(self) -> list[ShardGroup]:
        outputs_of = defaultdict(list)
        for index, output in enumerate(self.outputs):
            outputs_of[output.table.name].append(index)
        groups: dict[tuple[object, ...], ShardGroup] = {}
        for placement in sorted(self.plan.placements, key=self._place_in_lookup):
            table = self.plan.job.table(placement.table)
            for number, (holders, block) in enumerate(self._blocks(table, placement)):
                kind = _lookup_kind(self.plan.job, placement.compute_kernel, block)
                key = (table.module, placement.sharding_type, kind, holders)
                if key not in groups:
                    groups[key] = ShardGroup(*key, *self._reach(placement.sharding_type, holders))
                groups[key].blocks.append(block)
                for index in outputs_of[table.name]:
                    feature, widths = self.outputs[index].feature, (block.width, padded(block.width, table.dtype))
                    groups[key].features.append(TbeFeature(index, number, feature, *widths, block.row_bounds))
                    self.block_widths[index].append(block.width)
        return list(groups.values())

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

    def _reach(self, sharding_type: ShardingType, holders: tuple[int, ...]) -> tuple[range, range | None]:
        if sharding_type is ShardingType.DATA_PARALLEL:
            return range(self.rank, self.rank + 1), None
        size = self.plan.job.topology.ranks_per_pod
        first = holders[0] // size * size
        in_two_levels = sharding_type.fills_host and len(holders) > 1
        return range(self.world_size), range(first, first + size) if in_two_levels else None


def _outputs(tables: tuple[Table, ...]) -> tuple[list[str], list[Output]]:
    """A feature that several tables read has an output for each, named as TorchRec names them."""
    readers: dict[str, int] = defaultdict(int)
    for table in tables:
        for name in table.feature_names:
            readers[name] += 1
    index = {name: place for place, name in enumerate(readers)}
    return list(readers), [
        Output(name if readers[name] == 1 else f"{name}@{table.name}", table, index[name])
        for table in tables
        for name in table.feature_names
    ]


def _lookup_kind(job: Job, kernel: ComputeKernel, block: ColumnBlock) -> LookupKind:
    table, padded_width = block.table, padded(block.width, block.table.dtype)
    is_fused = kernel not in (ComputeKernel.DENSE, ComputeKernel.QUANT)
    return LookupKind(
        kernel=kernel,
        is_sequence=table.is_sequence,
        weighted=table.weighted,
        dtype=None if kernel is ComputeKernel.QUANT and not table.is_sequence else table.dtype,
        padded_width=padded_width if table.is_sequence or kernel.is_cached else None,
        unpadded_part=block.width / padded_width if is_fused and job.optimizer is Optimizer.ROWWISE_ADAGRAD else None,
        module=table.module if kernel is ComputeKernel.DENSE else None,
        large_table=table.name if kernel is ComputeKernel.DENSE and is_large(table) else None,
        batch_octave=None if table.is_sequence else _batch_octave(table, job.batch_size),
    )


def _batch_octave(table: Table, batch_size: int) -> int:
    """A TBE pads every feature to its largest batch, so tables that declare very different ones are kept apart."""
    bags = max(size * n for size, n in zip(table.feature_batch_sizes(batch_size), table.num_poolings, strict=True))
    return round(math.log2(max(bags, 1) / batch_size))
