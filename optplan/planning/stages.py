"""Plans a job in stages: the fastest plan, then one with a lower peak memory, then one that moves less."""

from dataclasses import replace

from optplan.display.summary import peak_bytes
from optplan.models.common.errors import Infeasible
from optplan.models.common.units import format_bytes
from optplan.models.costs.cost_model import CostModel
from optplan.plan import Plan, SolveReport
from optplan.planning.fastest import Fastest, fastest_plan
from optplan.planning.replanning import plan_near, preparing_seconds
from optplan.planning.run import Run
from optplan.planning.task import Task
from optplan.solvers.control.result import Termination
from optplan.solvers.heuristics.balance import balance

_FASTEST_SHARE = 0.6  # of a run with later stages goes to finding out what the best plan costs
_UNPROVED_MARGIN = 1e-3  # a longer search might have found a plan this much better
_MOST_SET_ASIDE = 0.6  # of the time limit; with less than the rest, the search for the best plan would starve


def plan_in_stages(task: Task) -> Plan:
    """For one number of replicas, among the model's candidates."""
    model, settings, start, previous = task.model, task.settings, task.start, task.previous
    _require_room(model)
    run = Run(task)
    stages = task.balances + (previous is not None)
    begin = _FASTEST_SHARE if stages else 1.0
    if previous and (seconds := preparing_seconds(run.job, previous)) < _MOST_SET_ASIDE * settings.time_limit:
        run.set_aside = seconds
    if model.job.balance_memory and not task.rating:  # or else the greedy solver would use up the tolerance too
        run.settings = replace(settings, tolerance=0)
    best = fastest_plan(run, begin, start, previous)
    run.settings = settings
    if start and not previous and start.critical_path_ms < best.plan.critical_path_ms:
        best = best._replace(plan=start)  # it may have shapes that are no candidates
    fastest_ms = best.plan.critical_path_ms
    ceiling = max(best.result.bound, fastest_ms * (1 - _UNPROVED_MARGIN)) * (1 + settings.tolerance)
    ceiling = max(min(ceiling, fastest_ms * (1 + settings.tolerance)), fastest_ms * (1 + 1e-9))
    if task.balances:
        end = begin + (1 - begin) / stages
        best, begin = _balanced(run, begin, end, best, ceiling, None if previous else start), end
    plan, ended = best.plan, best.result.termination
    if previous is not None:
        run.set_aside = 0.0
        plan, ended = plan_near(run, begin, best, previous, ceiling, task.max_moved)
    bound = max(best.result.bound, start.lower_bound_ms if start else 0.0)
    plan = replace(plan, lower_bound_ms=min(bound, plan.critical_path_ms))
    history = best.result.history
    report = SolveReport(str(settings.solver), settings.time_limit, settings.seed, run.seconds, str(ended), history)
    return task.reported(replace(plan, report=report), report.seconds)


def _require_room(model: CostModel) -> None:
    job, memory = model.job, model.job.replica.fast_memory
    if (room := model.room(memory)).min() < 0:
        dense = f", after {format_bytes(job.dense_bytes)} of dense_bytes" if job.dense_bytes else ""
        raise Infeasible(
            f"no plan exists: every rank needs {format_bytes(model.common_bytes())} of {memory} for its outputs "
            f"and their gradients, and rank {room.argmin()} has {format_bytes(job.replica_capacity(memory).min())}"
            f"{dense}. Use a smaller batch, more memory, or compact sequence tables."
        )


def _balanced(run: Run, begin: float, end: float, best: Fastest, ceiling: float, start: Plan | None) -> Fastest:
    """Changes the plan for the one with the lowest peak up to `ceiling`. The bound holds for that one too."""
    plans, result = [best.plan, *([start] if start else [])], best.result
    if result.assignment and result.termination is not Termination.INTERRUPTED:
        budget, seed = run.budget(begin, end), run.settings.seed
        found, ended = balance(best.encoded.problem, result.assignment, ceiling, budget, seed)
        plans.append(run.checked(best.encoded, found))
        result = replace(result, termination=result.termination.then(ended))
    plans = [plan for plan in plans if plan.critical_path_ms <= ceiling]
    return Fastest(min(plans, key=lambda plan: (peak_bytes(plan), plan.critical_path_ms)), best.encoded, result)
