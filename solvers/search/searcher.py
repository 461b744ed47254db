"""One core's share of a solve."""

import numpy as np

from optplan.models.common.arrays import Floats
from optplan.models.problem.problem import Assignment
from optplan.solvers.control.budget import Budget
from optplan.solvers.control.incumbent import Record
from optplan.solvers.presolve.reductions import Reduced, promising, reduce
from optplan.solvers.search.annealing import Limits, Schedule, anneal, short_work
from optplan.solvers.search.space import Space

_DETOUR = 1.03  # a search may pass through candidates that are this much too dear for the best plan


class Lane:
    """Takes its decisions from its own `record` and its own random numbers. `floor` is from `presolve.floors`."""

    def __init__(self, record: Record, floor: Floats, budget: Budget, seed: list[int]) -> None:
        self.record, self.floor, self.budget = record, floor, budget
        self.problem = record.problem
        self.random = np.random.default_rng(seed)
        self._searched: tuple[float, Reduced, Space] | None = None

    @property
    def done(self) -> bool:
        return self.record.proved or self.budget.over()

    @property
    def short_work(self) -> float:
        return min(short_work(self.problem), self.budget.work / 10)

    def reduced(self, margin: float = 1.0) -> Reduced:
        """The problem without the candidates that cannot come within `margin` of the best assignment."""
        return reduce(self.problem, promising(self.floor, self.record.objective * margin))

    def seed(self) -> int:
        return int(self.random.integers(2**31))

    def space(self) -> tuple[Reduced, Space]:
        """What to search. It shrinks as the best assignment improves."""
        if self._searched is None or self.record.objective * _DETOUR < self._searched[0]:
            objective, reduced = self.record.objective, self.reduced(_DETOUR)
            self._searched = objective, reduced, Space(reduced.problem)
        return self._searched[1:]

    def search(self, start: Assignment, schedule: Schedule, work: float) -> None:
        if self.done:
            return
        reduced, space = self.space()
        start, limits = reduced.lower(start, space.prices.cheapest), Limits(good_enough=self.record.bound * (1 + 1e-6))
        self.record.offer(reduced.lift(anneal(space, start, schedule, work, self.seed(), self.budget, limits)))
        self.budget.spent += work
