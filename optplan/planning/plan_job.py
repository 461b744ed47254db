"""Plans without offloading or column splits that nobody asked for, and with them only if that finds no plan."""

import time
from contextlib import suppress
from dataclasses import replace

from optplan.models.common.errors import Infeasible, InvalidInput, NoPlanFound
from optplan.plan import Plan
from optplan.planning.last_resorts import attempts, with_fast_memory_filled
from optplan.planning.replicas import plan_with_best_replicas
from optplan.planning.stages import plan_in_stages
from optplan.planning.task import Rating, Task
from optplan.solvers.warm_up import warm_up

_PATIENCE = 0.5
_LEAST_SHARE = 0.25  # of the time limit is left to an attempt, however long the earlier ones took


def plan_job(task: Task) -> Plan:
    """The best plan that the search finds, with any layout."""
    if task.model.job.balance_memory and task.max_moved is not None:
        raise InvalidInput("max_moved asks for the fastest plan within it, so it cannot go with balance_memory")
    warm_up(task.settings.solver)
    return _best_rated(task, task.rating) if task.rating else _with_fewest_resorts(task)


def _best_rated(task: Task, rate: Rating) -> Plan:
    """Searches once freely, and once in each variant. Only the free search's bound is for all plans."""
    part = task.part(1 / (len(task.variants) + 1))
    plans = [_with_fewest_resorts(part)]
    for variant in task.variants:
        with suppress(Infeasible, NoPlanFound):
            plans.append(_with_fewest_resorts(replace(part, model=variant, start=None)))
    best = min(plans, key=lambda plan: rate(plan.placements))
    return replace(plans[0], placements=best.placements, price=best.price)


def _with_fewest_resorts(task: Task) -> Plan:
    """The bound is that of the attempt that succeeds, and covers all plans without the last resorts that it lacked."""
    settings, start = task.settings, task.start
    started, share, time_left = time.perf_counter(), 1.0, 1.0
    for model, is_last in attempts(task.model):
        try:
            known = start if start and model.with_replicas(start.replicas).allows(start.placements) else None
            patience = 1.0 if is_last else _PATIENCE
            attempt = task.part(share, model=model, start=known, patience=patience, time_left=time_left / share)
            plan = plan_with_best_replicas(attempt) if model.job.replicas == "auto" else plan_in_stages(attempt)
            break
        except (Infeasible, NoPlanFound) as error:
            if is_last:
                raise
            time_left = max(1 - (time.perf_counter() - started) / settings.time_limit, _LEAST_SHARE)
            if isinstance(error, NoPlanFound):  # a proof is usually quick
                share *= 1 - _PATIENCE
    plan = with_fast_memory_filled(model.with_replicas(plan.replicas), plan, may_move=task.max_moved is None)
    return task.reported(plan, time.perf_counter() - started)
