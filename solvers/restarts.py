"""Searches again and again, from the best assignment and from the engine's choices."""

import numpy as np

from optplan.models.problem import Assignment
from optplan.solvers.lane import Lane
from optplan.solvers.search.annealing import Schedule

_GROWTH = 1.25
_LONGEST = 0.25  # of the whole run


def search_from_hint(lane: Lane, hint: Assignment) -> None:
    """Starts sharp, so that the search packs the engine's choice before it doubts it."""
    if not lane.done:
        lane.search(hint, Schedule(first=1e-3), lane.short_work)


def restart(lane: Lane, number: int) -> None:
    """The nth search of a series in which they grow longer. No one schedule suits every problem, so each is drawn."""
    record, random = lane.record, lane.random
    start = record.assignment or record.closest
    if record.hints and random.random() < 0.5:
        start = record.hints[max(-random.geometric(0.6), -len(record.hints))]
    if start is None:
        return
    schedule = Schedule(
        first=float(np.exp(random.uniform(np.log(2e-4), np.log(3e-2)))), heat=random.choice([0.03, 0.1, 0.3])
    )
    work = min(lane.short_work * _GROWTH ** min(number, 100), _LONGEST * lane.budget.work)
    left = lane.budget.left()
    lane.search(start, schedule, work if lane.budget.timed else min(work, left))


def scout(lane: Lane) -> None:
    """The second core's work. It reads the shared record and the clock, so only a run that times out uses its finds."""
    number = 0
    while not lane.budget.over():
        restart(lane, number)
        number += 1
