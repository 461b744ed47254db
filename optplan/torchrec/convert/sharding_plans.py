"""Reads the placements in a TorchRec `ShardingPlan`."""

import os
from collections.abc import Mapping
from dataclasses import replace

from torchrec.distributed.types import ShardingPlan

from optplan.models.common.errors import InvalidInput, PlanMismatch
from optplan.models.inputs.job import Job
from optplan.models.inputs.table import Table
from optplan.models.inputs.topology import Topology
from optplan.models.sharding.placement import Placement
from optplan.plan import Plan, priced_plan
from optplan.torchrec.convert.placements import as_planned, placement_of_sharding
from optplan.torchrec.reading.model_tables import ModelTable


def current_placements(sharding_plan: ShardingPlan, job: Job, tables: Mapping[str, ModelTable]) -> list[Placement]:
    """The plan's placements, in the job's order. Raises `PlanMismatch` unless it is for these tables and ranks."""
    found = _placed(sharding_plan, tables)
    for table in job.tables:
        if table.name not in found:
            raise PlanMismatch(f"the sharding plan does not place table {table.name!r}")
        placed, placement = found[table.name]
        if placed != tables[table.name].table:
            raise PlanMismatch(
                f"table {table.name!r} is {table.rows:,} x {table.dim}, and {placed.rows:,} x {placed.dim} in the plan"
            )
        if (last := placement.shards.ranks.max()) >= job.replica.world_size:
            raise PlanMismatch(f"table {table.name!r} is on rank {last}, and the world has {job.replica.world_size}")
    return [found[table.name][1] for table in job.tables]


def previous_plan(given: object, job: Job, tables: Mapping[str, ModelTable]) -> Plan | None:
    """The drop-in's `previous` as a plan of ours."""
    if isinstance(given, ShardingPlan):
        return earlier_plan(given, job, tables)
    if isinstance(given, str | os.PathLike):
        return Plan.load(given)
    if not isinstance(given, Plan | None):
        raise InvalidInput(f"previous must be a Plan, a ShardingPlan or a path, not {type(given).__name__}")
    return given


def earlier_plan(sharding_plan: ShardingPlan, job: Job, tables: Mapping[str, ModelTable]) -> Plan:
    """Reads the plan in use, for those of today's tables that it has. Their sizes and the world's may have changed."""
    found = _placed(sharding_plan, tables)
    if not found:
        raise PlanMismatch("the previous sharding plan has none of this model's tables")
    ranks = max(placement.shards.ranks.max() for _, placement in found.values()) + 1
    fits = ranks <= job.replica.world_size
    then = Job(
        job.topology if fits else Topology(ranks, warn=False),
        [table for table, _ in found.values()],
        optimizer=job.optimizer,
        inference=job.inference,
        runtime=job.runtime,
        replicas=job.replicas if fits else 1,
    )
    placements = tuple(found[table.name][1] for table in then.tables)
    return priced_plan(then, placements)


def _placed(sharding_plan: ShardingPlan, tables: Mapping[str, ModelTable]) -> dict[str, tuple[Table, Placement]]:
    """Returns, by name, each table that the plan has, at the size that its shards cover, and its placement."""
    found = {}
    for table in tables.values():
        sharding = sharding_plan.plan.get(table.options[0].path, {}).get(table.options[0].name)
        if sharding is not None:
            placement = as_planned(table, placement_of_sharding(table.table, sharding, table.cache_load_factor))
            rows, dim = (placement.shards.array[:, 1:3] + placement.shards.array[:, 3:]).max(axis=0)
            found[table.name] = replace(table.table, rows=rows, dim=dim), placement
    return found
