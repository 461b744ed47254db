"""Everything that a plan depends on, checked and in canonical order."""

import copy
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Annotated, Any

import numpy as np

from optplan.models.common.arrays import Floats, Ints
from optplan.models.common.checked import Checked
from optplan.models.common.enums import Memory, Optimizer, Runtime, Wire
from optplan.models.common.errors import InvalidInput
from optplan.models.common.limits import DEFAULT_GAP_LIMIT, MAX_RANKS, MAX_TABLES
from optplan.models.common.text_files import FilePath
from optplan.models.common.units import Amount, parse_bytes
from optplan.models.common.validation import freeze, instance, listed, mapping, number, suggestion, whole_number
from optplan.models.inputs.constraints import UNCONSTRAINED, Constraints
from optplan.models.inputs.profile import Profile, TableProfile
from optplan.models.inputs.table import BatchSize, Table
from optplan.models.inputs.topology import Topology
from optplan.models.inputs.traffic import Traffic
from optplan.models.step.perf_models import PerfModel, as_perf_model

DEFAULT_BATCH_SIZE = 512
DEFAULT_OPTIMIZER = Optimizer.ROWWISE_ADAGRAD


def _replicas(field: str, value: object) -> int | str:
    return "auto" if value == "auto" else whole_number(f'{field}, unless it is "auto",', value, 1, MAX_RANKS)


@dataclass(frozen=True, init=False, eq=False)
class Job(Checked):
    """The inputs of one planning run.

    `tables` are sorted by name, so that nothing depends on the order they came in. `constraints` has its globs
    resolved: it maps the name of each constrained table to all that applies to it. `profile` is cut down to these
    tables, and its pooling factors have replaced theirs.
    """

    topology: Topology
    tables: tuple[Table, ...]
    batch_size: BatchSize
    optimizer: Optimizer
    constraints: Mapping[str, Constraints]
    inference: bool
    perf_model: PerfModel
    profile: Profile | None
    cost_model: str | None
    pipelined: bool
    dense_ms: Annotated[float, number, 0, 1e9]
    wire: Wire | None
    replicas: Annotated[Any, _replicas]
    sync_every: Annotated[int, whole_number, 1, 10**9]
    balance_memory: bool
    runtime: Runtime
    exact_training: bool
    dense_bytes: Annotated[int, parse_bytes]
    features_by_name: bool
    gap_limit: Annotated[float, number, 0, 1000]

    def __init__(
        self,
        topology: Topology,
        tables: Iterable[Table],
        *,
        batch_size: int = DEFAULT_BATCH_SIZE,
        optimizer: Optimizer | str = DEFAULT_OPTIMIZER,
        constraints: Mapping[str, Constraints] | None = None,
        inference: bool = False,
        perf_model: PerfModel | str | None = None,
        profile: Profile | FilePath | None = None,
        cost_model: str | None = None,
        pipelined: bool = False,
        dense_ms: float = 0.0,
        wire: Wire | str | None = None,
        replicas: int | str = 1,
        sync_every: int = 1,
        balance_memory: bool = False,
        runtime: Runtime | str = Runtime.OPTPLAN,
        exact_training: bool = True,
        dense_bytes: Amount = 0,
        features_by_name: bool = False,
        gap_limit: float = DEFAULT_GAP_LIMIT,
    ) -> None:
        if isinstance(profile, str | os.PathLike):
            profile = Profile.load(profile)
        elif not isinstance(profile, Profile | None):
            raise InvalidInput(f"profile must be a Profile or the path of one, not {type(profile).__name__}")
        constraints = {} if constraints is None else constraints
        self._set(locals(), tables=sorted_tables(tables), constraints={}, perf_model=as_perf_model(perf_model))
        self.topology.replica(self.replica_count)  # refuses a number that does not divide the cluster
        if profile is not None:
            self._apply(profile)
        freeze(self, constraints=self._resolve(mapping("constraints", constraints)))
        for table in self.tables:
            if table.dtype.is_integer and not inference:
                raise InvalidInput(f"table {table.name!r}: dtype {table.dtype} cannot train; it needs inference=True")

    @cached_property
    def table_index(self) -> dict[str, int]:
        return {table.name: index for index, table in enumerate(self.tables)}

    @cached_property
    def replica_count(self) -> int:
        """The number of replicas. For "auto" it is one, until planning gives a copy of the job another."""
        return 1 if self.replicas == "auto" else self.replicas

    @cached_property
    def replica(self) -> Topology:
        """The ranks that one copy of the tables is sharded over. Without replicas, that is the whole topology."""
        return self.topology.replica(self.replica_count)

    def replica_counts(self) -> list[int]:
        """Every number of replicas that the topology and the `ranks` constraints allow."""
        last_rank = max((each.ranks[-1] for each in self.constraints.values() if each.ranks), default=0)
        counts = []
        for count in range(1, self.topology.world_size // (last_rank + 1) + 1):
            with suppress(InvalidInput):
                self.topology.replica(count)
                counts.append(count)
        return counts

    def capacity(self, memory: Memory) -> Ints:
        """The bytes that the tables and their buffers may take on each rank of the cluster."""
        dense_bytes = self.dense_bytes if memory is self.topology.fast_memory else 0
        return np.maximum(self.topology.capacity(memory) - dense_bytes, 0)

    def replica_capacity(self, memory: Memory) -> Ints:
        """The same for each rank of a replica, which has the least that its copies have."""
        return self.capacity(memory).reshape(self.replica_count, -1).min(axis=0)

    @cached_property
    def ids_and_rows(self) -> Floats:
        """Two rows: each table's ids in one rank's batch, and its rows."""
        return np.array([(table_ids(table, self.batch_size), table.rows) for table in self.tables]).T

    @cached_property
    def distinct_ids(self) -> Floats:
        """Of each table, in one rank's batch: as profiled, or else as if ids were uniform, which gives the most."""
        ids, rows = self.ids_and_rows
        uniform: Floats = -rows * np.expm1(-ids / rows)
        if (traffic := self.traffic_of(1)) is None:
            return uniform
        every = np.arange(len(rows))
        profiled = traffic.distinct_rows(every, 0 * every, rows.astype(np.int64))
        return np.where(traffic.has_curves, np.minimum(profiled, ids), uniform)

    @property
    def traffic(self) -> Traffic | None:
        return self.traffic_of(self.replica.world_size)

    def traffic_of(self, batches: int) -> Traffic | None:
        """The profile as arrays, for a step of this many ranks' batches."""
        if self.profile is not None and batches not in self._traffic:
            ids = [table_ids(table, self.batch_size) * batches for table in self.tables]
            self._traffic[batches] = Traffic([self.profile_of(table.name) for table in self.tables], ids)
        return self._traffic.get(batches)

    @cached_property
    def _traffic(self) -> dict[int, Traffic]:
        return {}

    @cached_property
    def id_limit(self) -> int:
        """Every id of every table is below this."""
        return max(table.id_range.stop for table in self.tables)

    @property
    def unnamed_cost_model(self) -> str:
        """The model of a plan whose job names none. Version 0.1 named none, and had TorchRec's as its default."""
        return "torchrec" if self.topology.calibration is None else "calibrated"

    @property
    def priced_by(self) -> str:
        """The name of the cost model, if this is the job of a plan."""
        return self.cost_model or self.unnamed_cost_model

    def but(self, **changes: object) -> "Job":
        """A copy with other values, which are not checked. Unlike `replace`, it is quick and keeps `replica_count`."""
        job = copy.copy(self)
        freeze(job, **changes)
        return job

    def naming(self, cost_model: str | None) -> "Job":
        return self.but(cost_model=cost_model)

    def table(self, name: str) -> Table:
        if name not in self.table_index:
            raise InvalidInput(f"no table is named {name!r}; {suggestion(name, self.table_index)}")
        return self.tables[self.table_index[name]]

    def names_matching(self, pattern: str) -> list[str]:
        """Returns `pattern` if a table has that name, and otherwise the names that it matches as a glob."""
        names = self.table_index
        return [pattern] if pattern in names else [name for name in names if fnmatchcase(name, pattern)]

    def constraints_of(self, name: str) -> Constraints:
        return self.constraints.get(name, UNCONSTRAINED)

    def optimizer_of(self, table: Table | str) -> Optimizer:
        """The optimizer of a table, or of the one with this name: its own, or else the job's."""
        return (self.table(table) if isinstance(table, str) else table).optimizer or self.optimizer

    def profile_of(self, name: str) -> TableProfile | None:
        return None if self.profile is None else self.profile.by_name.get(name)

    def __setstate__(self, state: Mapping[str, object]) -> None:
        """Leaves out the cached properties of a pickle, which another release may have laid out differently."""
        kept = [*(field.name for field in fields(self)), "replica_count"]
        freeze(self, **{name: state[name] for name in kept if name in state})

    def _apply(self, profile: Profile) -> None:
        known = [table for table in self.tables if table.name in profile.by_name]
        measured = {table.name: profile.by_name[table.name].at_capacity_of(table) for table in known}
        if not measured:
            raise InvalidInput(f"the profile is of other tables than these: {list(profile.by_name)[:8]}")
        tables = [measured[table.name].applied_to(table) if table.name in measured else table for table in self.tables]
        freeze(self, tables=tuple(tables), profile=Profile(measured.values()))

    def _resolve(self, given: Mapping[str, Constraints]) -> dict[str, Constraints]:
        """Finds each table's constraints. Field by field, a later glob wins, and a table's own name wins over all."""
        names = self.table_index
        resolved: dict[str, Constraints] = {}
        for pattern in sorted(given, key=names.__contains__):
            constraints = instance(f"constraints for {pattern!r}", given[pattern], Constraints)
            if constraints.ranks and constraints.ranks[-1] >= self.replica.world_size:
                last = "the last rank of a replica" if self.replica_count > 1 else "the last rank"
                raise InvalidInput(
                    f"constraints for {pattern!r}: ranks has {constraints.ranks[-1]}, "
                    f"but {last} is {self.replica.world_size - 1}"
                )
            if not (matches := self.names_matching(str(pattern))):
                raise InvalidInput(f"constraints for {pattern!r} match no table; {suggestion(pattern, names)}")
            for name in matches:
                resolved[name] = resolved[name].overridden_by(constraints) if name in resolved else constraints
        return {name: resolved[name] for name in names if resolved.get(name, UNCONSTRAINED) != UNCONSTRAINED}


JOB_OPTIONS = tuple(field.name for field in fields(Job) if field.name not in ("topology", "tables"))
# A job file may hold these, but they say how to search and not what a plan is for, so fingerprints leave them out.
SEARCH_OPTIONS = ("features_by_name", "gap_limit")


def table_ids(table: Table, batch_size: int) -> float:
    """Counts the ids that one rank's batch has for a table."""
    features = zip(table.pooling_factors, table.num_poolings, table.feature_batch_sizes(batch_size), strict=True)
    return sum(length * bags * size for length, bags, size in features)


def table_bags(table: Table, batch_size: int) -> float:
    """Counts the bags that one rank's batch has for a table."""
    return sum(
        bags * size for bags, size in zip(table.num_poolings, table.feature_batch_sizes(batch_size), strict=True)
    )


def sorted_tables(given: Iterable[Table]) -> tuple[Table, ...]:
    tables = [instance("each of the tables", table, Table) for table in listed("tables", given, MAX_TABLES)]
    if not tables:
        raise InvalidInput("there are no tables to plan")
    [(name, count)] = Counter(table.name for table in tables).most_common(1)
    if count > 1:
        raise InvalidInput(f"{count} tables are named {name!r}; each needs a name of its own")
    return tuple(sorted(tables, key=lambda table: natural_order(table.name)))


def natural_order(name: str) -> tuple[str, str]:
    """Returns a sort key that puts "day_2" before "day_10"."""
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(20), name), name
