"""Rebuilds the plan in a TorchRec log as an optplan `Plan`."""

from dataclasses import dataclass, replace

from optplan.audit.hardware import fitted_topology, sized_topology
from optplan.audit.planner_log import PlannerLog, read_planner_log
from optplan.audit.tables import default_constraints, optimizer_of, rebuild_placement, rebuild_tables
from optplan.models.common.enums import ComputeKernel, Memory, Optimizer
from optplan.models.common.errors import InvalidInput
from optplan.models.common.text_files import FilePath
from optplan.models.common.units import format_bytes
from optplan.models.inputs.job import DEFAULT_OPTIMIZER, Job
from optplan.models.inputs.topology import Topology
from optplan.models.sharding.legality import check_legal
from optplan.plan import Plan, priced_plan


@dataclass(frozen=True)
class LoggedPlan:
    """Holds a log's plan as optplan prices it. It may not fit, because TorchRec underestimates memory."""

    plan: Plan
    printed_critical_path_ms: float | None
    assumptions: tuple[str, ...]

    @property
    def overflow(self) -> str | None:
        """Describes the worst shortage of memory on any rank, or is `None` if the plan fits."""
        topology = self.plan.job.topology
        shortages = ((self.plan.price.used[memory] - topology.capacity(memory), memory) for memory in Memory)
        short, memory = max(shortages, key=lambda shortage: shortage[0].max())
        return f"rank {short.argmax()} is {format_bytes(short.max())} short of {memory}" if short.max() > 0 else None


def read_logged_plan(
    path: FilePath, topology: Topology | None = None, optimizer: Optimizer | str | None = None
) -> LoggedPlan:
    """Rebuilds the last plan in a job's log. `topology` and `optimizer` replace what would be inferred or assumed."""
    log = read_planner_log(path)
    notes = [f"The log has {log.runs} planning runs, and this is the last."] * (log.runs > 1)
    try:
        plan = _rebuild(log, topology, optimizer or _optimizer(log, notes), notes)
    except InvalidInput as error:
        raise InvalidInput(f"{path}: {error}") from None
    notes.append("The log shows no constraints, so each table may take what TorchRec offers it by default.")
    return LoggedPlan(plan, log.critical_path_ms, tuple(notes))


def _rebuild(log: PlannerLog, given: Topology | None, optimizer: Optimizer | str, notes: list[str]) -> Plan:
    if given and given.world_size != log.world_size:
        raise InvalidInput(f"its plan is for {log.world_size} ranks, but the topology has {given.world_size}")
    topology = given or sized_topology(log, notes)
    pairs = list(zip(log.tables, rebuild_tables(log, notes), strict=True))
    job = Job(
        topology,
        [table for _, table in pairs],
        batch_size=log.batch_size,
        optimizer=optimizer,
        cost_model="torchrec",
        constraints={table.name: default_constraints(logged, topology.device) for logged, table in pairs},
        inference=any(logged.kernel is ComputeKernel.QUANT for logged in log.tables),
    )
    placed = [(logged, rebuild_placement(logged, table, topology)) for logged, table in pairs]
    placements = tuple(sorted((placement for _, placement in placed), key=lambda each: job.table_index[each.table]))
    check_legal(job, placements)
    if not given:
        job = replace(job, topology=fitted_topology(job, placed, notes))
    return priced_plan(job, placements)


def _optimizer(log: PlannerLog, notes: list[str]) -> Optimizer:
    shown = optimizer_of(log)
    if shown is None:
        notes.append(f"The log does not show the optimizer, so it is taken to be {DEFAULT_OPTIMIZER}.")
    elif shown is Optimizer.SGD:
        notes.append("The log counts no optimizer state, so the optimizer is taken to be sgd; it omits `fused_params`.")
    else:
        notes.append(f"By the size of its state, the optimizer is {shown}.")
    return shown or DEFAULT_OPTIMIZER
