"""Finds what would save more than a plan does, at a price that only the user can accept."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from optplan.models.common.enums import Exchange, Runtime, ShardingType, Wire
from optplan.models.common.errors import Infeasible, NoPlanFound
from optplan.models.costs.cost_model import CostModel
from optplan.models.costs.pricing import price
from optplan.models.costs.registry import stored_cost_model
from optplan.models.inputs.job import table_bags, table_ids
from optplan.models.inputs.profile import MissCurve, Profile, TableProfile
from optplan.models.sharding.last_resorts import LastResort
from optplan.plan import Plan
from optplan.planning.task import Task, pricing_seconds
from optplan.result.priced_plan import Option
from optplan.solvers.control.result import Termination
from optplan.solvers.control.settings import Settings, Solver

_WORTH_A_LINE = 0.02  # of the critical path
_DISTINCT_SHARE = 0.1  # in Meta's published batches, 8% to 13% of the ids are distinct
_SHARE, _MOST_WORK = 0.04, 0.4  # of the search goes to column splits, and at most this many seconds or units
_PRICINGS = 1.5  # of the plan, in time, for the other options
_SHARDS_PER_WORK = 10**5  # a job of more tables times ranks takes longer than that just to encode


def share_for_options(task: Task) -> float:
    """The part of the task's time and work that the search must leave to `with_options`."""
    settings = task.settings
    pricing = (
        0.0 if settings.work_limit else min(_PRICINGS * pricing_seconds(task.model.job) / settings.time_limit, 0.2)
    )
    return pricing + _work_for_column_splits(task) / (settings.work_limit or settings.time_limit)


def with_options(plan: Plan, task: Task) -> Plan:
    """Adds the options that would save more to the plan's report."""
    assert plan.report is not None
    report = replace(plan.report, time_limit=task.settings.time_limit)
    if report.termination != Termination.INTERRUPTED:
        model, work = task.model.with_replicas(plan.replicas), _work_for_column_splits(task)
        options = [*report.options, *_narrow_wire(model, plan), *_repeated_ids(model, plan)]
        if work and report.any_layout_ms is None:  # keep_layout would keep the columns anyway
            options += _column_splits(model, plan, Settings(Solver.GREEDY, work, task.settings.seed, work, tolerance=0))
        report = replace(report, options=worthwhile(plan, options))
    return replace(plan, report=report)


def worthwhile(plan: Plan, options: Iterable[Option]) -> tuple[Option, ...]:
    most_ms = plan.critical_path_ms * (1 - _WORTH_A_LINE)
    return tuple(sorted((option for option in options if option.ms < most_ms), key=lambda option: option.ms))


def _narrow_wire(model: CostModel, plan: Plan) -> list[Option]:
    """The same placements. TorchRec's enumerator has figures of its own, so there the nearest model gives the ratio."""
    if plan.job.wire in (Wire.FP16, Wire.BF16) or model.job.topology.world_size == 1:
        return []
    wide, narrow = (stored_cost_model(model.job.but(wire=wire)) for wire in (plan.job.wire, Wire.BF16))
    before = price(wide, plan.placements).critical_path_ms if model.has_other_kernels else plan.critical_path_ms
    after = price(narrow, plan.placements).critical_path_ms
    return [Option("wire", plan.critical_path_ms * after / before)] if before else []


def _repeated_ids(model: CostModel, plan: Plan) -> list[Option]:
    """The same shards, which send distinct rows wherever those would be fewer than their outputs."""
    job = model.job
    if job.profile is not None or job.runtime is not Runtime.OPTPLAN or not model.tries_distinct_rows:
        return []
    profiles, switched = [], []
    for table, placement, uniform in zip(job.tables, plan.placements, job.distinct_ids, strict=True):
        ids = table_ids(table, job.batch_size)
        if (distinct := _DISTINCT_SHARE * ids) < min(uniform, table.rows) and table.rows > 2:
            profiles.append(TableProfile(table.name, table.rows, miss_curves=[_steady_curve(table.rows)]))
        is_fewer = min(distinct, uniform) < (ids if table.is_sequence else table_bags(table, job.batch_size))
        may_switch = (
            placement.sharding_type is not ShardingType.DATA_PARALLEL and not job.constraints_of(table.name).exchanges
        )
        switched.append(replace(placement, exchange=Exchange.DISTINCT_ROWS) if is_fewer and may_switch else placement)
    if not profiles:
        return []
    skewed = stored_cost_model(replace(job, profile=Profile(profiles))).with_replicas(plan.replicas)
    return [Option("profile", min(price(skewed, each).critical_path_ms for each in (plan.placements, switched)))]


def _steady_curve(rows: int) -> MissCurve:
    """The same share of the ids is new in any window."""
    return MissCurve([0, 1, rows - 1], [1, _DISTINCT_SHARE, _DISTINCT_SHARE])


def _work_for_column_splits(task: Task) -> float:
    job, effort = task.model.job, task.settings.work_limit or task.settings.time_limit
    is_small = len(job.tables) * job.replica.world_size <= _SHARDS_PER_WORK * _MOST_WORK
    may_cut = is_small and any(LastResort.COLUMN_SPLITS.applies_to(job, table) for table in job.tables)
    return min(_SHARE * effort, _MOST_WORK) if may_cut else 0.0


def _column_splits(model: CostModel, plan: Plan, settings: Settings) -> list[Option]:
    from optplan.planning.plan_job import plan_job  # the solvers take a while to import

    free = model.but(exact_training=False, replicas=plan.replicas, balance_memory=False)
    with suppress(Infeasible, NoPlanFound):
        found = plan_job(Task(free, settings, start=plan))
        if any(LastResort.COLUMN_SPLITS.is_taken_by(model.job, placement) for placement in found.placements):
            return [Option("exact_training", found.critical_path_ms)]
    return []
