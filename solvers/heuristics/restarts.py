"""Searches again and again, from the incumbent and from the engine's choices."""

from itertools import count

from optplan.models.problem.problem import Assignment
from optplan.solvers.search.annealing import Schedule, draw_schedule
from optplan.solvers.search.searcher import Searcher

_GROWTH = 1.25
_LONGEST = 0.25  # of the whole run


def first_search(searcher: Searcher) -> None:
    if start := searcher.incumbent.assignment or searcher.incumbent.closest:
        searcher.search(start, Schedule(first=1e-2), searcher.short_work / 3)


def search_from_hint(searcher: Searcher, hint: Assignment) -> None:
    """Starts sharp, so that the search packs the engine's choice before it doubts it."""
    searcher.search(hint, Schedule(first=2e-3), searcher.short_work)


def restart(searcher: Searcher, number: int, longest: float = float("inf")) -> None:
    """Runs the nth search of a series in which they grow longer."""
    incumbent, random = searcher.incumbent, searcher.random
    start = incumbent.assignment or incumbent.closest
    if incumbent.hints and longest >= searcher.short_work and random.random() < 0.5:
        start = incumbent.hints[-min(random.geometric(0.6), len(incumbent.hints))]
    work = min(searcher.short_work * _GROWTH ** min(number, 100), _LONGEST * searcher.budget.work, longest)
    if start:
        searcher.search(
            start,
            draw_schedule(searcher.problem, random),
            work if searcher.budget.timed else min(work, searcher.budget.left()),
        )


def restart_until_stopped(searcher: Searcher) -> None:
    """This is the second core's work. It reads the clock, so only a run that times out uses what it finds."""
    for number in count():
        if searcher.done:
            return
        restart(searcher, number, longest=max(0.6 * searcher.budget.left(), 0.01))
