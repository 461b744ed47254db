"""Scales a job, or a plan, down to a few ranks on one machine."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from optplan.models.common.enums import ComputeKernel, ShardingType
from optplan.models.inputs.job import JOB_OPTIONS, Job
from optplan.models.inputs.table import Table
from optplan.models.inputs.topology import Topology
from optplan.models.sharding.placement import Placement
from optplan.models.sharding.splits import make_shards, span_of
from optplan.plan import Plan
from optplan.runtime.lookups.optimizers import state_widths

_FEWEST_ROWS = 64


def twin_job(job: Job, topology: Topology, batch_size: int, memory: int) -> Job:
    """The same tables, with their rows cut by one factor until weights and state take about `memory` bytes.

    It keeps the job's options, but for constraints and profiles, which speak of the real ranks and rows, and for the
    perf model, as a clock sees the default one's phases. A calibration on either side decides the cost model afresh.
    """
    full_size = sum(table.rows * _row_bytes(job, table) for table in job.tables)
    tables = [_scaled(table, min(1, memory / full_size), batch_size / job.batch_size) for table in job.tables]
    options = _options(job)
    options.update(batch_size=batch_size, constraints=None, profile=None, perf_model=None)
    if job.topology.calibration or topology.calibration:
        options["cost_model"] = None
    if job.replicas != "auto":
        options["replicas"] = math.gcd(job.replicas, topology.world_size)
    return Job(topology, tables, **options)


def twin_plan(plan: Plan, twin: Job) -> Plan:
    """Every table keeps its sharding type and columns, and neighbouring ranks fold into one. All rows are in memory."""
    if twin.replicas == "auto":
        twin = replace(twin, replicas=math.gcd(plan.replicas, twin.topology.world_size))
    placements = [_folded(plan[table.name], table, plan.job.replica, twin.replica) for table in twin.tables]
    return Plan.from_placements(twin.topology, twin.tables, placements, **_options(twin))


def _row_bytes(job: Job, table: Table) -> float:
    states = 0 if job.inference else sum(state_widths(job.optimizer_of(table), table.dim))
    return table.dim * table.dtype.bits / 8 + 4 * states


def _options(job: Job) -> dict[str, Any]:
    return {key: getattr(job, key) for key in JOB_OPTIONS}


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
    return Placement(table.name, kind, kernel, folded, exchange=placement.exchange)
