"""Shards as parallel arrays, which is what the time and memory formulas read."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from optplan.models.common.arrays import Columns, Flags, Floats, Ints
from optplan.models.common.enums import ComputeKernel, ShardingType
from optplan.models.inputs.job import Job, table_ids
from optplan.models.sharding.splits import span_of

SHARDING_TYPES = tuple(ShardingType)
KERNELS = tuple(ComputeKernel)
ID_BYTES = 8


@dataclass(frozen=True)
class TableColumns(Columns):
    """What the formulas need of each table. `ids` and `outputs` count what one rank's batch asks for in a step."""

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

    @classmethod
    def of(cls, job: Job, modules: list[str]) -> "TableColumns":
        module_index = {module: index for index, module in enumerate(modules)}
        records = []
        for table in job.tables:
            sizes = table.feature_batch_sizes(job.batch_size)
            features = list(zip(table.pooling_factors, table.num_poolings, sizes, strict=True))
            ids = table_ids(table, job.batch_size)
            filled_bags = sum(min(1.0, length) * bags * size for length, bags, size in features)
            shape = table.rows, table.dim, table.dtype.bits / 8, table.dtype.width_multiple
            traffic = ids, ids if table.is_sequence else filled_bags, sum(bags * size for _, bags, size in features)
            records.append(
                (module_index[table.module], *shape, not table.is_sequence, table.weighted, *traffic, len(features))
            )
        return cls(*map(np.array, zip(*records, strict=True)))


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


@dataclass(frozen=True)
class ShardBatch:
    """Shards of one module, sharding type and kernel. `tables` has each shard's table, in the order of `shards`."""

    job: Job
    module: str
    sharding_type: ShardingType
    kernel: ComputeKernel
    shards: ShardColumns
    tables: TableColumns

    @property
    def senders(self) -> int:
        """The ranks whose batches a shard serves."""
        return 1 if self.sharding_type is ShardingType.DATA_PARALLEL else self.job.topology.world_size

    @cached_property
    def ids(self) -> Floats:
        """The ids that each shard looks up in a step."""
        if not self.sharding_type.splits_rows:
            return self.tables.ids * self.senders
        # Like TorchRec, an even split gives every shard the same share, even an empty one.
        even = self.tables.ids / span_of(self.sharding_type, self.job.topology)
        shards, traffic = self.shards, self.job.traffic
        ids = np.where(shards.uneven, self.tables.ids * shards.rows / self.tables.rows, even)
        if traffic is not None:
            measured = self.tables.ids * traffic.id_share(shards.table, shards.first_row, shards.rows)
            ids = np.where(traffic.has_shares[shards.table], measured, ids)
        return ids * self.senders

    @property
    def outputs(self) -> Floats:
        """The vectors that each shard writes in a step."""
        return np.where(self.tables.pooled, self.tables.outputs * self.senders, self.ids)

    @property
    def output_element_bytes(self) -> Floats:
        """Outputs travel in the table's own type, as in TorchRec, whose quantised tensors are all of bytes."""
        return np.maximum(self.tables.element_bytes, 1.0)


def batches(job: Job, shards: ShardColumns) -> Iterator[tuple[Ints, ShardBatch]]:
    """Splits shards into batches, each with the positions that its shards had."""
    modules = sorted({table.module for table in job.tables})
    tables = TableColumns.of(job, modules)
    key = (tables.module[shards.table] * len(SHARDING_TYPES) + shards.sharding_type) * len(KERNELS) + shards.kernel
    order = np.argsort(key, kind="stable")
    for index in np.split(order, np.flatnonzero(np.diff(key[order])) + 1):
        some = shards.take(index)
        names = modules[tables.module[some.table[0]]], SHARDING_TYPES[some.sharding_type[0]], KERNELS[some.kernel[0]]
        yield index, ShardBatch(job, *names, some, tables.take(some.table))
