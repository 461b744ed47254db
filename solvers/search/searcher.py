"""One thread's local search."""

from itertools import cycle

import numpy as np

from optplan.models.common.arrays import Flags, Floats, Ints
from optplan.models.problem.problem import Assignment
from optplan.solvers.control.budget import Budget
from optplan.solvers.control.incumbent import Incumbent
from optplan.solvers.presolve.reductions import Reduced, promising, reduce
from optplan.solvers.search.annealing import Limits, Schedule, anneal, short_work
from optplan.solvers.search.pooled import Packing, choose_pooled, enough_work
from optplan.solvers.search.space import SearchSpace, without_long_pieces

_DETOUR = 1.03  # a search may pass through candidates that are this much too dear for the best plan
_MOST_OF_A_RUN = 0.5
_LONGEST_PIECES = (1.15, 1.3, 1.0)  # times the start's phases, for each search in turn


class Searcher:
    """Improves an incumbent within a budget. Its decisions depend only on that incumbent and on its own seed.

    `candidate_bound` has, for each candidate, a lower bound on every assignment that uses it. Once an assignment
    fits, the search does without the `needless` candidates.
    """

    def __init__(
        self,
        incumbent: Incumbent,
        candidate_bound: Floats,
        budget: Budget,
        seed: list[int],
        needless: Flags | None = None,
    ) -> None:
        self._needless = np.zeros(len(candidate_bound), bool) if needless is None else needless
        self.incumbent, self.candidate_bound, self.budget = incumbent, candidate_bound, budget
        self.problem = incumbent.problem
        self.random = np.random.default_rng(seed)
        self.elite: dict[bytes, tuple[float, Assignment]] = {}  # the best result for each set of setups
        self.best_probe = np.inf  # of the shortest searches, which say where a longer one is worth its time
        self._reached: dict[int, float] = {}  # the best result from each start
        self._longest_pieces = cycle(_LONGEST_PIECES)
        self._searched: tuple[float, Reduced, SearchSpace] | None = None

    @property
    def done(self) -> bool:
        return self.incumbent.proved or self.budget.over()

    @property
    def short_work(self) -> float:
        return min(short_work(self.problem), self.budget.work / 10)

    @property
    def cannot_settle(self) -> bool:
        """Whether the run has no time for more than one proper search, as with thousands of items."""
        return short_work(self.problem) > _MOST_OF_A_RUN * self.budget.work

    def reduced(self) -> Reduced:
        """The problem without the candidates that cannot beat the incumbent."""
        return reduce(self.problem, promising(self.candidate_bound, self.incumbent.objective))

    def seed(self) -> int:
        return int(self.random.integers(2**31))

    def space(self) -> tuple[Reduced, SearchSpace]:
        """The presolved problem, laid out for the search. It shrinks as the incumbent improves."""
        if self._searched is None or self.incumbent.objective * _DETOUR < self._searched[0]:
            objective, problem = self.incumbent.objective, self.problem
            keep = promising(self.candidate_bound, objective * _DETOUR)
            has_others = np.logical_or.reduceat(keep & ~self._needless, problem.first_candidate[:-1])
            reduced = reduce(
                problem, keep & ~(self._needless & has_others[problem.candidates.kind] & (objective < np.inf))
            )
            self._searched = objective, reduced, SearchSpace(reduced.problem)
        return self._searched[1:]

    def search(
        self, start: Assignment, schedule: Schedule, work: float, slack: float = 0.0
    ) -> tuple[float, Assignment]:
        """Anneals from an assignment, which need not be fully placed. Offers the result, and returns it."""
        if self.done:
            return np.inf, start
        reduced, space = without_long_pieces(*self.space(), start, slack or next(self._longest_pieces))
        limits = Limits(good_enough=self.incumbent.bound * (1 + 1e-6))
        origin, start = _key(start), reduced.lower(start, space.prices.cheapest)
        found = reduced.lift(anneal(space, start, schedule, work, self.seed(), self.budget, limits))
        objective = self.problem.objective(found)
        self.incumbent.offer(found, objective)
        self.budget.spent += work
        self._reached[origin] = min(objective, self._reached.get(origin, np.inf))
        if objective < self.elite.get(key := self._outline(found.choice), (np.inf,))[0]:
            self.elite[key] = objective, found
        return objective, found

    def reached_from(self, start: Assignment) -> float:
        """The best objective of the searches from this start, or zero if there was none."""
        return self._reached.get(_key(start), 0.0)

    def choose(self, start: Assignment, packing: Packing, most_work: float) -> Assignment:
        """Improves the candidates of an assignment without placing them."""
        reduced, space = self.space()
        work = min(enough_work(space), most_work)
        choice = reduced.lower(start, space.prices.cheapest).choice
        choice = choose_pooled(space, choice, packing, work, self.seed(), self.budget)
        self.budget.spent += work
        return reduced.lift(Assignment(choice, np.full_like(start.starts, -1)))

    def _outline(self, choice: Ints) -> bytes:
        """Tells apart the assignments that the annealer cannot turn into each other: by who needs which setups."""
        users = np.bincount(self.problem.candidates.setups[choice].ravel() + 1)[1:]
        return np.ceil(np.log2(users + 1)).tobytes()


def _key(start: Assignment) -> int:
    return hash((start.choice.tobytes(), start.starts.tobytes()))
