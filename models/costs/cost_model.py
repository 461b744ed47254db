"""What the planner asks of a cost model."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import cache, cached_property, partial
from typing import Protocol, Self

import numpy as np

from optplan.models.common.arrays import Flags, Ints
from optplan.models.common.enums import Memory
from optplan.models.costs.balanced_rows import balanced_splits, skewed_tables
from optplan.models.costs.memory import ShardMemory
from optplan.models.costs.runtimes import Setup, runtime_of
from optplan.models.costs.shard_batch import ShardBatch, TableColumns
from optplan.models.inputs.job import Job
from optplan.models.inputs.table import Table
from optplan.models.sharding.candidates import splits_of_tables
from optplan.models.sharding.placement import Placement
from optplan.models.sharding.present import present_splits
from optplan.models.sharding.splits import Split
from optplan.models.step.perf_models import BUILT_IN, ShardTimes

__all__ = ["CostModel", "Narrowing", "Setup"]


class Narrowing(Protocol):
    """A rule that takes candidates from some tables."""

    def key(self, job: Job, table: Table) -> Hashable:
        """All that the rule reads of a table but its width. It is false for a table that the rule leaves alone."""

    def narrow(self, job: Job, table: Table, splits: tuple[Split, ...]) -> tuple[Split, ...]: ...

    def rules_out(self, job: Job, placement: Placement, left: Callable[[], tuple[Split, ...]]) -> bool:
        """Whether a placement that need be no candidate goes against the rule. `left` gives its table's candidates."""


class CostModel(ABC):
    """Says what the shards of one job cost. Only `shard_times` has no default.

    A shard's cost must depend on that shard alone. That keeps the problem linear, so that every solver can optimise
    any cost model, and the bound is a proof for it.
    """

    tries_distinct_rows = False  # for tables whose constraints name no exchange
    merges_collectives = False  # whether all modules and sharding types share their phases
    is_torchrecs = False  # whether its figures are TorchRec's own, which count little memory and may offload freely
    has_other_kernels = False  # whether our kernels' names stand for TorchRec's, which follow rules of their own
    narrowings: tuple[Narrowing, ...] = ()
    _more_splits: Mapping[int, tuple[Split, ...]] = {}

    def __init__(self, job: Job) -> None:
        self.job = job
        self._balanced: dict[Hashable, tuple[Split, ...]] = {}  # its copies share this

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
        return runtime_of(self.job).memory(batch)

    def common_bytes(self) -> int:
        """What every rank needs of its fast memory under any plan, for the outputs of its own batch."""
        return 0 if self.is_torchrecs else int(runtime_of(self.job).common_bytes(self.job, self.table_columns))

    def room(self, memory: Memory) -> Ints:
        """The bytes that are left for shards on each rank of a replica. They are negative where nothing can fit."""
        common = self.common_bytes() if memory is self.job.replica.fast_memory else 0
        return self.job.replica_capacity(memory) - common

    def offered_splits(self) -> list[tuple[Split, ...]]:
        """All the splits that the model prices for each table."""
        splits = splits_of_tables(self.job, self.types_absorb, self.tries_distinct_rows)
        for index in skewed_tables(self.job, self.table_columns):
            if (key := (self.table_key(index), self.job.replica_count)) not in self._balanced:
                self._balanced[key] = balanced_splits(self, index, splits[index])
            splits[index] += self._balanced[key]
        return splits

    def splits(self) -> list[tuple[Split, ...]]:
        """The candidates of each table."""
        splits = self.offered_splits()
        for index, more in self._more_splits.items():
            splits[index] += more
        for rule in self.narrowings:
            splits = _narrowed(self.job, splits, rule)
        return splits

    def narrowed(self, *rules: Narrowing) -> Self:
        """The same model, with only the candidates that these rules leave, one after the other."""
        model = copy.copy(self)
        model.narrowings = (*self.narrowings, *rules)
        return model

    def allows(self, placements: Iterable[Placement]) -> bool:
        """Whether legal placements keep to the rules that have narrowed the candidates."""
        splits = cache(self.splits)

        def left(placement: Placement) -> tuple[Split, ...]:
            return splits()[self.job.table_index[placement.table]]

        return not any(rule.rules_out(self.job, p, partial(left, p)) for p in placements for rule in self.narrowings)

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
        return self.but(replica_count=count)

    def but(self, **changes: object) -> Self:
        """The same model for a job with other values, which are not checked."""
        model = copy.copy(self)
        model.job = self.job.but(**changes)
        return model

    def table_key(self, index: int) -> Hashable:
        """A key that is equal for two tables only if they have the same candidates, at the same costs."""
        table = self.job.tables[index]
        traffic = table.pooling_factors, table.num_poolings, table.batch_sizes, table.pooling, table.weighted
        profile = self.job.profile_of(table.name)
        skew = profile and (profile.miss_curves, profile.row_edges, profile.id_shares)
        choices = self.job.constraints_of(table.name), self._more_splits.get(index)
        rules = tuple(rule.key(self.job, table) for rule in self.narrowings)
        storage = table.rows, table.dim, table.dtype, table.ids, self.job.optimizer_of(table)
        return storage, table.module, table.compact, traffic, skew, choices, rules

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


def _narrowed(job: Job, splits: list[tuple[Split, ...]], rule: Narrowing) -> list[tuple[Split, ...]]:
    """Tables that shared one tuple still do, if the rule treats them alike."""
    known: dict[Hashable, tuple[Split, ...]] = {}
    keys = [(id(offered), rule.key(job, table)) for table, offered in zip(job.tables, splits, strict=True)]
    for table, offered, key in zip(job.tables, splits, keys, strict=True):
        if key not in known:
            known[key] = rule.narrow(job, table, offered) if key[1] else offered
    return [known[key] for key in keys]
