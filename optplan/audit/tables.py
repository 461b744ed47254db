"""Rebuilds a log's tables and placements, and works out what the log leaves unsaid about them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from optplan.audit.logged_table import LoggedTable
from optplan.audit.planner_log import PlannerLog
from optplan.models.common.enums import ComputeKernel, DataType, Device, Optimizer, Pooling, ShardingType
from optplan.models.common.errors import InvalidInput
from optplan.models.common.limits import MAX_ROWS
from optplan.models.inputs.constraints import Constraints
from optplan.models.inputs.profile import TableProfile
from optplan.models.inputs.table import DEFAULT_MODULE, Table
from optplan.models.inputs.topology import Topology
from optplan.models.sharding.placement import Placement
from optplan.models.sharding.splits import make_shards, span_of

_VIRTUAL_CACHE_ROWS = 4096  # next to none, as in TorchRec's estimate


def rebuild_tables(log: PlannerLog, dtypes: Sequence[DataType], notes: list[str]) -> list[Table]:
    """Returns the log's tables in the log's order. `notes` gets each assumption."""
    names = _names(log.tables, notes)
    if shared := sum(logged.features > 1 for logged in log.tables):
        notes.append(f"Tables with several features ({shared:,}) have their ids spread evenly over them.")
    foreign = Counter((each.kernel_name, each.kernel) for each in log.tables if each.kernel_name != each.kernel)
    notes += [f"Tables on {theirs} ({count:,}) are priced as {ours}." for (theirs, ours), count in foreign.items()]
    if any(logged.is_virtual for logged in log.tables):
        notes.append("The log does not say how many rows a virtual table holds, so each is taken to fit where it is.")
    if any(each.kernel_name == "fused_uvm_caching" and each.cache_load_factor is None for each in log.tables):
        notes.append("A cache whose load factor the log does not give is taken to have TorchRec's default.")
    return [_table(logged, name, dtype, log) for logged, name, dtype in zip(log.tables, names, dtypes, strict=True)]


def with_features_of(table: Table, profile: TableProfile) -> Table:
    """Gives a table the features of its profile. A log names none, and counts only the pooling factors it was given."""
    names = list(profile.pooling_factors)
    names += [f"{table.name} #{index}" for index in range(len(names), len(table.feature_names))]
    return replace(
        table,
        feature_names=tuple(names),
        pooling_factors=table.pooling_factors[:1] * len(names),
        num_poolings=table.num_poolings[:1] * len(names),
        batch_sizes=table.batch_sizes and (round(fmean(table.batch_sizes)),) * len(names),
    )


def rebuild_placement(logged: LoggedTable, table: Table, topology: Topology) -> Placement:
    """Rebuilds a table's shards. The log sorts their ranks, so columns go in that order; any order costs the same."""
    span = span_of(logged.sharding_type, topology)
    first_ranks = [rank for rank in logged.ranks if rank % span == 0]
    shards = make_shards(table, logged.sharding_type, topology, first_ranks or [0]).array.copy()
    if sorted(shards[:, 0].tolist()) != sorted(logged.ranks):
        raise InvalidInput(f"table {table.name!r}: its ranks do not suit {logged.sharding_type} over {span} ranks")
    # Older releases of TorchRec give the last shard the columns that are left over.
    shards[:, 2], shards[:, 4] = np.arange(len(shards)) // span * logged.width, logged.width
    shards[-span:, 4] = table.dim - shards[-1, 2]
    return Placement(table.name, logged.sharding_type, logged.kernel, shards, _cache_load_factor(logged))


def default_constraints(logged: LoggedTable, device: Device, optimizer: Optimizer) -> Constraints:
    """Allows the sharding types and kernels that TorchRec offers such a table by default, and those it has now."""
    if logged.is_virtual:
        return Constraints(
            sharding_types=logged.sharding_type,
            compute_kernels=logged.kernel,
            cache_load_factor=_cache_load_factor(logged),
            ranks=logged.ranks,
        )
    types = set(ShardingType) - {ShardingType.GRID_SHARD}
    if "ManagedCollision" in logged.sharder:
        types = {ShardingType.ROW_WISE}
    elif "FeatureProcessed" in logged.sharder or (device is Device.CPU and not logged.is_sequence):
        types = {kind for kind in types if not kind.splits_rows}
    if logged.kernel is ComputeKernel.QUANT:
        types &= {ShardingType.TABLE_WISE, ShardingType.COLUMN_WISE, ShardingType.ROW_WISE}
    kernels = set(ComputeKernel) - {ComputeKernel.KEY_VALUE}
    return Constraints(
        sharding_types=types | {logged.sharding_type},
        compute_kernels=kernels | {logged.kernel},
        cache_load_factor=logged.cache_load_factor,
        prefer_whole_columns=optimizer is Optimizer.ROWWISE_ADAGRAD,
        prefer_fast_memory=True,
    )


def _cache_load_factor(logged: LoggedTable) -> float | None:
    if logged.is_virtual:
        return _VIRTUAL_CACHE_ROWS / float(np.clip(logged.rows, _VIRTUAL_CACHE_ROWS, MAX_ROWS))
    return logged.cache_load_factor


def _table(logged: LoggedTable, name: str, dtype: DataType, log: PlannerLog) -> Table:
    count, bags = logged.features, logged.num_poolings_sum
    same_bags = count in (1, bags) or not bags  # then the sum of the pooling factors is exact, and less rounded
    length = logged.pooling_factor_sum / count if same_bags else logged.ids_per_sample / bags
    return Table(
        name,
        min(logged.rows, MAX_ROWS) if logged.is_virtual else logged.rows,
        logged.dim,
        pooling_factors=[length] * count,
        num_poolings=bags / count,
        batch_sizes=None if set(logged.batch_sizes or ()) <= {log.batch_size} else logged.batch_sizes,
        pooling=Pooling.NONE if logged.is_sequence else Pooling.SUM,
        dtype=dtype,
        weighted=logged.weighted and not logged.is_sequence,
        module=logged.fqn.rpartition(".")[0] or DEFAULT_MODULE,
    )


def _names(tables: Sequence[LoggedTable], notes: list[str]) -> list[str]:
    """As in the drop-in planner, a table goes by its full path only if another module has one of its name."""
    times_named = Counter(fqn.rpartition(".")[2] for fqn in {table.fqn for table in tables})
    wanted = [table.fqn if times_named[(own := table.fqn.rpartition(".")[2])] > 1 else own for table in tables]
    taken, copies, names = set(wanted), Counter[str](), []
    for first_choice in wanted:
        name = first_choice
        while copies[first_choice] and name in taken:
            copies[first_choice] += 1
            name = f"{first_choice}_{copies[first_choice]}"
        if name != first_choice:
            notes.append(f"The log has {first_choice!r} more than once in one module; the repeat is called {name!r}.")
        copies[first_choice] = max(copies[first_choice], 1)
        taken.add(name)
        names.append(name)
    return names
