"""Plans a job for each cluster of a sweep."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from optplan.models.common.enums import ComputeKernel
from optplan.models.common.errors import Infeasible, InvalidInput, NoPlanFound
from optplan.models.common.limits import MAX_BATCH_SIZE, MAX_RANKS
from optplan.models.common.validation import instance, one_or_many, whole_number
from optplan.models.costs.checker import check
from optplan.models.costs.registry import cost_model_of
from optplan.models.inputs.job import JOB_OPTIONS, Job
from optplan.plan import Plan
from optplan.planning.capacity import clusters
from optplan.planning.capacity.result import Sweep, SweepRow, offloaded_tables
from optplan.planning.optimize import as_job, optimize
from optplan.solvers.control.result import Termination
from optplan.solvers.control.settings import Progress, Settings


def sweep(
    job: Job,
    *,
    presets: Iterable[str] | str | None = None,
    world_sizes: Iterable[int] | int | None = None,
    global_batch: int | None = None,
    progress: Callable[[str, Progress], object] | None = None,
    **options: Any,
) -> Sweep:
    """Plans a job for each preset at each world size. A cluster that it does not fit is a row, and no error.

    It takes the keywords of `optimize`. The time limit is for each solve: one for a cluster, and a second without
    offloading unless the first shows whether that fits. Ctrl-C returns the rows so far.

    Args:
        presets: By default the job's own hardware.
        world_sizes: By default the job's.
        global_batch: The samples in a step of all ranks together. By default the job's.
        progress: Called with a cluster's name and the progress of its solve.
    """
    for key in options.keys() & {"store", "previous", "max_moved", "keep_layout"}:
        raise InvalidInput(f"sweep plans for each cluster afresh, and takes no {key}")
    job = as_job(instance("job", job, Job), **{key: options.pop(key) for key in JOB_OPTIONS if key in options})
    # What is wrong on every cluster is an error. After these checks, what one cluster rules out is a row.
    Settings(**{key: value for key, value in options.items() if key in Settings.__dataclass_fields__})
    cost_model_of(job).splits()
    own = job.topology
    sizes = one_or_many("world_sizes", own.world_size if world_sizes is None else world_sizes)
    sizes = sorted({whole_number("world_size", size, 1, MAX_RANKS) for size in sizes})
    total = job.batch_size * own.world_size if global_batch is None else global_batch
    total = whole_number("global_batch", total, 1, MAX_BATCH_SIZE * sizes[0])
    names = [clusters.preset_of(own)]
    if presets is not None:
        names = list(dict.fromkeys(str(name).strip().lower() for name in one_or_many("presets", presets)))
    clusters.tables_for(job, -(-total // sizes[0]))  # the largest batches are within the limit
    blanks = [SweepRow(name, clusters.resized(own, name, size), total) for name in names for size in sizes]

    rows: list[SweepRow] = []
    for blank in blanks:
        shown = partial(progress, str(blank)) if progress else None
        solver = _Solver(partial(optimize, progress=shown, **options))
        try:
            rows.append(solver.row(blank, partial(clusters.moved, job, blank.topology, blank.batch_size)))
        except InvalidInput as error:  # at first that is an option; later, a limit that a larger cluster passes
            if not any(row.plan for row in rows):
                raise
            rows.append(replace(blank, reason=str(error)))
        except KeyboardInterrupt:
            if not rows:
                raise
            break
        if solver.interrupted:
            break
    notes = list(clusters.assumptions(job, names, sizes, total))
    if len(rows) < len(blanks):
        notes.append(f"It was interrupted after {len(rows)} of {len(blanks)} clusters.")
    return Sweep(job, tuple(rows), tuple(notes))


class _Solver:
    def __init__(self, optimize: Callable[[Job], Plan]) -> None:
        self._optimize, self.interrupted = optimize, False

    def row(self, blank: SweepRow, make_job: Callable[[], Job]) -> SweepRow:
        plan, fits, reason = self._attempt(make_job)
        if fits is False or (plan and not offloaded_tables(plan)):
            return SweepRow(blank.preset, blank.topology, blank.global_batch, plan, plan, fits, fits, reason)
        within, fits_within, _ = self._attempt(lambda: _without_offloading(make_job()))
        if within:  # its own bound holds only for its own kernels
            model = cost_model_of(make_job()).with_replicas(within.replicas)
            bound = min(plan.lower_bound_ms if plan else 0.0, within.critical_path_ms)
            within = Plan(model.job, within.placements, check(model, within.placements), bound)
            if plan is None or within.critical_path_ms <= plan.critical_path_ms:
                plan, fits, reason = within, True, ""
        return SweepRow(blank.preset, blank.topology, blank.global_batch, plan, within, fits, fits_within, reason)

    def _attempt(self, make_job: Callable[[], Job]) -> tuple[Plan | None, bool | None, str]:
        """Returns a plan, whether there is one if that is known, and otherwise why not."""
        try:
            job = make_job()
            cost_model_of(job).splits()
        except InvalidInput as error:  # the constraints or the replicas rule out this cluster
            return None, False, str(error)
        if self.interrupted:
            return None, None, "interrupted"
        try:
            plan = self._optimize(job)
        except (Infeasible, NoPlanFound) as error:
            return None, False if isinstance(error, Infeasible) else None, str(error)
        self.interrupted = bool(plan.report and plan.report.termination == Termination.INTERRUPTED)
        return plan, True, ""


def _without_offloading(job: Job) -> Job:
    """Raises `InvalidInput` if a table's constraints allow no other kernel."""
    constraints = {}
    for table in job.tables:
        own = job.constraints_of(table.name)
        kernels = tuple(kernel for kernel in own.compute_kernels or ComputeKernel if not kernel.is_offloaded)
        constraints[table.name] = replace(own, compute_kernels=kernels)
    return replace(job, constraints=constraints)
