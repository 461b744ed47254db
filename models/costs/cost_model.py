"""What the planner asks of a cost model."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping
from functools import cached_property
from typing import Self

import numpy as np

from optplan.models.common.arrays import Flags
from optplan.models.costs.memory import ShardMemory, shard_memory
from optplan.models.costs.shard_batch import ShardBatch, TableColumns
from optplan.models.costs.wire import FP32_BYTES
from optplan.models.inputs.job import Job
from optplan.models.sharding.candidates import Split, splits_of_tables
from optplan.models.sharding.placement import Placement
from optplan.models.sharding.present import present_splits
from optplan.models.step.perf_models import BUILT_IN, ShardTimes

Setup = tuple[str, ...]
"""Names something that every rank pays for once if any table needs it, such as a collective."""


class CostModel(ABC):
    """Says what the shards of one job cost. Only `shard_times` has no default.

    A shard's cost must depend on that shard alone. That keeps the problem linear, so that every solver can optimise
    any cost model, and the bound is a proof for it.
    """

    tries_distinct_rows = False  # for profiled tables whose constraints name no exchange
    has_other_kernels = False  # whether our kernels' names stand for TorchRec's, which follow rules of their own
    _more_splits: Mapping[int, tuple[Split, ...]] = {}

    def __init__(self, job: Job) -> None:
        self.job = job

    @abstractmethod
    def shard_times(self, batch: ShardBatch) -> ShardTimes:
        """The time that each shard costs the rank that holds it."""

    def shared_times(self, batch: ShardBatch) -> ShardTimes | None:
        """The time that each shard costs every rank, wherever it is."""
        return None

    def fixed_times(self, batch: ShardBatch) -> Mapping[Setup, ShardTimes]:
        """The setups that these shards need, each with its time. A setup has one time, whoever needs it."""
        return {batch.collective: batch.times(shape=1)}

    def memory(self, batch: ShardBatch) -> ShardMemory:
        """A kernel writes its outputs in FP32, however narrow they are on the wire."""
        return shard_memory(batch, batch.vectors * batch.padded_width * FP32_BYTES)

    def splits(self) -> list[tuple[Split, ...]]:
        """The candidates of each table."""
        splits = splits_of_tables(self.job, self.types_absorb, self.tries_distinct_rows)
        for index, more in self._more_splits.items():
            splits[index] += more
        return splits

    def offering_shards(self, placements: Iterable[Placement]) -> Self:
        """The same model, with more candidates where a table needs them to keep these shards, grown if it has grown."""
        if not (more := present_splits(self.job, self.splits(), placements)):
            return self
        model = copy.copy(self)
        model._more_splits = dict(self._more_splits) | {
            i: self._more_splits.get(i, ()) + each for i, each in more.items()
        }
        return model

    def with_replicas(self, count: int) -> Self:
        """The same model for this number of replicas, where the job leaves that open."""
        model = copy.copy(self)
        model.job = self.job.but(replica_count=count)
        return model

    def table_key(self, index: int) -> Hashable:
        """A key that is equal for two tables only if they have the same candidates, at the same costs."""
        table = self.job.tables[index]
        traffic = table.pooling_factors, table.num_poolings, table.batch_sizes, table.pooling, table.weighted
        profile = self.job.profile_of(table.name)
        skew = profile and (profile.miss_curves, profile.row_edges, profile.id_shares)
        choices = self.job.constraints_of(table.name), self._more_splits.get(index)
        storage = table.rows, table.dim, table.dtype, self.job.optimizer_of(table)
        return storage, table.module, table.compact, traffic, skew, choices

    @property
    def types_absorb(self) -> bool:
        """Whether `ABSORBED_BY` holds. A user's perf model may treat sharding types in any way."""
        return type(self.job.perf_model) in BUILT_IN.values()

    @cached_property
    def rows_matter(self) -> Flags:
        """For each table, whether two of its shards can differ in cost although they are equal in size."""
        traffic = self.job.traffic
        return np.zeros(len(self.job.tables), bool) if traffic is None else traffic.is_skewed

    @cached_property
    def table_columns(self) -> TableColumns:
        return TableColumns.of(self.job)
