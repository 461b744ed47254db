"""Shards as parallel arrays, which is what the time and memory formulas read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from optplan.models.common.arrays import Columns, Flags, Floats, Ints
from optplan.models.common.enums import ComputeKernel, Exchange, Optimizer, ShardingType
from optplan.models.inputs.job import Job, table_ids
from optplan.models.sharding.exchanges import is_compact, may_ask_any_holder
from optplan.models.sharding.placement import Placement
from optplan.models.sharding.splits import is_uneven, pod_shards, span_of
from optplan.models.step.perf_models import COMPONENTS, ShardTimes

SHARDING_TYPES = tuple(ShardingType)
KERNELS = tuple(ComputeKernel)
EXCHANGES = tuple(Exchange)
OPTIMIZERS = tuple(Optimizer)
ID_BYTES = 8


@dataclass(frozen=True)
class TableColumns(Columns):
    """What the formulas need of each table. `ids`, `outputs`, `bags` and `distinct` count one rank's batch."""

    module: Ints
    rows: Ints
    dim: Ints
    element_bytes: Floats
    width_multiple: Ints
    pooled: Flags
    weighted: Flags
    ids: Floats
    outputs: Floats
    bags: Floats
    features: Ints
    optimizer: Ints  # indexes `OPTIMIZERS`
    compact: Flags
    distinct: Floats
    may_ask_any_holder: Flags
    must_ask: Flags  # its constraints allow only distinct rows
    raw: Flags
    padded_bags: Floats  # a TBE pads each feature to the largest batch among its tables

    @classmethod
    def of(cls, job: Job) -> "TableColumns":
        module_index = {module: index for index, module in enumerate(sorted({table.module for table in job.tables}))}
        rows = []
        for table, distinct in zip(job.tables, job.distinct_ids.tolist(), strict=True):
            sizes = table.feature_batch_sizes(job.batch_size)
            features = list(zip(table.pooling_factors, table.num_poolings, sizes, strict=True))
            ids = table_ids(table, job.batch_size)
            filled_bags = sum(min(1.0, length) * bags * size for length, bags, size in features)
            shape = table.rows, table.dim, table.dtype.bits / 8, table.dtype.width_multiple
            traffic = ids, ids if table.is_sequence else filled_bags, sum(bags * size for _, bags, size in features)
            must_ask = job.constraints_of(table.name).exchanges == (Exchange.DISTINCT_ROWS,)
            asking = is_compact(job, table), distinct, may_ask_any_holder(job, table), must_ask
            rest = len(features), OPTIMIZERS.index(job.optimizer_of(table)), *asking, table.is_raw
            rows.append((module_index[table.module], *shape, not table.is_sequence, table.weighted, *traffic, *rest))
        columns = [*map(np.array, zip(*rows, strict=True)), _padded_bags(job)]
        return cls(*columns)


def _padded_bags(job: Job) -> Floats:
    """Pooled tables whose largest batches are within an octave may share a TBE."""
    most = np.array([max(np.multiply(t.feature_batch_sizes(job.batch_size), t.num_poolings)) for t in job.tables])
    most *= [not table.is_sequence for table in job.tables]
    _, octave = np.unique(np.round(np.log2(np.maximum(most, 1) / job.batch_size)), return_inverse=True)
    largest = np.zeros(len(most))
    np.maximum.at(largest, octave, most)
    return largest[octave] * [len(table.feature_names) for table in job.tables]


@dataclass(frozen=True)
class ShardColumns(Columns):
    """Any shards of a job. The first three index `job.tables`, `SHARDING_TYPES` and `KERNELS`."""

    table: Ints
    sharding_type: Ints
    kernel: Ints
    first_row: Ints
    rows: Ints
    width: Ints
    cache_load_factor: Floats
    uneven: Flags  # part of a row split other than TorchRec's
    exchange: Ints  # indexes `EXCHANGES`
    pod_shards: Ints  # of a row split: the fewest shards that it has in any pod where it has some


@dataclass(frozen=True)
class ShardBatch:
    """Shards of one module, sharding type, kernel, exchange and optimizer, all pooled or all not.

    `tables` has each one's table. A shard that sends distinct rows neither pools nor weights them, so here its table
    is a sequence table. `own_tables` has them as their consumers see them.
    """

    job: Job
    module: str
    sharding_type: ShardingType
    kernel: ComputeKernel
    exchange: Exchange
    shards: ShardColumns
    tables: TableColumns
    own_tables: TableColumns

    @property
    def collective(self) -> tuple[str, ShardingType]:
        """Tables of one module and sharding type send their outputs together."""
        return self.module, self.sharding_type

    @property
    def optimizer(self) -> Optimizer:
        return OPTIMIZERS[self.tables.optimizer[0]]

    def times(self, shape: int | tuple[int, ...] | None = None, **milliseconds: Floats | float) -> ShardTimes:
        """These components of each shard's time, or of an array of another `shape`. The others are zero."""
        zeros = np.zeros(shape or len(self.shards.rows))
        return ShardTimes(*self.collective, *(zeros + milliseconds.get(component, 0) for component in COMPONENTS))

    @property
    def senders(self) -> int:
        """The ranks whose batches a shard serves."""
        return 1 if self.sharding_type is ShardingType.DATA_PARALLEL else self.job.replica.world_size

    @cached_property
    def ids(self) -> Floats:
        """The ids that each shard looks up in a step."""
        return self.requested if self.exchange is Exchange.OUTPUTS else self.distinct_rows(1) * self.senders

    def distinct_rows(self, batches: int) -> Floats:
        """The rows of each shard that this many ranks' batches use: as profiled, or else as if ids were uniform."""
        shards, traffic = self.shards, self.job.traffic_of(batches)
        ids, rows = self.requested * (batches / self.senders), np.maximum(shards.rows, 1)
        uniform: Floats = -np.expm1(-ids / rows) * shards.rows
        if traffic is None:
            return uniform
        profiled = np.minimum(traffic.distinct_rows(shards.table, shards.first_row, shards.rows), ids)
        return np.where(traffic.has_curves[shards.table], profiled, uniform)

    @cached_property
    def requested(self) -> Floats:
        """The ids of a step that fall in each shard, repeats included."""
        if not self.sharding_type.splits_rows:
            return self.tables.ids * self.senders
        # Like TorchRec, an even split gives every shard the same share, even an empty one.
        even = self.tables.ids / span_of(self.sharding_type, self.job.replica)
        shards, traffic = self.shards, self.job.traffic
        ids = np.where(shards.uneven, self.tables.ids * shards.rows / self.tables.rows, even)
        if traffic is not None:
            measured = self.tables.ids * traffic.id_share(shards.table, shards.first_row, shards.rows)
            ids = np.where(traffic.has_shares[shards.table], measured, ids)
        return ids * self.senders

    @property
    def vectors(self) -> Floats:
        """The vectors that each shard writes in a step: one for each bag, or for each id of a sequence table."""
        return np.where(self.tables.pooled, self.tables.bags * self.senders, self.ids)

    @property
    def sends_sums(self) -> bool:
        """Whether the shards' outputs are partial sums, which are added up on the way."""
        return self.sharding_type.splits_rows and bool(self.tables.pooled[0])

    @cached_property
    def padded_width(self) -> Floats:
        return np.ceil(self.shards.width / self.tables.width_multiple) * self.tables.width_multiple


def batches(job: Job, shards: ShardColumns, tables: TableColumns | None = None) -> Iterator[tuple[Ints, ShardBatch]]:
    """Splits shards into batches, each with the positions that its shards had. A compact table asks for rows."""
    tables = tables or TableColumns.of(job)
    asks = tables.compact[shards.table] & (shards.sharding_type != SHARDING_TYPES.index(ShardingType.DATA_PARALLEL))
    shards = replace(shards, exchange=np.where(asks, EXCHANGES.index(Exchange.DISTINCT_ROWS), shards.exchange))
    key = (tables.module[shards.table] * len(SHARDING_TYPES) + shards.sharding_type) * len(KERNELS) + shards.kernel
    key = (2 * key + tables.pooled[shards.table]) * len(EXCHANGES) + shards.exchange
    key = key * len(OPTIMIZERS) + tables.optimizer[shards.table]
    order = np.argsort(key, kind="stable")
    for index in np.split(order, np.flatnonzero(np.diff(key[order])) + 1):
        some = shards.take(index)
        names = job.tables[some.table[0]].module, SHARDING_TYPES[some.sharding_type[0]], KERNELS[some.kernel[0]]
        exchange = EXCHANGES[some.exchange[0]]
        held = own = tables.take(some.table)
        if exchange is Exchange.DISTINCT_ROWS:
            held = replace(own, pooled=own.pooled & False, weighted=own.weighted & False, bags=0 * own.bags)
        yield index, ShardBatch(job, *names, exchange, some, held, own)


def shard_columns(job: Job, placements: Sequence[Placement]) -> tuple[Ints, ShardColumns]:
    """Every shard of these placements in order, and its rank."""
    ranks, _, shards = shard_runs(job, placements, np.ones(len(job.tables), bool))
    return ranks, shards


def shard_runs(job: Job, placements: Sequence[Placement], apart: Flags) -> tuple[Ints, Ints, ShardColumns]:
    """A run is a table's shards of one size on consecutive ranks, which need to be priced only once.

    Returns each run's first rank, its length and its first shard. Tables that are marked `apart` have runs of one.
    """
    owner = np.repeat(np.arange(len(placements)), [len(placement.shards) for placement in placements])
    table = np.array([job.table_index[p.table] for p in placements])
    ranks, first_row, _, rows, width = np.concatenate([placement.shards.array for placement in placements]).T
    continues = (np.diff(owner) == 0) & (np.diff(ranks) == 1) & (np.diff(rows) == 0) & (np.diff(width) == 0)
    first = np.flatnonzero(np.append(True, ~continues | apart[table][owner[1:]]))
    owner = owner[first]
    shards = ShardColumns(
        table=table[owner],
        sharding_type=np.array([SHARDING_TYPES.index(p.sharding_type) for p in placements])[owner],
        kernel=np.array([KERNELS.index(p.compute_kernel) for p in placements])[owner],
        first_row=first_row[first],
        rows=rows[first],
        width=width[first],
        cache_load_factor=np.array([p.cache_load_factor or 0.0 for p in placements])[owner],
        uneven=np.array([is_uneven(job, p) for p in placements])[owner],
        exchange=np.array([EXCHANGES.index(p.exchange) for p in placements])[owner],
        pod_shards=np.array([pod_shards(job.replica, p.sharding_type, p.shards.ranks) for p in placements])[owner],
    )
    return ranks[first], np.diff(first, append=len(ranks)), shards
