"""Plans for traffic that was only guessed, for which nothing can be proved."""

from dataclasses import replace

from optplan.models.costs.cost_model import CostModel
from optplan.plan import Plan
from optplan.solvers.control.result import Termination
from optplan.store import PlanStore, Request
from optplan.store.released import is_released, released_plan
from optplan.store.replay import checked_plan, look_up


def stored_plan(store: PlanStore, model: CostModel) -> Plan | None:
    """Any plan of the job will do. Taking it does not count as a search for a job that does have this traffic."""
    entry, _ = look_up(store, model, Request("torchrec", 0))
    if entry is None:
        return None
    return replace((released_plan if is_released(entry) else checked_plan)(store, model, entry), replayed=True)


def without_bound(plan: Plan) -> Plan:
    report = plan.report and replace(plan.report, history=())
    if report and report.termination == Termination.PROOF:
        report = replace(report, termination=Termination.FINISHED.value)
    return replace(plan, lower_bound_ms=0.0, report=report)
