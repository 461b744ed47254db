"""Whether placements have shapes that can run, judged from their shards alone."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from optplan.models.common.enums import ComputeKernel, Device, Exchange, Runtime, ShardingType
from optplan.models.common.errors import InvalidInput
from optplan.models.inputs.job import Job
from optplan.models.inputs.table import Table
from optplan.models.inputs.topology import Topology
from optplan.models.sharding.placement import Placement
from optplan.models.sharding.raw_ids import raw_id_fault
from optplan.models.sharding.torchrec_shapes import torchrec_fault


def check_legal(job: Job, placements: Sequence[Placement], other_kernels: bool = False) -> None:
    """Raises `InvalidInput` unless each table is placed once, in a shape that runs and that its constraints allow.

    With `other_kernels`, the constraints alone say which kernels a table may have, and the caller knows better
    than the job what TorchRec runs.
    """
    times_placed = Counter(placement.table for placement in placements)
    for table in job.tables:
        if times_placed[table.name] != 1:
            raise InvalidInput(f"table {table.name!r} is placed {times_placed[table.name]} times, and must be once")
    group_ranks: dict[str, set[int]] = defaultdict(set)
    for placement in placements:
        table = job.table(placement.table)
        for faults in (
            _tiling_faults(table, placement, job.replica),
            _layout_faults(table, placement, job.replica),
            iter(()) if other_kernels else _kernel_faults(placement, job),
            _constraint_faults(placement, job),
        ):
            for fault in faults:
                raise InvalidInput(f"table {table.name!r} ({placement.sharding_type}): {fault}")
        if group := job.constraints_of(table.name).group:
            group_ranks[group].add(placement.shards[0].rank)
    for group, ranks in group_ranks.items():
        if len(ranks) > 1:
            raise InvalidInput(f"group {group!r} must sit on one rank, but is on ranks {sorted(ranks)}")
    if job.runtime is Runtime.TORCHREC and not other_kernels and (reason := torchrec_fault(job, placements)):
        raise InvalidInput(reason)


def _tiling_faults(table: Table, placement: Placement, topology: Topology) -> Iterator[str]:
    """The shards must cover the table exactly: in blocks of columns from left to right, each from top to bottom."""
    shards = placement.shards.array
    if not len(shards):
        yield "it has no shards"
    ranks, row, column, rows, width = shards.T
    if ranks.min() < 0 or ranks.max() >= topology.world_size:
        yield f"rank {ranks.min() if ranks.min() < 0 else ranks.max()} is outside the topology, or its first replica"
    uncovered = f"the shards do not cover its {table.rows:,} x {table.dim} exactly"
    if len(shards) == 1 or placement.sharding_type is ShardingType.DATA_PARALLEL:
        if (shards[:, 1:] != (0, 0, table.rows, table.dim)).any():
            yield uncovered
        return
    bottom, right = row + rows, column + width
    below_last = (row[1:] == bottom[:-1]) & (column[1:] == column[:-1]) & (width[1:] == width[:-1])
    beside_last = (row[1:] == 0) & (bottom[:-1] == table.rows) & (column[1:] == right[:-1])
    in_place = np.append(row[0] == column[0] == 0, below_last | beside_last) & (rows >= 0) & (width > 0)
    if not in_place.all():
        yield f"the shard at offset {shards[in_place.argmin(), 1:3].tolist()} leaves a gap or overlaps another"
    if (bottom[-1], right[-1]) != (table.rows, table.dim):
        yield uncovered


def _layout_faults(table: Table, placement: Placement, topology: Topology) -> Iterator[str]:
    kind, shards = placement.sharding_type, placement.shards.array
    if table.is_sequence and (kind.fills_host or kind is ShardingType.TABLE_COLUMN_WISE):
        yield "a sequence table must be table-wise, column-wise, row-wise or data-parallel"
    if kind is ShardingType.DATA_PARALLEL and placement.exchange is not Exchange.OUTPUTS:
        yield "a data-parallel table has no rows to ask for"
    if len(shards) == 1 and not (kind.fills_host or kind.fills_world):
        return
    ranks, _, columns, rows, widths = shards.T
    if columns[-1] and not kind.splits_columns:
        yield "this sharding type does not split columns"
    if columns[-1] and (widths % 4).any():
        yield "the width of each column shard must be a multiple of 4"
    if not kind.splits_rows and (rows != table.rows).any():
        yield "this sharding type does not split rows"
    if kind is ShardingType.TABLE_COLUMN_WISE and np.ptp(ranks // topology.local_world_size):
        yield "its shards must be on one host"
    if kind is ShardingType.ROW_WISE and (np.diff(ranks) <= 0).any():
        yield "it needs at most one shard on a rank, in rank order"
    if kind is ShardingType.DATA_PARALLEL and not np.array_equal(ranks, np.arange(topology.world_size)):
        yield "it needs one copy on each rank, in rank order"
    if kind.fills_host:
        pod = topology.ranks_per_pod
        if len(ranks) != pod * (1 + np.count_nonzero(np.diff(columns))):
            yield f"each block of columns needs {pod} shards, one for each rank of a host"
        blocks = ranks.reshape(-1, pod)
        if (blocks != blocks[:, :1] // pod * pod + np.arange(pod)).any():
            yield "each block of columns must fill one host, in rank order"
        block = -(-table.rows // pod)
        if (rows != np.clip(table.rows - ranks % pod * block, 0, block)).any():
            yield f"its rows must be split evenly, in blocks of {block:,}"


def _kernel_faults(placement: Placement, job: Job) -> Iterator[str]:
    kernel = placement.compute_kernel
    if (kernel is ComputeKernel.QUANT) != job.inference:
        yield "inference needs the quant kernel, and training cannot use it"
    replicated = placement.sharding_type is ShardingType.DATA_PARALLEL
    if not job.inference and (kernel is ComputeKernel.DENSE) != replicated:
        yield "data-parallel tables use the dense kernel, and no others do"
    if kernel.is_managed and job.replica.device is not Device.CUDA:
        yield f"the {kernel} kernel needs device cuda"
    if placement.cache_load_factor == 0:
        yield "cache_load_factor must be above 0"
    if fault := raw_id_fault(job, job.table(placement.table), placement.sharding_type, kernel):
        yield fault


def _constraint_faults(placement: Placement, job: Job) -> Iterator[str]:
    allowed = job.constraints_of(placement.table)
    ranks, widths = placement.shards.ranks, placement.shards.widths
    if allowed.sharding_types and placement.sharding_type not in allowed.sharding_types:
        yield "its sharding_types constraint does not allow this type"
    if allowed.compute_kernels and placement.compute_kernel not in allowed.compute_kernels:
        yield f"its compute_kernels constraint does not allow {placement.compute_kernel}"
    if allowed.exchanges and placement.exchange not in allowed.exchanges:
        yield f"its exchanges constraint does not allow {placement.exchange}"
    if widths.max() > allowed.widest:
        yield f"a shard is {widths.max()} wide, and the limit is {allowed.widest}"
    if allowed.min_partition and placement.shards[-1].offset[1] and widths.min() < allowed.min_partition:
        yield f"a shard is {widths.min()} wide, and its min_partition is {allowed.min_partition}"
    if allowed.cache_load_factor and placement.cache_load_factor not in (None, allowed.cache_load_factor):
        yield f"its cache_load_factor must be {allowed.cache_load_factor}"
    if allowed.ranks and not set(allowed.ranks).issuperset(ranks.tolist()):
        yield f"its ranks constraint allows only {list(allowed.ranks)}"
    if allowed.group and len(ranks) > 1:
        yield f"it must sit whole on one rank, with its group {allowed.group!r}"
