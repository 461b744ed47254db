"""One core's share of a solve."""

from collections.abc import Callable

import numpy as np

from optplan.models.problem import Assignment
from optplan.solvers.budget import Budget
from optplan.solvers.presolve import Reduced, fitting, promising, reduce
from optplan.solvers.record import Record
from optplan.solvers.search.annealing import Schedule, anneal, work_per_step
from optplan.solvers.search.space import Space

_DETOUR = 1.03  # a search may pass through candidates that are this much too dear for the best plan
_STEPS_PER_ITEM, _FEWEST_STEPS = 400, 30_000


class Lane:
    """Takes its decisions from its own `record` and its own random numbers."""

    def __init__(self, record: Record, budget: Budget, seed: list[int]) -> None:
        self.record, self.budget = record, budget
        self.problem = record.problem
        self.random = np.random.default_rng(seed)
        self._fitting = fitting(self.problem)
        self._searched: tuple[float, Reduced, Space] | None = None

    @property
    def done(self) -> bool:
        return self.record.proved or self.budget.over()

    @property
    def short_work(self) -> float:
        """The least work for which a search is worth starting."""
        items = len(self.problem.item_kind)
        steps = min(_FEWEST_STEPS, 2000 * items) + _STEPS_PER_ITEM * items
        return min(steps * work_per_step(self.problem), self.budget.work / 10)

    def reduced(self, margin: float = 1.0) -> Reduced:
        """The problem without the candidates that cannot come within `margin` of the best assignment."""
        return reduce(self.problem, self._fitting & promising(self.problem, self.record.objective * margin))

    def seed(self) -> int:
        return int(self.random.integers(2**31))

    def search(
        self, start: Assignment, schedule: Schedule, work: float, hurry: Callable[[], float] = lambda: 0
    ) -> None:
        if self._searched is None or self.record.objective * _DETOUR < self._searched[0]:
            reduced = self.reduced(_DETOUR)
            self._searched = self.record.objective, reduced, Space(reduced.problem)
        _, reduced, space = self._searched

        def stop(objective: float) -> bool:
            return self.budget.halted() or objective <= self.record.bound * (1 + 1e-9)

        start = reduced.lower(start, space.prices.cheapest)
        self.record.offer(reduced.lift(anneal(space, start, schedule, work, self.seed(), stop, hurry=hurry)))
        self.budget.spent += work
