"""Searches again and again, from the best assignment and from the engine's choices."""

from itertools import count

from optplan.models.problem.problem import Assignment
from optplan.solvers.search.annealing import Schedule, draw_schedule
from optplan.solvers.search.searcher import Lane

_GROWTH = 1.25
_LONGEST = 0.25  # of the whole run


def first_search(lane: Lane) -> None:
    if start := lane.record.assignment or lane.record.closest:
        lane.search(start, Schedule(first=1e-2), lane.short_work / 3)


def search_from_hint(lane: Lane, hint: Assignment) -> None:
    """Starts sharp, so that the search packs the engine's choice before it doubts it."""
    lane.search(hint, Schedule(first=2e-3), lane.short_work)


def restart(lane: Lane, number: int, longest: float = float("inf")) -> None:
    """The nth search of a series in which they grow longer."""
    record, random = lane.record, lane.random
    start = record.assignment or record.closest
    if record.hints and longest >= lane.short_work and random.random() < 0.5:
        start = record.hints[-min(random.geometric(0.6), len(record.hints))]
    work = min(lane.short_work * _GROWTH ** min(number, 100), _LONGEST * lane.budget.work, longest)
    if start:
        lane.search(
            start, draw_schedule(lane.problem, random), work if lane.budget.timed else min(work, lane.budget.left())
        )


def scout(lane: Lane) -> None:
    """The second core's work. It reads the shared record and the clock, so only a run that times out uses its finds."""
    for number in count():
        if lane.done:
            return
        restart(lane, number, longest=max(0.6 * lane.budget.left(), 0.01))
