"""The way from a request to a plan, which `optimize`, and so `shard` and `sweep`, share with the drop-in.

Each step hands a `Task` to the next, which may be for fewer candidates and less time:

1. `recall` replays the store's plan, or else gives the plan to start from.
2. `plan_keeping_layout`, if asked, searches with the previous plan's layout, and again without it for the bound.
3. `plan_job` searches without last resorts, and with them only if that finds no plan.
4. `plan_with_best_replicas`, if asked, searches for each number of replicas.
5. `plan_in_stages` finds the fastest plan, then one with a lower peak memory, then one that moves less.
6. `with_options` adds what would save more to the report.
7. `keep` offers the plan to the store.
"""

from dataclasses import replace

from optplan.models.common.enums import Runtime
from optplan.models.common.errors import Infeasible, NoPlanFound
from optplan.plan import Plan
from optplan.planning.options import share_for_options, with_options
from optplan.planning.task import Task
from optplan.result.priced_plan import key_order_of
from optplan.store import PlanStore, Request
from optplan.store.replay import keep, recall

_TOWER_BOUND_SHARE = 0.25


def answer(task: Task, store: PlanStore | None = None, request: Request | None = None) -> Plan:
    """`request` is what the store notes, if the user asked for more time than the task has left."""
    if store is None:
        return _new_plan(task)
    request = request or task.request
    stored = recall(store, task.model, request)
    if stored.plan and stored.plan.replayed:
        return stored.plan
    return keep(store, task.model, request, stored, _new_plan(replace(task, start=stored.plan)))


def _new_plan(task: Task) -> Plan:
    if task.has_towers:
        return _on_chosen_hosts(task)
    if task.rating:  # the options are in milliseconds, which a rating does not go by
        return _search(task)
    plan = with_options(_search(task.part(1 - share_for_options(task))), task)
    job = task.model.job
    keeps_order = job.runtime is Runtime.OPTPLAN and not job.features_by_name
    return replace(plan, key_order=key_order_of(task.previous)) if task.previous and keeps_order else plan


def _search(task: Task) -> Plan:
    # The solvers take a while to import, and a replay needs none.
    from optplan.planning.keep_layout import plan_keeping_layout
    from optplan.planning.plan_job import plan_job

    return plan_keeping_layout(task) if task.keep_layout else plan_job(task)


def _on_chosen_hosts(task: Task) -> Plan:
    """The towers' hosts were chosen beforehand, so only a job without them proves anything."""
    anywhere = {name: replace(each, ranks=None) for name, each in task.model.job.constraints.items()}
    bound = _search(Task(task.model.but(constraints=anywhere), task.settings.part(_TOWER_BOUND_SHARE))).lower_bound_ms
    try:
        plan = _search(task.part(1 - _TOWER_BOUND_SHARE))
    except Infeasible as error:
        raise NoPlanFound(f"on the hosts that optplan chose for the towers, {error}") from None
    return replace(plan, lower_bound_ms=min(bound, plan.critical_path_ms))
