"""Searches again and again, from the incumbent and from the engine's choices."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from operator import itemgetter

import numpy as np

from optplan.models.problem.problem import Assignment
from optplan.solvers.heuristics.dive import Diver
from optplan.solvers.search.annealing import Schedule, draw_schedule
from optplan.solvers.search.pooled import Packing
from optplan.solvers.search.searcher import Searcher

_GROWTH = 1.25
_NEAR = 1.04  # a search from another outline may yet win if that is within this of the incumbent
_PROMISING = 1.004
_LONGEST = 0.25  # of the whole run
# A tournament's rounds have so many entrants, for so many short searches each, from at most this softness.
_AMONG_HINTS = ((8, 1, 0.06), (3, 1.5, 0.01), (1, 2, 0.004))
_AMONG_DIVES = ((10, 1 / 8, 0.02), (3, 1, 0.02), (1, 2, 0.01))
_TOURNAMENT = sum(entrants * length for entrants, length, _ in _AMONG_HINTS)
_RECENT_HINTS = 20
_SLACKS = (1.05, 1.15)  # of the longest pieces, for each of the two searchers
_WAITS_FOR_A_HINT = 0.5  # while this much of a run is left, the second core keeps ready for its one long search
_AFRESH = 2  # a search of this many short ones has time to place all pieces anew


def first_search(searcher: Searcher) -> None:
    if start := searcher.incumbent.assignment or searcher.incumbent.closest:
        searcher.search(start, Schedule(first=1e-2), searcher.short_work / 3)


def search_from_hint(searcher: Searcher, hint: Assignment) -> None:
    schedule = Schedule(first=10 ** searcher.random.uniform(-2.7, -1.7))
    objective, found = searcher.search(hint, schedule, searcher.short_work)
    if objective == np.inf:  # a relaxation fills memory to the brim, and the last overflows are slow to go
        searcher.search(found, Schedule(first=1e-2), searcher.short_work / 2)


def probe(searcher: Searcher, choice: Assignment | None) -> None:
    """Tries a new choice of candidates with a very short search, and goes on only if few others did as well."""
    if not choice or searcher.reached_from(choice):
        return
    objective, found = searcher.search(choice, Schedule(first=1e-2), searcher.short_work / 8)
    searcher.best_probe = min(searcher.best_probe, objective)
    if objective <= searcher.best_probe * _PROMISING:
        searcher.search(found, Schedule(first=3e-3), searcher.short_work / 2)


def _new_choice(searcher: Searcher) -> Assignment | None:
    """A relaxation's choice that is still untried, or one made afresh under a random guess of how well it will pack."""
    incumbent, random = searcher.incumbent, searcher.random
    untried = [hint for hint in incumbent.hints if not searcher.reached_from(hint)]
    if untried and random.random() < 0.2:
        return untried[0]
    start = incumbent.hints[-1] if incumbent.hints and random.random() < 0.3 else None
    if (start := start or incumbent.assignment or incumbent.closest) and not searcher.done:
        packing = Packing(10 ** random.uniform(-1.5, 0), random.choice([np.inf, np.inf, 0.6, 0.6, 0.35]))
        return searcher.choose(start, packing, searcher.short_work / 6)
    return None


def _rivals(searcher: Searcher) -> list[Assignment]:
    """The best result for each set of setups that may yet win, the best first."""
    elite = sorted(searcher.elite.values(), key=itemgetter(0))
    return [found for ms, found in elite if ms < searcher.incumbent.objective * _NEAR]


def _early_one(searcher: Searcher, starts: list[Assignment]) -> Assignment:
    return starts[min(searcher.random.geometric(0.6), len(starts)) - 1]


def restart(searcher: Searcher, number: int, longest: float = float("inf")) -> None:
    """Runs the nth search of a series in which they grow longer. It starts from a good assignment or a late hint."""
    incumbent, random = searcher.incumbent, searcher.random
    start = incumbent.assignment or incumbent.closest
    if longest >= searcher.short_work and (draw := random.random()) < 0.6:
        hints = [hint for hint in incumbent.hints[::-1] if searcher.reached_from(hint) <= incumbent.objective * _NEAR]
        starts = hints if draw < 0.3 else _rivals(searcher)[1:]
        start = _early_one(searcher, starts) if starts else start
    work = min(searcher.short_work * _GROWTH ** min(number, 100), _LONGEST * searcher.budget.work, longest)
    if start and work >= _AFRESH * searcher.short_work and random.random() < 0.3:
        start = replace(start, starts=np.full_like(start.starts, -1))  # only then do large pieces change hosts
    if start:
        work = work if searcher.budget.timed else min(work, searcher.budget.left())
        searcher.search(start, draw_schedule(searcher.problem, random), work)


def tournament(searcher: Searcher, field: list[Assignment], rounds: Sequence[tuple[int, float, float]]) -> None:
    """Searches from several starts, and then ever longer and cooler from the better results.

    A search settles early on which hosts hold the large pieces, so many starts find more than one long search does.
    """
    random = searcher.random
    for entrants, length, softest in rounds:
        results = []
        for start in field[:entrants]:
            schedule = Schedule(softest * 10 ** random.uniform(-0.7, 0), 1e-4, 10 ** random.uniform(-1.2, 0))
            results.append(searcher.search(start, schedule, length * searcher.short_work))
        field = [found for _, found in sorted(results, key=itemgetter(0))]


def _recent_hints(searcher: Searcher) -> list[Assignment]:
    incumbent = searcher.incumbent
    starts = [incumbent.assignment or incumbent.hints[-1], *incumbent.hints[-_RECENT_HINTS:]]
    return [starts[index] for index in searcher.random.integers(len(starts), size=_AMONG_HINTS[0][0])]


def _dives(searcher: Searcher) -> list[Assignment]:
    diver, starts = Diver(searcher), list(filter(None, [searcher.incumbent.assignment, *_rivals(searcher)]))
    return list(filter(None, (diver.dive(_early_one(searcher, starts)) for _ in range(_AMONG_DIVES[0][0]))))


def search_at_length(searcher: Searcher, slack: float) -> None:
    """Gives all that is left to one search from the relaxation's choice, and any rest to the incumbent."""
    incumbent, work = searcher.incumbent, max(searcher.budget.left(), searcher.short_work)
    if searcher.reached_from(hint := incumbent.hints[-1]):
        start = incumbent.assignment or incumbent.closest or hint
        searcher.search(start, Schedule(first=3e-4, hurries=True), work, slack)
    else:  # memory begins cheap, or every overflow is mended by offloading, and few such tables find their way back
        searcher.search(hint, Schedule(first=1e-2, memory_price=1 / searcher.problem.ranks, hurries=True), work, slack)


def explore_and_restart(searcher: Searcher, number: int, reads_clock: bool = False) -> None:
    """Explores often at first. A searcher that reads the clock stops that, and shortens its searches, near the end."""
    budget = searcher.budget
    left = budget.left() if reads_clock else budget.work - budget.spent
    if searcher.cannot_settle and searcher.incumbent.hints:
        search_at_length(searcher, _SLACKS[reads_clock])
        return
    if searcher.cannot_settle and reads_clock and left > _WAITS_FOR_A_HINT * budget.work:
        restart(searcher, number, searcher.short_work / 4)
        return
    for hint in searcher.incumbent.hints[-1:]:
        probe(searcher, hint)
    if searcher.problem.setup_cost.any() and left > 0.3 * budget.work:
        for _ in range(5 if number < 3 else 2):
            probe(searcher, _new_choice(searcher))
    may_dive = (number or reads_clock) and not searcher.done  # the leader's bound comes first
    if may_dive and _TOURNAMENT * searcher.short_work / 2 < left and Diver.may_help(searcher):
        tournament(searcher, _dives(searcher), _AMONG_DIVES)
    elif number % 3 and searcher.incumbent.hints and _TOURNAMENT * searcher.short_work < left:
        tournament(searcher, _recent_hints(searcher), _AMONG_HINTS)
    restart(searcher, number, max(0.6 * budget.left(), 0.01) if reads_clock else np.inf)


def restart_until_stopped(searcher: Searcher) -> None:
    """This is the second core's work. It reads the clock, so only a run that times out uses what it finds."""
    for number in count():
        if searcher.done:
            return
        explore_and_restart(searcher, number, reads_clock=True)
