"""Scales a job, or a plan, down to a few ranks on one machine."""

from dataclasses import replace

import numpy as np

from optplan.models.common.enums import ComputeKernel, ShardingType
from optplan.models.inputs.job import Job
from optplan.models.inputs.table import Table
from optplan.models.inputs.topology import Topology
from optplan.models.sharding.placement import Placement
from optplan.models.sharding.splits import make_shards, span_of
from optplan.plan import Plan
from optplan.runtime.lookups.optimizers import OptimizerSettings

_FEWEST_ROWS = 64


def twin_job(job: Job, topology: Topology, batch_size: int, memory: int) -> Job:
    """The same tables, with their rows cut by one factor until weights and state take about `memory` bytes.

    Constraints and profiles are left out, since they speak of the real ranks and rows.
    """
    optimizer = OptimizerSettings(job.optimizer)
    full_size = sum(
        table.rows
        * (table.dim * table.dtype.bits / 8 + 4 * sum(optimizer.state_widths(table.dim)) * (not job.inference))
        for table in job.tables
    )
    tables = [_scaled(table, min(1, memory / full_size), batch_size / job.batch_size) for table in job.tables]
    return Job(topology, tables, batch_size=batch_size, optimizer=job.optimizer, inference=job.inference)


def twin_plan(plan: Plan, twin: Job) -> Plan:
    """Every table keeps its sharding type and columns, and neighbouring ranks fold into one. All rows are in memory."""
    placements = [_folded(plan[table.name], table, plan.job.topology, twin.topology) for table in twin.tables]
    options = {"batch_size": twin.batch_size, "optimizer": twin.optimizer, "inference": twin.inference}
    return Plan.from_placements(twin.topology, twin.tables, placements, **options)


def _scaled(table: Table, rows_factor: float, batch_factor: float) -> Table:
    rows = max(round(table.rows * rows_factor), min(table.rows, _FEWEST_ROWS))
    sizes = table.batch_sizes and tuple(max(1, round(size * batch_factor)) for size in table.batch_sizes)
    return replace(table, rows=rows, batch_sizes=sizes)


def _folded(placement: Placement, table: Table, real: Topology, local: Topology) -> Placement:
    kind, span = placement.sharding_type, span_of(placement.sharding_type, local)
    shards = placement.shards.array
    pieces = shards[np.unique(shards[:, 2], return_index=True)[1]]
    first_ranks = pieces[:, 0] * local.world_size // real.world_size // span * span
    if kind is ShardingType.TABLE_COLUMN_WISE:  # its pieces must stay on one host
        host = local.local_world_size
        first_ranks = first_ranks[0] // host * host + pieces[:, 0] % host
    folded = make_shards(table, kind, local, first_ranks).array.copy()
    folded[:, [2, 4]] = pieces[:, [2, 4]].repeat(span, axis=0)
    kernel = ComputeKernel.FUSED if placement.compute_kernel.is_offloaded else placement.compute_kernel
    return Placement(table.name, kind, kernel, folded)
