"""Encodes a job, has it solved, and checks what comes back."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from optplan.models.common.errors import Infeasible, InvalidInput, NoPlanFound, OptplanError
from optplan.models.common.units import format_bytes
from optplan.models.costs.checker import check
from optplan.models.costs.cost_model import CostModel
from optplan.models.encoding.encoding import Encoding, encode, with_plainest_types
from optplan.models.encoding.infeasibility import how_close, why_infeasible
from optplan.models.encoding.matching import nearest_assignment
from optplan.models.encoding.move_costs import move_costs
from optplan.models.problem.moves import Moves
from optplan.models.problem.problem import Assignment, Problem
from optplan.models.sharding.placement import Placement
from optplan.plan import Plan, SolveReport
from optplan.planning.replicas import plan_with_best_replicas
from optplan.solvers.control.budget import Budget
from optplan.solvers.control.result import Result, Termination
from optplan.solvers.control.settings import Settings
from optplan.solvers.heuristics.replan import replan
from optplan.solvers.solve import solve
from optplan.solvers.warm_up import warm_up

Rating = Callable[[Sequence[Placement]], float]

_FRESH_SHARE = 0.6  # of a replan's time goes to finding out what the best plan costs
_BOUND_SHARE = 0.25  # goes to the bound, where that needs a problem of its own
_UNPROVED_MARGIN = 1e-3  # a longer search might have found a plan this much better
_SECONDS_PER_TABLE_AFTER = 1e-4  # to decode and check
_SECONDS_PER_SHARD_AFTER = 1e-7


def plan_job(
    model: CostModel,
    settings: Settings,
    *,
    start: Plan | None = None,
    previous: Plan | None = None,
    max_moved: int | None = None,
    rating: Rating | None = None,
) -> Plan:
    """Plans the cost model's job. `start` is a plan for the same job, which the result is no worse than.

    The greedy solver can take a `rating` of whole plans in place of their critical path. Lower is better.
    """
    warm_up(settings.solver)
    options: dict[str, Any] = {"previous": previous, "max_moved": max_moved, "rating": rating}
    if model.job.replicas == "auto":
        return plan_with_best_replicas(_plan, model, settings, start, **options)
    return _plan(model, settings, start, **options)


def _plan(
    model: CostModel,
    settings: Settings,
    start: Plan | None,
    previous: Plan | None = None,
    max_moved: int | None = None,
    rating: Rating | None = None,
) -> Plan:
    planning = _Planning(model, settings, rating)
    plan, result = planning.best(start, 1.0 if previous is None else _FRESH_SHARE)
    termination = result.termination
    if previous is not None:
        plan, termination = planning.near(previous, plan, result, max_moved)
    elif start and start.critical_path_ms < plan.critical_path_ms:  # it may have shapes that are no candidates
        plan = start
    seconds = time.perf_counter() - planning.started
    report = SolveReport(
        str(settings.solver), settings.time_limit, settings.seed, seconds, str(termination), result.history
    )
    bound = max(result.bound, start.lower_bound_ms if start else 0.0)
    return replace(plan, lower_bound_ms=min(bound, plan.critical_path_ms), report=report)


class _Planning:
    def __init__(self, model: CostModel, settings: Settings, rating: Rating | None) -> None:
        self.model, self.settings, self.rating = model, settings, rating
        self.job = job = model.job
        self.started = time.perf_counter()
        self.afterwards = len(job.tables) * (
            _SECONDS_PER_TABLE_AFTER + _SECONDS_PER_SHARD_AFTER * job.replica.world_size
        )

    def best(self, start: Plan | None, share: float) -> tuple[Plan, Result]:
        encoded = encode(self.model)
        if rate := self.rating:
            self.settings = replace(self.settings, rating=lambda found: rate(self._placements(encoded, found)))
        initial = nearest_assignment(encoded, start.placements) if start else None
        if initial and (initial.choice.min() < 0 or encoded.problem.pieces_of(initial)[1].min() < 0):
            initial = None
        if encoded.relaxation is None:
            result = self._solve(encoded.problem, self.settings, 0, share, initial)
        else:
            quiet = replace(self.settings, progress=None, rating=None)
            bound = self._solve(encoded.relaxation, quiet, 0, _BOUND_SHARE * share, None)
            if bound.termination is Termination.INTERRUPTED:
                share = _BOUND_SHARE * share + 1e-9
            result = self._solve(encoded.problem, self.settings, _BOUND_SHARE * share, share, initial)
            history = tuple(point._replace(lower_bound_ms=bound.bound) for point in result.history)
            result = replace(result, bound=bound.bound, history=history)
            if bound.termination is Termination.INTERRUPTED:
                result = replace(result, termination=bound.termination)
        if result.assignment is None:
            raise self._failure(encoded, result)
        return self.checked(encoded, result.assignment), result

    def near(self, previous: Plan, fresh: Plan, result: Result, max_moved: int | None) -> tuple[Plan, Termination]:
        """The plan to move to, given the best plan found."""
        best = max(result.bound, fresh.critical_path_ms * (1 - _UNPROVED_MARGIN))
        ceiling = max(best * (1 + self.settings.tolerance), fresh.critical_path_ms * (1 + 1e-9))
        unchanged = self._if_still_legal(previous)
        if max_moved is None and unchanged and unchanged.critical_path_ms <= ceiling:
            return unchanged, result.termination
        encoded = encode(self.model, merge_identical=False)
        problem, moves = encoded.problem, move_costs(encoded, previous.job, previous.placements, max_moved)
        anchor = nearest_assignment(encoded, previous.placements)
        if max_moved is None:  # a change that moves nothing, such as of kernel, should still need a reason
            moves = replace(moves, total=moves.total + ~np.isin(np.arange(len(moves.total)), anchor.choice))
        start = nearest_assignment(encoded, fresh.placements)
        if (
            max_moved is not None
            and moves.moved(problem, start) <= max_moved
            and result.termination is Termination.PROOF
        ):
            return fresh, result.termination
        work = (1 - _FRESH_SHARE) * (self.settings.work_limit or self.settings.time_limit)
        budget = Budget(
            work, math.inf if self.settings.work_limit else self.started + self.settings.time_limit - self.afterwards
        )
        if result.termination is Termination.INTERRUPTED:
            budget.stop.set()
        found, ended = replan(problem, moves, anchor, start, ceiling, budget, self.settings.seed)
        plans = [self.checked(encoded, found)] if found else []
        plans += [unchanged] if unchanged and max_moved is not None else []
        if not plans:
            raise _over_budget(encoded, moves)
        cut_short = result.termination in (Termination.INTERRUPTED, Termination.TIME_LIMIT, Termination.WORK_LIMIT)
        ended = result.termination if cut_short and ended is Termination.FINISHED else ended
        return min(reversed(plans), key=lambda plan: plan.critical_path_ms), ended

    def checked(self, encoded: Encoding, assignment: Assignment) -> Plan:
        placements = self._placements(encoded, assignment)
        try:
            price = check(self.model, placements)
        except InvalidInput as fault:
            raise OptplanError(f"the solver's plan failed its check, which is a fault in optplan: {fault}") from fault
        # A plainer type may join two collectives, and only that may lower the price.
        objective = encoded.problem.objective(assignment)
        is_lower = price.critical_path_ms < objective * (1 - 1e-7)
        joined = is_lower and self._collectives(placements) < self._collectives(encoded.decode(assignment))
        if not (joined or math.isclose(price.critical_path_ms, objective, rel_tol=1e-7)):
            raise OptplanError(
                f"the solver rated its plan {objective} ms and the checker {price.critical_path_ms} ms. "
                "A perf model must give each shard a time that depends on that shard alone."
            )
        return Plan(self.job, placements, price)

    def _placements(self, encoded: Encoding, assignment: Assignment) -> tuple[Placement, ...]:
        return tuple(with_plainest_types(self.model, encoded.decode(assignment)))

    def _collectives(self, placements: Sequence[Placement]) -> int:
        return len({(self.job.table(each.table).module, each.sharding_type) for each in placements})

    def _solve(
        self, problem: Problem, settings: Settings, begin: float, end: float, start: Assignment | None
    ) -> Result:
        """Solves during the part of the run from `begin` to `end`, which are fractions of it."""
        limit, work = settings.time_limit, settings.work_limit
        part = replace(settings, time_limit=(end - begin) * limit, work_limit=work and (end - begin) * work)
        spent = time.perf_counter() - self.started - begin * limit + self.afterwards
        return solve(problem, part, start=start, spent=spent)

    def _if_still_legal(self, previous: Plan) -> Plan | None:
        if previous.replicas != self.job.replica_count:
            return None
        placements = tuple(previous[table.name] for table in self.job.tables if table.name in previous)
        try:
            return Plan(self.job, placements, check(self.model, placements))
        except InvalidInput:
            return None

    def _failure(self, encoded: Encoding, result: Result) -> BaseException:
        if result.infeasible:
            return Infeasible(why_infeasible(encoded, result.closest))
        if result.termination is Termination.INTERRUPTED:
            return KeyboardInterrupt()
        return NoPlanFound(
            f"the {self.settings.solver} solver found no plan, and no proof that there is none"
            f"{how_close(encoded, result.closest)}. Allow more time or memory, or use the auto solver."
        )


def _over_budget(encoded: Encoding, moves: Moves) -> OptplanError:
    least, budget = moves.least(encoded.problem), moves.budget or 0
    if least > budget:
        return Infeasible(
            f"every plan moves at least {format_bytes(least)}, which is {least - budget:,.0f} bytes more than "
            "max_moved. Raise max_moved."
        )
    return NoPlanFound(f"found no plan that fits and moves at most {format_bytes(budget)}. Raise max_moved.")
