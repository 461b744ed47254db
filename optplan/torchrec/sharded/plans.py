"""The plan that a model runs under, and the part of it that each collection runs."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torchrec.distributed.planner import Topology as TorchRecTopology
from torchrec.distributed.types import ShardingPlan

from optplan.models.common.enums import Optimizer, Runtime
from optplan.models.common.errors import InvalidInput, PlanMismatch
from optplan.models.costs.checker import check
from optplan.models.costs.registry import cost_model_of
from optplan.models.inputs.job import Job
from optplan.models.inputs.profile import Profile
from optplan.models.inputs.table import Table
from optplan.models.inputs.topology import Topology
from optplan.models.sharding.placement import Placement
from optplan.plan import Plan, priced_plan
from optplan.result.priced_plan import require_plan
from optplan.runtime.agreement import on_first_rank, require_agreement
from optplan.runtime.comm.ranks import Ranks
from optplan.torchrec.convert.placements import placement_of_sharding
from optplan.torchrec.convert.topologies import from_torchrec_topology
from optplan.torchrec.sharded.found import FoundCollection
from optplan.torchrec.sharded.unknown_traffic import careful_plan

_MOST_DIFFERENCES = 5


def plan_for(
    collections: Sequence[FoundCollection], tables: Sequence[Table], given: object, ranks: Ranks, **options: Any
) -> Plan:
    """Every rank gets the same plan. `options` are the keywords of `optimize`, and `None` where they were not given."""
    options = {key: value for key, value in options.items() if value is not None}
    if isinstance(given, Plan):
        require_agreement(given, options, ranks)
        return _adopted(given, tables, **options)
    options.setdefault("optimizer", Optimizer.SGD)
    with ranks.together():
        topology = _as_topology(given, ranks)
        if isinstance(options.get("profile"), Profile):
            options["profile"] = _for_raw_ids(options["profile"], {each.name for each in tables if each.is_raw})
        if isinstance(options.get("previous"), ShardingPlan):
            options["previous"] = _as_plan(options["previous"], collections, options["optimizer"])
    tables = [_without(each, options["optimizer"]) for each in tables]
    return on_first_rank(ranks.group, partial(careful_plan, topology, tables, **options))


def successor(running: Plan, plan: Plan, names: Collection[str]) -> Plan:
    """The plan of all tables, once these of them move to another plan. That may also be one for all."""
    require_plan("plan", plan)
    moved = running.job.tables if set(running) <= set(plan) else map(running.job.table, names)
    tables = [replace(each, rows=plan.job.table(each.name).rows) if each.name in plan else each for each in moved]
    plan = _adopted(plan, [replace(each, optimizer=None) for each in tables])
    if len(plan) < len(running):
        changed = (replace(each, optimizer=plan.job.optimizer_of(each)) for each in plan.job.tables)
        others = (each for each in running.job.tables if each.name not in plan)
        job = _with_tables(running, [*others, *(_without(each, running.job.optimizer) for each in changed)])
        plan = _checked(job, tuple((plan if each.name in plan else running)[each.name] for each in job.tables))
    return plan if plan.key_order == running.key_order else replace(plan, key_order=running.key_order)


def part_of(plan: Plan, names: Collection[str]) -> Plan:
    """The placements of some of a plan's tables, as a plan of their own."""
    if len(names) == len(plan):
        return plan
    job = _with_tables(plan, [plan.job.table(name) for name in names])
    return priced_plan(job, tuple(plan[table.name] for table in job.tables))


def _without(table: Table, optimizer: Optimizer | str) -> Table:
    """A table names its optimizer only if that is not the job's, so that equal jobs have one fingerprint."""
    return replace(table, optimizer=None) if table.optimizer == optimizer else table


def _for_raw_ids(profile: Profile, raw: Collection[str]) -> Profile:
    """`profile_batches` takes managed ids modulo the rows. Of that, only the bags' lengths hold for raw ids."""
    return Profile(
        replace(each, miss_curves=(), row_edges=(), id_shares=()) if each.name in raw and each.row_edges else each
        for each in profile.by_name.values()
    )


def _as_topology(given: object, ranks: Ranks) -> Topology:
    if isinstance(given, TorchRecTopology):  # whose planner would keep some memory back, as ours does by default
        given = replace(from_torchrec_topology(given), reserved_fraction=Topology(1).reserved_fraction)
    if not isinstance(given, Topology):
        raise InvalidInput(f"shard needs a Topology or an optplan Plan, not {type(given).__name__}")
    if given.world_size != ranks.size:
        found = f"the process group has {ranks.size}" if ranks.group else "there is no process group; use torchrun"
        raise InvalidInput(f"the topology has {given.world_size:,} ranks, but {found}")
    return given


def _as_plan(theirs: ShardingPlan, collections: Sequence[FoundCollection], optimizer: Optimizer | str) -> Plan:
    tables, placements = [], {}
    for collection in collections:
        for found in collection.tables:
            if sharding := theirs.plan.get(collection.sharded_at, {}).get(found.config.name):
                placement = placements[found.table.name] = placement_of_sharding(found.table, sharding, None)
                rows, dim = (placement.shards.array[:, 1:3] + placement.shards.array[:, 3:]).max(axis=0)
                tables.append(replace(found.table, rows=rows, dim=dim))
    if not tables:
        raise PlanMismatch("the previous sharding plan has none of this model's tables")
    world_size = max(placement.shards.ranks.max() for placement in placements.values()) + 1
    job = Job(Topology(world_size, warn=False), tables, optimizer=optimizer, runtime=Runtime.TORCHREC)
    return priced_plan(job, tuple(placements[table.name] for table in job.tables))


def _adopted(plan: Plan, tables: Sequence[Table], **options: Any) -> Plan:
    """The plan's placements, for the tables as the model has them."""
    for key in sorted(options.keys() - {"batch_size", "optimizer"}):
        raise InvalidInput(f"{key} is for planning, and shard was given a plan; pass a topology, or leave it out")
    differences = [text for table in tables if (text := _difference(plan, table))]
    differences += [f"{name!r} is not in the model" for name in sorted(set(plan) - {table.name for table in tables})]
    if differences:
        more = f"; and {len(differences) - _MOST_DIFFERENCES} more" if len(differences) > _MOST_DIFFERENCES else ""
        listed = "; ".join(differences[:_MOST_DIFFERENCES])
        raise PlanMismatch(f"the plan is for other tables than the model's: {listed}{more}")
    optimizer = options.get("optimizer", plan.job.optimizer)
    tables = [_as_planned(table, plan.job.table(table.name), optimizer) for table in tables]
    if all(table == plan.job.table(table.name) for table in tables) and all(
        value == getattr(plan.job, key) for key, value in options.items()
    ):
        return plan
    return replace(_checked(_with_tables(plan, tables, **options), plan.placements), key_order=plan.key_order)


def _checked(job: Job, placements: tuple[Placement, ...]) -> Plan:
    model = cost_model_of(job)
    try:
        return Plan(model.job, placements, check(model, placements))
    except InvalidInput as error:
        raise PlanMismatch(f"the plan does not suit this model, optimizer and batch size: {error}") from None


def _difference(plan: Plan, table: Table) -> str | None:
    if table.name not in plan:
        return f"{table.name!r} is not in the plan"
    planned = plan.job.table(table.name)
    if (planned.rows, planned.dim) != (table.rows, table.dim):
        return f"{table.name!r} is {table.rows:,} x {table.dim}, not {planned.rows:,} x {planned.dim}"
    if planned.is_raw and not table.is_raw:
        return f"{table.name!r} has no managed collisions, and so no raw ids"
    return None


def _as_planned(table: Table, planned: Table, optimizer: Optimizer | str) -> Table:
    """A plan may quantise a table for inference, and may list its features in another order or under other names."""
    table = replace(
        table,
        module=planned.module,
        dtype=planned.dtype if planned.dtype.is_integer else table.dtype,
        optimizer=planned.optimizer if table.optimizer in (None, planned.optimizer or optimizer) else table.optimizer,
    )
    if len(table.feature_names) != len(planned.feature_names):
        return table
    features = planned.feature_names if set(planned.feature_names) == set(table.feature_names) else table.feature_names
    traffic: dict[str, Any] = {key: getattr(planned, key) for key in ("pooling_factors", "num_poolings", "batch_sizes")}
    return replace(table, feature_names=features, **traffic)


def _with_tables(plan: Plan, tables: Sequence[Table], **options: Any) -> Job:
    """The plan's job for these tables. A plan that came from another rank has only the name of a user's perf model."""
    job = plan.job
    profiles = [
        profile
        for table in tables
        if (profile := job.profile_of(table.name)) and profile.pooling_factors.keys() <= set(table.feature_names)
    ]
    same: dict[str, Any] = {
        "constraints": {table.name: job.constraints_of(table.name) for table in tables},
        "profile": Profile(profiles) if profiles else None,
        "cost_model": job.priced_by,
        "perf_model": None,
        "replicas": plan.replicas,
    }
    return replace(job, tables=tuple(tables), **same | options)
