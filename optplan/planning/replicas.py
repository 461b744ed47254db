"""Chooses the number of replicas, by planning for each that the cluster allows."""

import math
import time
from dataclasses import replace
from typing import Any

from optplan.models.common.errors import Infeasible, InvalidInput, NoPlanFound, OptplanError
from optplan.plan import Plan, SolveReport
from optplan.planning.stages import plan_in_stages
from optplan.planning.task import Task
from optplan.solvers.control.result import Termination
from optplan.solvers.control.settings import OPTIMAL_GAP, Solver

_SURVEY_SHARE = 0.3  # of the time goes to a greedy plan and a quick bound for every number
_REPLAN_SHARE = 0.4


def plan_with_best_replicas(task: Task) -> Plan:
    """The bound is the lowest of all numbers, so it covers them all."""
    search, settings, start = _Search(task), task.settings, task.start
    is_traded = bool(task.previous or task.balances)
    if start:
        search.plans[start.replicas] = replace(start, lower_bound_ms=0.0)
    for count in search.counts:
        search.run(count, _SURVEY_SHARE / len(search.counts), solver=Solver.GREEDY)
    if settings.solver is not Solver.GREEDY:
        search.close_gaps(1 - _REPLAN_SHARE * is_traded)
    best = search.best()
    if is_traded:
        best = _traded(search, best)
    bound = max(min(search.bounds.values()), start.lower_bound_ms if start else 0.0)
    best = replace(best, lower_bound_ms=min(bound, best.critical_path_ms))
    history = best.report.history if best.report else ()
    history = tuple(point._replace(lower_bound_ms=min(point.lower_bound_ms, bound)) for point in history)
    seconds, ended = time.perf_counter() - search.started, search.ending(best.gap <= OPTIMAL_GAP)
    return replace(
        best, report=SolveReport(str(settings.solver), settings.time_limit, settings.seed, seconds, ended, history)
    )


class _Search:
    """The best plan and bound so far for each number of replicas."""

    def __init__(self, task: Task) -> None:
        self.task, self.settings = task, task.settings
        self.survey = Task(task.model, task.settings, patience=task.patience, time_left=task.time_left, is_survey=True)
        self.counts = task.model.job.replica_counts()
        self.plans: dict[int, Plan] = {}
        self.bounds = dict.fromkeys(self.counts, 0.0)
        self.errors: dict[int, OptplanError] = {}
        self.started, self.shares_spent, self.interrupted = time.perf_counter(), 0.0, False

    def run(self, count: int, share: float, trades: bool = False, **changes: Any) -> Plan | None:
        """Plans for one number, in this share of the whole run. Unless it `trades`, it looks for the fastest plan."""
        if self.interrupted:
            return None
        task, part = self.task if trades else self.survey, replace(self.settings.part(share), **changes)
        self.shares_spent += share
        try:
            model = task.model.with_replicas(count)
            plan = plan_in_stages(replace(task, model=model, settings=part, start=self.plans.get(count)))
        except (Infeasible, InvalidInput, NoPlanFound) as error:
            if trades:
                raise
            self.errors[count] = error
            proved = error.lower_bound_ms if isinstance(error, NoPlanFound) else math.inf
            self.bounds[count] = max(self.bounds[count], proved)
            return None
        except KeyboardInterrupt:
            if not self.plans:
                raise
            self.interrupted = True
            return None
        self.plans[count], self.bounds[count] = plan, max(self.bounds[count], plan.lower_bound_ms)
        self.interrupted = bool(plan.report and plan.report.termination == Termination.INTERRUPTED)
        return plan

    def close_gaps(self, until: float) -> None:
        """Solves for each number that could still win, the most promising first and for half of the time left."""
        waiting = sorted(self.counts, key=self._milliseconds)
        while waiting := [
            n for n in waiting if self.bounds[n] * (1 + OPTIMAL_GAP) < min(map(self._milliseconds, self.counts))
        ]:
            if not self.settings.work_limit:
                seconds = self.settings.time_limit * self.task.time_left
                self.shares_spent = (time.perf_counter() - self.started) / seconds
            if self.shares_spent >= until:
                return
            self.run(waiting.pop(0), (until - self.shares_spent) / (2 if waiting else 1))

    def best(self) -> Plan:
        if self.plans:
            return self.plans[min(self.plans, key=lambda count: (self._milliseconds(count), count))]
        unproved = [error for error in self.errors.values() if isinstance(error, NoPlanFound)]
        raise unproved[0] if unproved else self.errors[self.counts[0]]

    def ending(self, is_proved: bool) -> str:
        if self.interrupted or is_proved:
            return Termination.INTERRUPTED.value if self.interrupted else Termination.PROOF.value
        if self.settings.solver is Solver.GREEDY:
            return Termination.FINISHED.value
        return (Termination.WORK_LIMIT if self.settings.work_limit else Termination.TIME_LIMIT).value

    def _milliseconds(self, count: int) -> float:
        return self.plans[count].critical_path_ms if count in self.plans else math.inf


def _traded(search: _Search, best: Plan) -> Plan:
    """Gives up the tolerance for less memory or fewer moved bytes.

    Fewer replicas take less memory. Another number moves nearly everything, so the old one stays if it is good enough,
    or must.
    """
    task, ceiling = search.task, best.critical_path_ms * (1 + search.settings.tolerance)
    same = search.plans.get(task.previous.replicas) if task.previous else None
    if same and (same.critical_path_ms <= ceiling or task.max_moved is not None):
        best = same
    elif task.balances:
        best = search.plans[min(count for count, plan in search.plans.items() if plan.critical_path_ms <= ceiling)]
    tolerance = max(ceiling / best.critical_path_ms - 1, 0) if best.critical_path_ms else 0
    return search.run(best.replicas, _REPLAN_SHARE, trades=True, tolerance=tolerance) or best
