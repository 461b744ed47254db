"""Lowers the peak of the first memory, by searching under ever lower caps on it."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from optplan.models.problem.problem import Assignment, Problem
from optplan.solvers.control.budget import Budget
from optplan.solvers.control.result import Termination
from optplan.solvers.control.supervisor import supervise
from optplan.solvers.heuristics.tidy import tidy
from optplan.solvers.presolve.reductions import Reduced, candidate_bounds, promising, quick_bound, reduce
from optplan.solvers.search.annealing import Limits, anneal, draw_schedule, short_work
from optplan.solvers.search.space import SearchSpace

_FEWEST_ROUNDS, _MOST_ROUNDS = 6, 24
_LAYOUT_WORK, _LAYOUT_WORK_PER_LOAD = 0.01, 1e-6  # of both searches of a round, which cannot be cut short
_NARROW = 3e-3  # of the peak
_TIDY_SHARE = 0.05


def capped(problem: Problem, cap: float) -> Problem:
    """The same problem, in which no rank may use more than `cap` of the first memory."""
    return replace(problem, capacity=np.vstack([np.minimum(problem.capacity[0], cap), problem.capacity[1:]]))


def balance(
    problem: Problem, fastest: Assignment, ceiling: float, budget: Budget, seed: int
) -> tuple[Assignment, Termination]:
    """The assignment with the lowest peak that it finds among those up to `ceiling`, as `fastest` is."""
    keep = promising(candidate_bounds(problem), ceiling)
    keep[fastest.choice] = True
    few = Reduced(problem.only(keep), keep)
    descent = _Descent(few.problem, few.lower(fastest, few.problem.first_candidate), ceiling, budget, seed)
    if supervise([descent.run], budget, lambda: None):
        return few.lift(descent.best), Termination.INTERRUPTED
    return few.lift(descent.best), Termination.TIME_LIMIT if descent.is_cut_short else Termination.FINISHED


class _Descent:
    """Each round tries two caps at once, which cut in three the range between a cap that failed and the best peak.

    A failed search proves nothing, so a range that has closed opens again. The clock decides only when to stop.
    """

    def __init__(self, problem: Problem, best: Assignment, ceiling: float, budget: Budget, seed: int) -> None:
        self.problem, self.best, self.ceiling, self.budget = problem, best, ceiling, budget
        self.random = np.random.default_rng(seed)
        self.layout = _LAYOUT_WORK + _LAYOUT_WORK_PER_LOAD * len(problem.loads.amount)
        self.tidy_work = min(_TIDY_SHARE * budget.work, short_work(problem) / 2)
        total = budget.work - self.tidy_work - self.layout
        rounds = np.clip(total // (short_work(problem) + self.layout), _FEWEST_ROUNDS, _MOST_ROUNDS)
        self.work = float(np.clip(total / rounds - self.layout, budget.work / 20 / rounds, 4 * short_work(problem)))
        self.is_cut_short = False

    def run(self) -> None:
        first, impossible, failed = self.best, 0.0, 0.0
        with ThreadPoolExecutor(2, thread_name_prefix="optplan") as pool:
            for _ in range(_MOST_ROUNDS):
                peak = self._peak(self.best)
                if impossible >= peak - 1 or not self._has_time(self.work + 2 * self.layout + self.tidy_work):
                    break
                caps = [failed + (peak - failed) * third for third in (1 / 3, 2 / 3)]
                if peak - failed < _NARROW * peak:
                    failed = max(impossible, peak * (1 - 10 ** self.random.uniform(-2.5, -0.5)))
                    caps = [(failed + peak) / 2, peak - 1]
                results = list(pool.map(self._search, caps, self.random.spawn(2)))
                self.budget.spent += self.layout + self.work * any(results)
                fitting = [each for each in results if each and self.problem.objective(each) <= self.ceiling]
                self.best = min([self.best, *fitting], key=self._peak)
                impossible = max([impossible, *(cap for cap, each in zip(caps, results, strict=True) if not each)])
                failed = max([impossible, *(cap for cap in (failed, *caps) if cap < self._peak(self.best))])
        if self.best is not first and self._has_time(self.tidy_work + self.layout):
            problem = capped(self.problem, self._peak(self.best))
            tidier = tidy(problem, self.best, self.tidy_work, self.budget)
            self.best = tidier if problem.objective(tidier) <= self.ceiling else self.best

    def _search(self, cap: float, random: np.random.Generator) -> Assignment | None:
        """The fastest assignment found under the cap, or `None` where a bound shows that none is fast enough."""
        problem = capped(self.problem, cap)
        bounds = candidate_bounds(problem)
        if quick_bound(problem, bounds) > self.ceiling:
            return None
        reduced = reduce(problem, promising(bounds, self.ceiling))
        space = SearchSpace(reduced.problem)
        start, schedule = reduced.lower(self.best, space.prices.cheapest), draw_schedule(problem, random)
        seed = int(random.integers(2**31))
        return reduced.lift(anneal(space, start, schedule, self.work, seed, self.budget, Limits()))

    def _has_time(self, work: float) -> bool:
        """Whether a step of this much work may begin. Against the clock, a search need not run to its end."""
        if self.budget.timed and time.perf_counter() + 2 * self.layout >= self.budget.deadline:
            self.is_cut_short = True
        is_spent = self.budget.spent > 0 and self.budget.spent + work > self.budget.work * (1 + 1e-9)
        return not (self.is_cut_short or is_spent or self.budget.stop.is_set())

    def _peak(self, assignment: Assignment) -> float:
        return float(self.problem.load_of(assignment)[self.problem.phases].max())
