"""The one timer. Every function that reads the clock is collective."""

import time
from collections.abc import Callable, Sequence

import numpy as np
import torch

from optplan.measure.steal import TOLERABLE_STEAL, StealMeter
from optplan.models.common.arrays import Floats
from optplan.runtime.comm.ranks import Ranks, synchronize

Task = Callable[[], object]
Progress = Callable[[float], object]
"""Called between measurements with the part that is done, from 0 to 1."""


def time_once(task: Task, device: torch.device, ranks: Ranks) -> float:
    """This rank's seconds for a task that all ranks start together."""
    synchronize(device)
    ranks.barrier()
    start = time.perf_counter()
    task()
    synchronize(device)
    return time.perf_counter() - start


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


def _time_round(tasks: Sequence[Task], repeats: int, device: torch.device, seed: int) -> Floats:
    """Seconds by task and run. A task's turn starts with one more run, to warm the caches."""
    ranks, seconds = Ranks(), np.zeros((len(tasks), repeats))
    for index in np.random.default_rng(seed).permutation(len(tasks)):
        tasks[index]()
        seconds[index] = [time_once(tasks[index], device, ranks) for _ in range(repeats)]
    return seconds
