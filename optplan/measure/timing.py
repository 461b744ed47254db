"""Times plans on the runtime. Every function here is collective, and returns the same figures on all ranks."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle

import numpy as np
import torch
from torch import Tensor

from optplan.measure.steal import TOLERABLE_STEAL, StealMeter
from optplan.models.common.arrays import Floats
from optplan.models.common.enums import Device
from optplan.models.inputs.job import Job
from optplan.models.step.phases import Phase
from optplan.plan import Plan
from optplan.runtime.comm.ranks import Ranks, synchronize
from optplan.runtime.embeddings import ShardedEmbeddings
from optplan.runtime.inputs.batch import Batch
from optplan.runtime.synthetic import random_batch

_BATCHES = 11  # with few, a step would find its rows in the processor's cache from the last time round

Task = Callable[[], object]
Progress = Callable[[float], object]
"""Called between measurements with the part that is done, from 0 to 1."""


@dataclass(frozen=True)
class Timing:
    """Median milliseconds. `step_ms` is of steps as they really run, and `phases` of steps with barriers in them."""

    step_ms: float
    phases: tuple[Phase, ...]


class Workload:
    """This rank's synthetic batches for a job, and gradients that are built once for each."""

    def __init__(self, job: Job) -> None:
        self.device = torch.device("cuda" if job.topology.device is Device.CUDA else "cpu")
        seeds = range(_BATCHES * Ranks().rank, _BATCHES * (Ranks().rank + 1))
        batches = [_moved(random_batch(job.tables, job.batch_size, seed=seed), self.device) for seed in seeds]
        self.batches = cycle(batches)
        self._noise = torch.empty(0, device=self.device)
        self._gradients: dict[tuple[torch.Size, ...], list[Tensor]] = {}

    def step(self, forward: Callable[[Batch], dict[str, Tensor]]) -> None:
        """Forward on the next batch, and backward if the outputs can take it."""
        outputs = [output for output in forward(next(self.batches)).values() if output.requires_grad]
        shapes = tuple(output.shape for output in outputs)
        if shapes not in self._gradients:  # those of sequence tables differ from batch to batch
            sizes = [shape.numel() for shape in shapes]
            if len(self._noise) < sum(sizes):
                self._noise = torch.rand(sum(sizes) * 9 // 8, device=self.device)
            parts = self._noise[: sum(sizes)].split_with_sizes(sizes)
            self._gradients[shapes] = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
        if outputs:
            torch.autograd.backward(outputs, self._gradients[shapes])


def time_plans(
    plans: Sequence[Plan], rounds: int = 3, steps: int = 3, phase_steps: int = 3, progress: Progress | None = None
) -> list[Timing]:
    """Times plans of one job in turns, so that a drift in the machine's speed falls on all alike."""
    workload, tables = Workload(plans[0].job), plans[0].job.tables
    weights = {table.name: torch.full([1, 1], 0.1).expand(table.rows, table.dim) for table in tables}  # quick to load
    with ExitStack() as stack:
        modules = [stack.enter_context(closing(ShardedEmbeddings(plan, weights=weights))) for plan in plans]
        tasks = [partial(workload.step, module) for module in modules]
        step_ms = time_in_turns(tasks, rounds, steps, workload.device, progress)
        return [
            Timing(float(ms), time_phases(module, workload, phase_steps) if phase_steps else ())
            for module, ms in zip(modules, step_ms, strict=True)
        ]


def time_in_turns(
    tasks: Sequence[Task], rounds: int, repeats: int, device: torch.device, progress: Progress | None = None
) -> Floats:
    """Each task's median milliseconds on the slowest rank.

    A round that lost much to steal is timed again, up to twice the rounds in all, and the calmest rounds count.
    """
    seconds: list[Floats] = []
    steal, calm = [], 0
    while calm < rounds and len(seconds) < 2 * rounds:
        meter = StealMeter()
        seconds.append(_time_round(tasks, repeats, device, seed=len(seconds)))
        steal.append(meter.read())
        calm += steal[-1] <= TOLERABLE_STEAL
        if progress is not None:
            progress(max(calm, len(seconds) / 2) / rounds)
    calmest = np.stack(seconds, axis=1)[:, np.argsort(steal)[:rounds]]
    return steady_medians(1000 * np.max(Ranks().gather(calmest), axis=0))


def steady_medians(ms: Floats) -> Floats:
    """The median of each task, from its times by round and run, with every round brought to the usual pace."""
    pace = np.exp(np.log(np.median(ms, axis=2)).mean(axis=0))
    return np.median(ms * (np.median(pace) / pace)[:, None], axis=(1, 2))


def time_phases(embeddings: ShardedEmbeddings, workload: Workload, steps: int) -> tuple[Phase, ...]:
    """Each rank's median milliseconds in each phase, with a barrier before every one."""
    workload.step(embeddings)
    samples = []
    for _ in range(steps):
        with embeddings.timed() as timer:
            workload.step(embeddings)
        samples.append(timer.seconds)
    by_rank = Ranks().gather({str(key): 1000 * float(np.median([s[key] for s in samples])) for key in samples[0]})
    return tuple(Phase(name, tuple(times[name] for times in by_rank)) for name in by_rank[0])


def _time_round(tasks: Sequence[Task], repeats: int, device: torch.device, seed: int) -> Floats:
    """Seconds by task and run. A task's turn starts with one more run, to warm the caches."""
    ranks, seconds = Ranks(), np.zeros((len(tasks), repeats))
    for index in np.random.default_rng(seed).permutation(len(tasks)):
        tasks[index]()
        for repeat in range(repeats):
            synchronize(device)
            ranks.barrier()
            start = time.perf_counter()
            tasks[index]()
            synchronize(device)
            seconds[index, repeat] = time.perf_counter() - start
    return seconds


def _moved(batch: Batch, device: torch.device) -> Batch:
    weights = None if batch.weights is None else batch.weights.to(device)
    return replace(batch, ids=batch.ids.to(device), lengths=batch.lengths.to(device), weights=weights)
