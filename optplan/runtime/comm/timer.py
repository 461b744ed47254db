"""Runs the phases of a step: overlapped, or one at a time against the clock."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from optplan.models.step.phases import PhaseKey
from optplan.runtime.comm.ranks import Ranks, synchronize

Task = Iterator[None]
"""A phase's work, which yields whenever it has started some communication and would next wait for it."""


class Scheduler:
    """Lets all phases communicate at once, in the same collectives."""

    separates_phases = False

    @contextmanager
    def phase(self, key: PhaseKey) -> Iterator[None]:
        yield

    def run(self, tasks: Iterable[tuple[PhaseKey, Task]]) -> None:
        """Takes the tasks in turns, so that every rank starts its collectives in the same order."""
        waiting = [task for _, task in tasks]
        while waiting:
            waiting = [task for task in waiting if next(task, True) is None]


class PhaseTimer(Scheduler):
    """Starts each phase at a barrier and runs it alone, as the planner's model does.

    `seconds` has this rank's total in each phase. The phase itself lasts as long as it does on the slowest rank.
    """

    separates_phases = True

    def __init__(self, ranks: Ranks, device: torch.device) -> None:
        self._ranks, self._device = ranks, device
        self.seconds: dict[PhaseKey, float] = defaultdict(float)

    @contextmanager
    def phase(self, key: PhaseKey) -> Iterator[None]:
        synchronize(self._device)
        self._ranks.barrier()
        start = time.perf_counter()
        yield
        synchronize(self._device)
        self.seconds[key] += time.perf_counter() - start

    def run(self, tasks: Iterable[tuple[PhaseKey, Task]]) -> None:
        for key, task in tasks:
            with self.phase(key):
                super().run([(key, task)])
