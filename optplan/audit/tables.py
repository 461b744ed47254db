"""Rebuilds a log's tables and placements, and works out what the log leaves unsaid about them."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from optplan.audit.planner_log import GIB, LoggedTable, PlannerLog
from optplan.models.common.enums import ComputeKernel, DataType, Device, Optimizer, Pooling, ShardingType
from optplan.models.common.errors import InvalidInput
from optplan.models.costs.memory import STATES_PER_WEIGHT
from optplan.models.costs.shard_batch import ID_BYTES
from optplan.models.inputs.constraints import DEFAULT_CACHE_LOAD_FACTOR, Constraints
from optplan.models.inputs.table import DEFAULT_MODULE, Table
from optplan.models.inputs.topology import Topology
from optplan.models.sharding.placement import Placement
from optplan.models.sharding.splits import make_shards, span_of

_ROUNDING = GIB / 1000
_MOST_COPIES_OF_IDS = 10  # that any of TorchRec's pipelines keeps
_MOST_BYTES_PER_ROW = 24  # of a column shard, for row-wise state and a cache's index


def optimizer_of(log: PlannerLog) -> Optimizer | None:
    """Infers the optimizer from the ratio of its state to the weights, if the log gives both."""
    weights, state = (sum(log.amounts(f"Compute Kernels {part}")) for part in ("Embedding Weights", "Optimizer State"))
    if weights < 10 * _ROUNDING:
        return None
    if state > weights / 2:
        return Optimizer.ADAM if state > 1.5 * weights else Optimizer.ADAGRAD
    return Optimizer.ROWWISE_ADAGRAD if state else Optimizer.SGD


def rebuild_tables(log: PlannerLog, notes: list[str]) -> list[Table]:
    """Returns the log's tables in the log's order. `notes` gets each assumption."""
    names, dtypes = _names(log.tables, notes), _data_types(log, notes)
    if shared := sum(logged.features > 1 for logged in log.tables):
        notes.append(f"Tables with several features ({shared:,}) have their ids spread evenly over them.")
    return [_table(logged, name, dtype, log) for logged, name, dtype in zip(log.tables, names, dtypes, strict=True)]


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
    return Placement(table.name, logged.sharding_type, logged.kernel, shards, logged.cache_load_factor)


def default_constraints(logged: LoggedTable, device: Device) -> Constraints:
    """Allows the sharding types and kernels that TorchRec offers such a table by default, and those it has now."""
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
    )


def _table(logged: LoggedTable, name: str, dtype: DataType, log: PlannerLog) -> Table:
    count, bags = logged.features, logged.num_poolings_sum
    same_bags = count in (1, bags) or not bags  # then the sum of the pooling factors is exact, and less rounded
    length = logged.pooling_factor_sum / count if same_bags else logged.ids_per_sample / bags
    return Table(
        name,
        logged.rows,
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


def _data_types(log: PlannerLog, notes: list[str]) -> list[DataType]:
    state = STATES_PER_WEIGHT[optimizer_of(log) or Optimizer.SGD]
    shown = [_shown_data_type(table, log, state) for table in log.tables]
    found = Counter(dtype for dtype in shown if dtype)
    usual = found.most_common(1)[0][0] if found else DataType.FP32
    counts = ", ".join(f"{count:,} are {dtype}" for dtype, count in found.most_common())
    rest = f"the other {shown.count(None):,} are" if found else "all are"
    parts = [f"by their storage, {counts}"] * bool(found) + [f"{rest} taken to be {usual}"] * (None in shown)
    notes.append(f"The log does not give the tables' types: {'; '.join(parts)}.")
    return [dtype or usual for dtype in shown]


def _shown_data_type(table: LoggedTable, log: PlannerLog, state_per_weight: int) -> DataType | None:
    """Infers a table's data type from its storage, or returns `None` if its buffers are too large to tell."""
    if table.kernel is ComputeKernel.QUANT:
        return DataType.INT8
    copies: float = log.world_size if table.sharding_type is ShardingType.DATA_PARALLEL else 1
    if table.kernel is ComputeKernel.FUSED_UVM_CACHING:
        copies += table.cache_load_factor or DEFAULT_CACHE_LOAD_FACTOR
    as_fp32 = 4 * table.rows * table.dim * (1 + state_per_weight) * copies
    if 0 < table.stored_bytes < as_fp32 - _ROUNDING:
        return DataType.FP16
    samples = max(table.batch_sizes or [log.batch_size]) * log.world_size
    vectors = table.ids_per_sample if table.is_sequence else table.num_poolings_sum
    per_shard = _MOST_COPIES_OF_IDS * ID_BYTES * table.ids_per_sample + 4 * vectors * table.width
    buffers = samples * per_shard * len(table.ranks)
    row_state = _MOST_BYTES_PER_ROW * table.rows * (table.dim // table.width) * copies
    if table.stored_bytes > as_fp32 / 2 + buffers + row_state + _ROUNDING:
        return DataType.FP32
    return None
