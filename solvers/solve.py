"""The one entry to the solvers."""

import math
import time
from contextlib import suppress
from dataclasses import replace
from functools import cache

from threadpoolctl import ThreadpoolController

from optplan.models.common.arrays import Flags
from optplan.models.problem.problem import Assignment, Problem
from optplan.solvers.control.budget import Budget
from optplan.solvers.control.faults import survived
from optplan.solvers.control.incumbent import Incumbent
from optplan.solvers.control.result import Result, Termination
from optplan.solvers.control.settings import Progress, Settings, Solver
from optplan.solvers.control.supervisor import supervise
from optplan.solvers.engines import processes
from optplan.solvers.heuristics.greedy import proposals, solve_greedily
from optplan.solvers.heuristics.restarts import restart_until_stopped
from optplan.solvers.heuristics.tidy import tidy
from optplan.solvers.presolve.reductions import candidate_bounds, quick_bound, refuse_too_many_shards
from optplan.solvers.search.annealing import short_work
from optplan.solvers.search.searcher import Searcher
from optplan.solvers.strategies import STRATEGIES
from optplan.solvers.warm_up import first_engine, warm_up

_TIDY_SHARE = 0.015
_LAYOUT_WORK_PER_LOAD = 4e-7  # presolving and laying out a search, which cannot be cut short
_PROGRESS_SECONDS = 0.2
_TRY_FOR_PROOF = 1.0  # of work, before `gap_limit` applies: most small jobs are proved optimal by then
_thread_pools = cache(ThreadpoolController)


def solve(
    problem: Problem,
    settings: Settings,
    *,
    start: Assignment | None = None,
    spent: float = 0.0,
    patience: float = 1.0,
    needless: Flags | None = None,
) -> Result:
    """`spent` is the seconds of the time limit that the caller has used, or keeps for afterwards.

    A solve that has no assignment after the part `patience` of its time gives up. `needless` marks candidates that
    the search should do without, though the bound covers them.
    """
    refuse_too_many_shards(problem)
    warm_up(settings.solver)
    # BLAS's threads would wait for cores that the searchers hold, and make sums depend on the number of cores.
    with _thread_pools().limit(limits=1, user_api="blas"):
        return _Solve(problem, settings, spent, patience, needless).run(start)


class _Solve:
    """Two searchers share the work. The leading one is deterministic, and only it can end the run early."""

    def __init__(
        self, problem: Problem, settings: Settings, spent: float, patience: float, needless: Flags | None
    ) -> None:
        self.problem, self.settings, self.needless = problem, settings, needless
        self.started = time.perf_counter()
        self.work = settings.work_limit or settings.time_limit
        self.deadline = math.inf if settings.work_limit else self.started + settings.time_limit - spent
        self.candidate_bound = candidate_bounds(problem)
        layout = _LAYOUT_WORK_PER_LOAD * len(problem.loads.amount)
        self.tidy_work = min(_TIDY_SHARE * self.work, short_work(problem) / 2) if layout < 0.1 * self.work else 0.0
        self.budget = Budget(self.work, self.deadline - 1.5 * self.tidy_work - 2 * layout)
        self.shared = Incumbent(problem)
        kept_back = (1 - patience) * max(min(self.work, self.budget.left()), 0)
        self.budget.kept_back = lambda: 0.0 if self.shared.assignment else kept_back
        self.leading = Incumbent(problem, parent=self.shared)
        self.budget.is_good_enough = self._is_within_gap_limit
        self.history: list[Progress] = []
        self.reported = -math.inf
        self.balanced: Assignment | None = None

    def run(self, start: Assignment | None) -> Result:
        self.leading.prove(quick_bound(self.problem, self.candidate_bound))
        if self.leading.proved:
            return self._result(None, Termination.PROOF)
        if start:
            self.leading.offer(start)
        if self.settings.solver is Solver.GREEDY:
            interrupted = supervise([self._greedy], self.budget, self._watch)
            finished = Termination.TIME_LIMIT if self.budget.left() <= 0 and self.budget.timed else Termination.FINISHED
            assignment = self.balanced or self.shared.assignment
            return self._result(assignment, Termination.INTERRUPTED if interrupted else finished)

        tasks = [self._lead, self._assist] if self.budget.timed else [self._lead]
        if supervise(tasks, self.budget, self._watch):
            return self._result(self.shared.assignment, Termination.INTERRUPTED)
        if self.leading.proved or self._is_within_gap_limit():
            self.shared.bound = self.leading.bound
            ended = Termination.PROOF if self.leading.proved else Termination.GAP_LIMIT
            return self._result(self._tidied(self.leading.assignment), ended)
        limit = Termination.TIME_LIMIT if self.budget.timed else Termination.WORK_LIMIT
        return self._result(self._tidied(self.shared.assignment), limit)

    def _is_within_gap_limit(self) -> bool:
        """It reads nothing that depends on the clock or the second core, so that a run which it ends repeats."""
        has_tried = self.budget.spent >= min(_TRY_FOR_PROOF, self.work / 2)
        return has_tried and self.leading.is_within(self.settings.gap_limit)

    def _searcher(self, incumbent: Incumbent, number: int) -> Searcher:
        budget = self.budget if number == 0 else replace(self.budget)  # each searcher counts its own work
        return Searcher(incumbent, self.candidate_bound, budget, [self.settings.seed, number], self.needless)

    def _greedy(self) -> None:
        self.balanced = solve_greedily(self._searcher(self.leading, 0), self.settings.tolerance, self.settings.rating)

    def _lead(self) -> None:
        searcher = self._searcher(self.leading, 0)
        with survived("placing largest first"):
            for assignment in proposals(searcher):
                self.leading.offer(assignment)
        process = processes.borrow(first_engine(self.settings.solver))
        try:
            STRATEGIES[Solver(self.settings.solver)](searcher, process)
        except BaseException:
            process.close()
            raise
        processes.give_back(process)

    def _assist(self) -> None:
        while not (self.shared.assignment or self.shared.closest or self.budget.stop.wait(0.005)):
            pass
        with survived("the second search"):
            restart_until_stopped(self._searcher(self.shared, 1))
        self.budget.stop.wait()

    def _tidied(self, assignment: Assignment | None) -> Assignment | None:
        if assignment is None or not self.tidy_work:
            return assignment
        with suppress(KeyboardInterrupt), survived("tidying the plan"):
            assignment = tidy(self.problem, assignment, self.tidy_work, Budget(self.tidy_work, self.deadline))
        return assignment

    def _watch(self) -> None:
        objective = self.shared.objective
        self._note(objective, min(self.shared.bound, objective))

    def _note(self, objective: float, bound: float, last: bool = False) -> None:
        now = Progress(time.perf_counter() - self.started, objective if objective < math.inf else None, bound)
        if last or not self.history or self.history[-1][1:] != now[1:]:
            self.history.append(now)
        if self.settings.progress and (last or now.seconds >= self.reported + _PROGRESS_SECONDS):
            self.reported = now.seconds
            self.settings.progress(now)

    def _result(self, assignment: Assignment | None, termination: Termination) -> Result:
        objective = self.problem.objective(assignment) if assignment else math.inf
        bound = float(min(self.shared.bound, objective))
        self._note(objective, bound, last=True)
        seconds = self.history[-1].seconds
        history, closest = tuple(self.history), self.shared.closest
        return Result(assignment, objective, bound, termination, seconds, history, closest, self.budget.spent)
