"""The planner's entry point."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from optplan.models.common.enums import Optimizer, Runtime
from optplan.models.common.text_files import FilePath
from optplan.models.common.units import Amount
from optplan.models.inputs.constraints import Constraints
from optplan.models.inputs.job import JOB_OPTIONS, Job
from optplan.models.inputs.profile import Profile
from optplan.models.inputs.table import Table
from optplan.models.inputs.topology import Topology
from optplan.models.problem.moves import move_budget
from optplan.models.step.perf_models import PerfModel
from optplan.plan import Plan
from optplan.planning.layouts import checked_keep_layout
from optplan.planning.steps import answer
from optplan.planning.task import Task
from optplan.result.priced_plan import require_plan
from optplan.solvers.control.settings import Progress, Settings
from optplan.store import PlanStore
from optplan.store.replay import as_store, cost_model_for


def optimize(
    topology: Topology | Job,
    tables: Iterable[Table] | None = None,
    *,
    batch_size: int | None = None,
    optimizer: Optimizer | str | None = None,
    constraints: Mapping[str, Constraints] | None = None,
    inference: bool | None = None,
    perf_model: PerfModel | str | None = None,
    profile: Profile | FilePath | None = None,
    cost_model: str | None = None,
    pipelined: bool | None = None,
    dense_ms: float | None = None,
    wire: str | None = None,
    replicas: int | str | None = None,
    sync_every: int | None = None,
    balance_memory: bool | None = None,
    runtime: Runtime | str | None = None,
    exact_training: bool | None = None,
    dense_bytes: Amount | None = None,
    solver: str = "auto",
    time_limit: float = 10.0,
    seed: int = 0,
    work_limit: float | None = None,
    gap_limit: float | None = None,
    tolerance: float = 0.02,
    progress: Callable[[Progress], object] | None = None,
    store: PlanStore | FilePath | None = None,
    previous: Plan | None = None,
    max_moved: Amount | None = None,
    keep_layout: bool = False,
    features_by_name: bool | None = None,
) -> Plan:
    """Finds the plan with the shortest critical path, and a lower bound on every plan's.

    A table leaves the fast memory only if its constraints ask for that, or if the job does not otherwise fit.
    Ctrl-C returns the best plan so far.

    Args:
        topology: The cluster, or a whole job from `read_job` or `examples.load`, which the other arguments override.
        batch_size: Samples per rank. Default 512.
        optimizer: "sgd", "adagrad", "rowwise_adagrad" (the default) or "adam". A table may have its own.
        constraints: By a table's name, or by a glob.
        inference: Plans quantised kernels and no backward phases.
        perf_model: "critical_path" (the default), "busiest_rank" or a `PerfModel`.
        profile: Measured traffic, which replaces the tables' pooling factors.
        cost_model: "hardware" or "torchrec". The default is the topology's calibration, or else "hardware".
        pipelined: Ids and cache misses travel during the step before, and count only as far as they outlast it.
        dense_ms: What the rest of the model takes in a step. `critical_path_ms` leaves it out.
        wire: "bf16" or "fp16" sends outputs and gradients in 16 bits, which changes the numbers. Default "fp32".
        replicas: How many runs of consecutive ranks each hold a whole copy of the tables, or "auto". Default 1.
        sync_every: The steps between two averagings of the replicas. Default 1.
        balance_memory: The result has the lowest peak memory found within `tolerance` of the best plan.
        runtime: What will run the plan, which decides its costs and its legal shapes: "optplan" (the default), for
            `shard` and `ShardedEmbeddings`, or "torchrec", for `to_sharding_plan`.
        exact_training: By default, columns are split under row-wise Adagrad, which changes training, only where a
            table's constraints ask for it or nothing else fits. With `False` they are split wherever that is faster.
        dense_bytes: What the rest of the model takes of each rank's fast memory, such as "12 GiB". Default 0.
        solver: "auto", "greedy", "lp" or "cpsat".
        time_limit: Seconds.
        work_limit: Replaces the clock with a fixed amount of work, so that the plan does not depend on the machine's
            speed. One unit takes about a second.
        gap_limit: The search stops once the plan is proved to be within this part of the best. Default 0.001.
        tolerance: The part of the critical path that may be given up for less memory or fewer moved bytes.
        progress: Called a few times a second with the best plan's time and the bound.
        store: Replays the plan that it holds for these inputs, or else keeps the new one.
        previous: The plan in use. The result moves least from it among those within `tolerance` of the best.
        max_moved: With `previous`: the result is the best plan that moves at most this, such as "10 GiB".
        keep_layout: With `previous`: every table keeps the keys and shapes that it has in a TorchRec checkpoint, and
            each `KeyedTensor` keeps the order of its keys.
        features_by_name: The model reads its pooled features by name, so that order may change.

    Raises:
        InvalidInput: An argument is wrong.
        Infeasible: It is proved that no plan fits, or, where the message says so, none made of the candidates.
        NoPlanFound: The time ran out before a plan was found.
        PlanMismatch: The stored plan for these inputs can no longer be used.
    """
    arguments = locals()
    job = as_job(topology, tables, **{option: arguments[option] for option in JOB_OPTIONS})
    settings = Settings(solver, time_limit, seed, work_limit, tolerance, progress, gap_limit=job.gap_limit)
    if previous is not None:
        require_plan("previous", previous)
    budget, keep_layout = move_budget(previous, max_moved), checked_keep_layout(keep_layout, previous)

    store = as_store(store)
    return answer(Task(cost_model_for(store, job), settings, previous, budget, keep_layout), store)


def as_job(topology: Topology | Job, tables: Iterable[Table] | None = None, **options: Any) -> Job:
    """A job from `optimize`'s arguments, of which those that are `None` were not given."""
    options["tables"] = tables
    given = {key: value for key, value in options.items() if value is not None}
    if isinstance(topology, Job):
        return replace(topology, **given) if given else topology
    return Job(topology, given.pop("tables", ()), **given)
