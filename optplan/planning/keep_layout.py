"""Plans under which every table keeps its checkpoint's keys and shapes, and the outputs keep their order."""

import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

from optplan.models.common.errors import Infeasible, InvalidInput, NoPlanFound
from optplan.models.costs.cost_model import CostModel
from optplan.models.sharding.last_resorts import LastResort
from optplan.plan import Plan
from optplan.planning.keep_key_order import ADVICE, Seating
from optplan.planning.layouts import Keeping
from optplan.planning.options import worthwhile
from optplan.planning.plan_job import plan_job
from optplan.planning.task import Task
from optplan.result.priced_plan import Option
from optplan.solvers.control.result import Termination

_KEPT_SHARE = 0.6  # of the search; the rest finds the bound, and what the plan would cost with any layout


def plan_keeping_layout(task: Task) -> Plan:
    """Searches with the layout of the previous plan kept, and then with any layout.

    The result has the second search's bound, which holds for every plan of the job, and reports that search's time.
    """
    assert task.previous is not None
    started, model = time.perf_counter(), task.model
    keeping, seating = Keeping.of(model.job, task.previous, task.shard_states), Seating.of(model.job, task.previous)
    by_name = task.part(_KEPT_SHARE / 2 if seating.seats else _KEPT_SHARE, model=model.narrowed(keeping))
    if show := task.settings.progress:
        unproved = replace(by_name.settings, progress=lambda progress: show(progress._replace(lower_bound_ms=0.0)))
        by_name = replace(by_name, settings=unproved)
    try:
        if seating.seats:
            seated = seating.applied_to(model).narrowed(keeping.without(seating.seats))
            kept = seating.restored(model, plan_job(replace(by_name, model=seated)))
        else:
            kept = plan_job(by_name)
    except (Infeasible, NoPlanFound) as error:
        raise type(error)(f"with keep_layout, {error} {ADVICE if seating.seats else ''}".rstrip()) from None
    assert kept.report is not None
    report, kept, free = kept.report, replace(kept, lower_bound_ms=0.0), None
    if report.termination != Termination.INTERRUPTED:
        free = _improved(task.part(1 - _KEPT_SHARE), kept)
        if seating.seats and (reordered := _improved(by_name, kept)):
            report = replace(report, options=worthwhile(kept, [Option("features_by_name", reordered.critical_path_ms)]))
    bound = min(free.lower_bound_ms, kept.critical_path_ms) if free else 0.0
    return task.reported(
        replace(kept, lower_bound_ms=bound, report=report),
        time.perf_counter() - started,
        history=tuple(point._replace(lower_bound_ms=bound) for point in report.history),
        any_layout_ms=free.critical_path_ms if free else None,
    )


def _improved(wider: Task, kept: Plan) -> Plan | None:
    """The kept widths need not be among the usual candidates, so this may find nothing."""
    with suppress(Infeasible, InvalidInput, NoPlanFound):
        quiet = replace(wider.settings, progress=None)
        return plan_job(replace(wider, model=_covering(wider.model, kept), settings=quiet, start=kept))
    return None


def _covering(model: CostModel, kept: Plan) -> CostModel:
    """The model in which the last resorts of `kept` are choices like any other, so that its bound covers that plan."""
    job, constraints = model.job, dict(model.job.constraints)
    offloads = any(LastResort.OFFLOADING.is_taken_by(job, placement) for placement in kept.placements)
    for placement in kept.placements:
        lifted: dict[str, Any] = {"prefer_fast_memory": False} if offloads else {}
        lifted |= {"prefer_whole_columns": False} if LastResort.COLUMN_SPLITS.is_taken_by(job, placement) else {}
        if lifted:
            constraints[placement.table] = replace(job.constraints_of(placement.table), **lifted)
    return model.but(constraints=constraints)
