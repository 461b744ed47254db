"""Times plans on the runtime. Every function here is collective, and returns the same figures on all ranks."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from optplan.measure.clock import Progress, Task, time_in_turns
from optplan.measure.workload import Workload
from optplan.models.costs.replicas import averages
from optplan.models.step.phases import Phase, PhaseKey, Stage
from optplan.plan import Plan
from optplan.runtime.comm.ranks import Ranks
from optplan.runtime.embeddings import ShardedEmbeddings

_LONGEST_PERIOD = 256  # steps; replicas that are averaged less often are timed as if it were this often


@dataclass(frozen=True)
class Timing:
    """Median milliseconds. `step_ms` is of steps as they really run, and `phases` of steps with barriers in them."""

    step_ms: float
    phases: tuple[Phase, ...]


def time_plans(
    plans: Sequence[Plan], rounds: int = 3, steps: int = 3, phase_steps: int = 3, progress: Progress | None = None
) -> list[Timing]:
    """Times plans of one job in turns, so that a drift in the machine's speed falls on all alike.

    All are in memory at once, and none is pipelined, as its prefetch would run into the next one's turn.
    """
    workload = Workload(plans[0].job.but(pipelined=False))
    with ExitStack() as stack:
        modules = [stack.enter_context(closing(embeddings_to_time(plan))) for plan in plans]
        tasks = list(map(workload.step_of, modules))
        step_ms = time_in_turns(tasks, rounds, steps, workload.device, progress)
        return [
            Timing(float(ms), time_phases(module, task, phase_steps) if phase_steps else ())
            for module, task, ms in zip(modules, tasks, step_ms, strict=True)
        ]


def embeddings_to_time(plan: Plan, **options: Any) -> ShardedEmbeddings:
    """All their weights are equal, which makes them quick to load."""
    tables = (table for table in plan.job.tables if not table.is_raw)
    weights = {table.name: torch.full([1, 1], 0.1).expand(table.rows, table.dim) for table in tables}
    return ShardedEmbeddings(plan, 0.01, weights=weights, **options)


def time_phases(embeddings: ShardedEmbeddings, step: Task, steps: int) -> tuple[Phase, ...]:
    """Each rank's median milliseconds in each phase, with a barrier before every one."""
    step()
    samples = []
    for _ in range(steps):
        with embeddings.timed() as timer:
            step()
        samples.append(timer.seconds)
    seconds = {str(key): float(np.median([s[key] for s in samples])) for key in samples[0]}
    if averages(embeddings.plan.job) and embeddings.plan.job.sync_every > 1:
        seconds[Stage.REPLICA_SYNC.value] = _averaging_seconds(embeddings, step)
    by_rank = Ranks().gather(seconds)
    return tuple(Phase(name, tuple(1000 * times[name] for times in by_rank)) for name in by_rank[0])


def _averaging_seconds(embeddings: ShardedEmbeddings, step: Task) -> float:
    """One averaging, spread over the steps before it as in a plan's phase. A median would miss it."""
    period = min(embeddings.plan.job.sync_every, _LONGEST_PERIOD)
    embeddings.sync()
    with embeddings.timed() as timer:
        for _ in range(period):
            step()
        embeddings.sync()
    return timer.seconds[PhaseKey(Stage.REPLICA_SYNC)] / period
