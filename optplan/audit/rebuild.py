"""Rebuilds the plan in a TorchRec log as an optplan `Plan`."""

from dataclasses import dataclass, replace
from typing import Any

from optplan.audit.hardware import fitted_topology, sized_topology, with_virtual_store
from optplan.audit.planner_log import PlannerLog, read_planner_log
from optplan.audit.precision import optimizer_and_types
from optplan.audit.tables import default_constraints, rebuild_placement, rebuild_tables, with_features_of
from optplan.models.common.enums import ComputeKernel, Memory, Optimizer, Runtime
from optplan.models.common.errors import InvalidInput
from optplan.models.common.text_files import FilePath
from optplan.models.common.units import format_bytes
from optplan.models.common.validation import choice
from optplan.models.inputs.job import Job
from optplan.models.inputs.profile import Profile
from optplan.models.inputs.topology import Topology
from optplan.models.sharding.legality import check_legal
from optplan.plan import Plan, priced_plan


@dataclass(frozen=True)
class LoggedPlan:
    """Holds a log's plan as optplan prices it. It may not fit, because TorchRec underestimates memory.

    `unknown_traffic` names the tables that have TorchRec's default pooling factor in the log, and no profile.
    `checked_critical_path_ms` is the plan's time by TorchRec's model, which should be the one that the log printed.
    """

    plan: Plan
    printed_critical_path_ms: float | None
    assumptions: tuple[str, ...]
    unknown_traffic: tuple[str, ...] = ()
    checked_critical_path_ms: float = 0.0

    def priced_with(self, **options: Any) -> "LoggedPlan":
        """Prices the plan by the default model, or as these keywords of `optimize` say."""
        job = replace(self.plan.job.naming(None), **options)
        return replace(self, plan=priced_plan(job, self.plan.placements))

    @property
    def knows_traffic(self) -> bool:
        """Tells whether any table has a real pooling factor. Without one, no plan can be said to be faster."""
        return len(self.unknown_traffic) < len(self.plan)

    @property
    def overflow(self) -> str | None:
        """Describes the worst shortage of memory on any rank, or is `None` if the plan fits."""
        shortages = ((self.plan.price.used[memory] - self.plan.job.capacity(memory), memory) for memory in Memory)
        short, memory = max(shortages, key=lambda shortage: shortage[0].max())
        return f"rank {short.argmax()} is {format_bytes(short.max())} short of {memory}" if short.max() > 0 else None


def read_logged_plan(
    path: FilePath,
    topology: Topology | None = None,
    optimizer: Optimizer | str | None = None,
    profile: Profile | FilePath | None = None,
) -> LoggedPlan:
    """Rebuilds the last plan in a job's log, priced by TorchRec's model as the log is.

    `topology` and `optimizer` replace what would be inferred or assumed, and `profile` replaces the log's traffic.
    """
    given = choice("optimizer", optimizer, Optimizer) if optimizer else None
    measured = profile if isinstance(profile, Profile | None) else Profile.load(profile)
    log = read_planner_log(path)
    try:
        return _rebuild(log, topology, given, measured)
    except InvalidInput as error:
        raise InvalidInput(f"{path}: {error}") from None


def _rebuild(
    log: PlannerLog, given: Topology | None, optimizer: Optimizer | None, profile: Profile | None
) -> LoggedPlan:
    if given and given.world_size != log.world_size:
        raise InvalidInput(f"its plan is for {log.world_size} ranks, but the topology has {given.world_size}")
    notes = [f"The log has {log.runs} planning runs, and this is the last."] if log.runs > 1 else []
    optimizer, dtypes = optimizer_and_types(log, optimizer, notes)
    topology = with_virtual_store(given or sized_topology(log, notes), log)
    pairs = list(zip(log.tables, rebuild_tables(log, dtypes, notes), strict=True))
    job = Job(
        topology,
        [table for _, table in pairs],
        batch_size=log.batch_size,
        optimizer=optimizer,
        cost_model="torchrec",
        constraints={table.name: default_constraints(logged, topology.device, optimizer) for logged, table in pairs},
        inference=any(logged.kernel is ComputeKernel.QUANT for logged in log.tables),
    )
    in_log_order = [rebuild_placement(logged, table, topology) for logged, table in pairs]
    placements = tuple(sorted(in_log_order, key=lambda each: job.table_index[each.table]))
    check_legal(job, placements)
    job = job.but(runtime=Runtime.TORCHREC)  # only now, as TorchRec's planner may choose what its runtime gets wrong
    if not given:  # the printed times are for the log's traffic, so the fit comes before the profile
        job = replace(job, topology=fitted_topology(job, log, in_log_order, notes))
    if profile:
        job = _with_profile(job, profile, notes)
    notes.append("The log shows no constraints, so each table may take what TorchRec offers it by default.")
    measured = {each.name for each in profile.tables if each.pooling_factors} if profile else set()
    unknown = tuple(table.name for logged, table in pairs if logged.has_default_pooling and table.name not in measured)
    plan = priced_plan(job, placements)
    return LoggedPlan(plan, log.critical_path_ms, tuple(notes), unknown, plan.critical_path_ms)


def _with_profile(job: Job, profile: Profile, notes: list[str]) -> Job:
    measured = profile.by_name
    tables = [
        with_features_of(table, measured[table.name]) if table.name in measured else table for table in job.tables
    ]
    count = len(measured.keys() & job.table_index)
    notes.append(f"The profile gives the traffic of {count:,} of the {len(tables):,} tables, in place of the log's.")
    return replace(job, tables=tuple(tables), profile=profile)
