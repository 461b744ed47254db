"""The ways in which a table may be split."""

from collections import defaultdict
from itertools import product

import numpy as np

from optplan.models.common.enums import ComputeKernel, Device, Exchange, Memory, Runtime, ShardingType
from optplan.models.common.errors import InvalidInput
from optplan.models.common.limits import MAX_CUDA_SHARD_WIDTH
from optplan.models.inputs.constraints import DEFAULT_CACHE_LOAD_FACTOR, DEFAULT_MIN_PARTITION, Constraints
from optplan.models.inputs.job import Job
from optplan.models.inputs.table import Table
from optplan.models.sharding.exchanges import exchanges_of, is_compact
from optplan.models.sharding.raw_ids import raw_id_fault
from optplan.models.sharding.splits import COLUMN_STEP, Split, column_widths, span_of, tries_uneven_shapes
from optplan.models.sharding.torchrec_candidates import safe_splits

CACHE_LOAD_FACTORS = (1e-4, 1e-3, 0.003, 0.01, 0.02, 0.03, 0.05, 0.07, 0.1, 0.15, 0.2, 0.3, 0.4, 0.55, 0.75)

_FEWEST_PIECES_TRIED = 8
_FEWEST_HASHED_ROWS = 2500  # a shard of this many fills before 90% of the table does only by a five-sigma chance
_BY_EXCHANGE = (ShardingType.TABLE_WISE, ShardingType.ROW_WISE)  # the other sharded types exchange as the first does
_WHOLE_ON_ONE_RANK = (ShardingType.TABLE_WISE, ShardingType.COLUMN_WISE, ShardingType.TABLE_COLUMN_WISE)

# Each table of the first type can have the same shards as the second, and sharing a collective never costs more.
ABSORBED_BY = {
    ShardingType.TABLE_WISE: ShardingType.COLUMN_WISE,
    ShardingType.TABLE_COLUMN_WISE: ShardingType.COLUMN_WISE,
    ShardingType.TABLE_ROW_WISE: ShardingType.GRID_SHARD,
}


def splits_of_tables(
    job: Job, drop_absorbed_types: bool, tries_distinct_rows: bool = False, any_shape: bool = False
) -> list[tuple[Split, ...]]:
    """The splits worth trying for each table. Tables with the same choices share one tuple.

    With `any_shape`, the caller sees to it that the job's runtime runs them correctly.
    """
    known: dict[object, tuple[Split, ...]] = {}
    splits = []
    for table in job.tables:
        constraints = job.constraints_of(table.name)
        exchanges = tuple(exchanges_of(job, table, constraints, kind, tries_distinct_rows) for kind in _BY_EXCHANGE)
        shape = table.dim, table.is_sequence, table.is_raw and table.rows
        key = table.module, shape, constraints, _load_factors(job, table, constraints), exchanges
        if key not in known:
            known[key] = splits_of(job, table, constraints, tries_distinct_rows)
        splits.append(known[key])
    if job.runtime is Runtime.TORCHREC and not any_shape:
        splits = safe_splits(job, splits)
    return _without_absorbed_types(job, splits) if drop_absorbed_types else splits


def splits_of(job: Job, table: Table, constraints: Constraints, tries_distinct_rows: bool = False) -> tuple[Split, ...]:
    """Every split that the constraints allow. Raises `InvalidInput` if they allow none."""
    splits: list[Split] = []
    reasons: dict[str, None] = {}
    for sharding_type in constraints.sharding_types or _default_types(job):
        try:
            _check_type(job, table, constraints, sharding_type)
            widths = _widths(job, table, constraints, sharding_type)
            exchanges = exchanges_of(job, table, constraints, sharding_type, tries_distinct_rows)
            for kernel in _kernels(job, constraints, sharding_type):
                if fault := raw_id_fault(job, table, sharding_type, kernel):
                    reasons[fault] = None
                    continue
                cached = _load_factors(job, table, constraints) if kernel.is_cached else (0.0,)
                weightings = (
                    _row_weights(job, constraints, kernel) if sharding_type is ShardingType.ROW_WISE else [None]
                )
                splits += [
                    Split(sharding_type, kernel, *choice) for choice in product(widths, cached, weightings, exchanges)
                ]
        except InvalidInput as reason:
            reasons[str(reason)] = None
    if not splits:
        raise InvalidInput(f"table {table.name!r}: its constraints allow no sharding: " + "; ".join(reasons))
    return tuple(splits)


def home_memory(job: Job, kernel: ComputeKernel) -> Memory:
    """The memory that holds all the weights of a table with this kernel."""
    return Memory.DDR if kernel.is_managed else Memory.SSD if kernel.is_cached else job.replica.fast_memory


def _without_absorbed_types(job: Job, splits: list[tuple[Split, ...]]) -> list[tuple[Split, ...]]:
    by_module: dict[str, dict[int, tuple[Split, ...]]] = defaultdict(dict)
    for table, offered in zip(job.tables, splits, strict=True):
        by_module[table.module][id(offered)] = offered
    kept = {}
    for module, offers in by_module.items():
        redundant = _redundant_types(job, [{(s.sharding_type, s.width) for s in each} for each in offers.values()])
        for key, offered in offers.items():
            kept[module, key] = tuple(split for split in offered if split.sharding_type not in redundant)
    return [kept[table.module, id(offered)] for table, offered in zip(job.tables, splits, strict=True)]


def _redundant_types(job: Job, offers: list[set[tuple[ShardingType, int]]]) -> set[ShardingType]:
    """The types that cannot improve a plan, given the types and widths on offer to each table of one module."""
    redundant = {
        old
        for old, new in ABSORBED_BY.items()
        if all((new, width) in offer for offer in offers for kind, width in offer if kind is old)
    }
    # On one host table-row-wise is row-wise, and a grid is row-wise with the ids read several times.
    by_host = {ShardingType.TABLE_ROW_WISE, ShardingType.GRID_SHARD}
    types = [{kind for kind, _ in offer} for offer in offers]
    is_one_host = job.replica.ranks_per_pod == job.replica.world_size
    if is_one_host and all(ShardingType.ROW_WISE in each for each in types if each & by_host):
        redundant |= by_host
    return redundant


def _default_types(job: Job) -> list[ShardingType]:
    return [kind for kind in ShardingType if not (job.inference and kind is ShardingType.DATA_PARALLEL)]


def _check_type(job: Job, table: Table, constraints: Constraints, sharding_type: ShardingType) -> None:
    if table.is_sequence and (sharding_type.fills_host or sharding_type is ShardingType.TABLE_COLUMN_WISE):
        raise InvalidInput("a sequence table must be table-wise, column-wise, row-wise or data-parallel")
    is_thin = sharding_type.splits_rows and table.rows < _FEWEST_HASHED_ROWS * span_of(sharding_type, job.replica)
    if table.is_raw and is_thin and not constraints.sharding_types:
        raise InvalidInput("a hash would fill such small row shards unevenly")
    if is_compact(job, table) and constraints.exchanges == (Exchange.OUTPUTS,):
        raise InvalidInput("a compact table exchanges distinct rows")
    if sharding_type is ShardingType.DATA_PARALLEL and constraints.exchanges == (Exchange.DISTINCT_ROWS,):
        raise InvalidInput("a data-parallel table has no rows to ask for")
    if constraints.group and sharding_type not in _WHOLE_ON_ONE_RANK:
        raise InvalidInput("a table in a group sits whole on one rank")
    if constraints.ranks and sharding_type is not ShardingType.ROW_WISE:
        span = span_of(sharding_type, job.replica)
        if np.bincount(np.array(constraints.ranks) // span).max() < span:
            raise InvalidInput(f"{sharding_type} fills a block of {span} ranks, and the ranks constraint has none")


def _widths(job: Job, table: Table, constraints: Constraints, sharding_type: ShardingType) -> list[int]:
    widest = constraints.widest
    if job.replica.device is Device.CUDA:
        widest = min(widest, MAX_CUDA_SHARD_WIDTH)
    widths = [table.dim] if table.dim <= widest else []
    if sharding_type.splits_columns and not constraints.group:
        narrowest = constraints.min_partition or min(DEFAULT_MIN_PARTITION, widest // 4 * 4)
        possible = [w for w in range(min(table.dim - 1, widest) // 4 * 4, 0, -4) if table.dim % w == 0]
        most_pieces = max(_FEWEST_PIECES_TRIED, job.replica.world_size)
        widths += [width for width in possible if width >= narrowest and table.dim // width <= most_pieces]
        if tries_uneven_shapes(job) and table.dim % COLUMN_STEP == 0:
            unequal = _unequal_widths(table.dim, widths, narrowest, most_pieces, job.replica.world_size)
            widths = sorted(widths + [width for width in unequal if width + COLUMN_STEP <= widest], reverse=True)
        # Defaults give way where `max_partition` leaves nothing else.
        widths = widths or [width for width in possible[:1] if width >= (constraints.min_partition or 0)]
        if not widths:
            least, most = constraints.min_partition or 4, widest
            raise InvalidInput(f"no multiple of 4 from {least} to {most} divides dim {table.dim}")
    if not widths:
        raise InvalidInput(
            f"dim {table.dim} is over the {widest} that max_partition and the kernel allow, so columns must split"
        )
    return widths


def _unequal_widths(dim: int, equal: list[int], narrowest: int, most_pieces: int, ranks: int) -> set[int]:
    """The narrower widths of the splits that `equal` lacks: into the most pieces, one a rank, or a power of two."""
    finest, known = min(most_pieces, dim // COLUMN_STEP // -(-narrowest // COLUMN_STEP)), {dim // w for w in equal}
    doubled = [2**n for n in range(1, finest.bit_length())]
    counts = {finest, min(ranks, finest)} | {k for k in doubled if not known & set(range(k // 2 + 1, k + 1))}
    widths = {k: int(column_widths(dim, k)[-1]) for k in counts if k > 1}
    return {width for k, width in widths.items() if dim % width and dim // width == k}


def _kernels(job: Job, constraints: Constraints, sharding_type: ShardingType) -> list[ComputeKernel]:
    if job.inference:
        possible, rule = [ComputeKernel.QUANT], "inference uses the quant kernel"
    elif sharding_type is ShardingType.DATA_PARALLEL:
        possible, rule = [ComputeKernel.DENSE], "data-parallel tables use the dense kernel"
    else:
        possible = [ComputeKernel.FUSED]
        rule = "dense is for data-parallel tables, quant needs inference, fused_uvm* needs cuda, key_value needs ssd"
        if job.replica.device is Device.CUDA and (job.replica.ddr != 0 or constraints.compute_kernels):
            possible += [ComputeKernel.FUSED_UVM, ComputeKernel.FUSED_UVM_CACHING]
        if job.replica.ssd != 0:
            possible.append(ComputeKernel.KEY_VALUE)
    kernels = [kernel for kernel in possible if kernel in (constraints.compute_kernels or possible)]
    if not kernels:
        raise InvalidInput(rule)
    return kernels


def _load_factors(job: Job, table: Table, constraints: Constraints) -> tuple[float, ...]:
    """The sizes of cache to try. There is just one unless a miss-rate curve says what a larger cache is worth."""
    profile = job.profile_of(table.name)
    if constraints.cache_load_factor or profile is None or not profile.miss_curves:
        return (constraints.cache_load_factor or DEFAULT_CACHE_LOAD_FACTOR,)
    # A cache of every row costs more time and more memory than the fused kernel.
    may_be_fused = ComputeKernel.FUSED in (constraints.compute_kernels or ComputeKernel)
    return CACHE_LOAD_FACTORS if may_be_fused else (*CACHE_LOAD_FACTORS, 1.0)


def _row_weights(job: Job, constraints: Constraints, kernel: ComputeKernel) -> list[tuple[int, ...] | None]:
    """The row splits to try: equal shares, and shares that match the ranks' memories where those differ."""
    topology = job.replica
    ranks = list(constraints.ranks or range(topology.world_size))
    capacity = job.replica_capacity(home_memory(job, kernel))[ranks]
    equal = None if len(ranks) == topology.world_size else (1,) * len(ranks)
    return [equal, tuple(capacity.tolist())] if np.ptp(capacity) else [equal]
