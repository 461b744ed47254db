"""Replays plans that were stored before a job had a runtime. They keep their figures, which no model gives any more."""

import warnings

from optplan.models.common.enums import Runtime
from optplan.models.common.errors import InvalidInput
from optplan.models.costs.checker import check
from optplan.models.costs.cost_model import CostModel
from optplan.models.costs.pricing import Price
from optplan.models.inputs.constraints import UNCONSTRAINED, Constraints
from optplan.models.inputs.job import Job
from optplan.models.sharding.last_resorts import LastResort
from optplan.models.sharding.torchrec_shapes import torchrec_fault
from optplan.plan import Plan, SolveReport
from optplan.result.serialization import decode
from optplan.store.plan_store import PlanStore
from optplan.store.records import Entry

_ADDED_CONSTRAINTS = ("prefer_whole_columns", "prefer_fast_memory")


def as_released(job: Job) -> Job:
    """The job without the options that were added since, whose fingerprint is the one that it had then."""
    plain = {
        name: Constraints(**vars(each) | dict.fromkeys(_ADDED_CONSTRAINTS)) for name, each in job.constraints.items()
    }
    constraints = {name: each for name, each in plain.items() if each != UNCONSTRAINED}
    return job.but(runtime=Runtime.OPTPLAN, exact_training=True, constraints=constraints)


def is_released(entry: Entry) -> bool:
    return "runtime" not in entry.header["price"]


def runs_on(model: CostModel, entry: Entry) -> bool:
    """Those releases could give `optimize` a plan that only optplan's runtime runs."""
    job = model.with_replicas(entry.header["price"].get("replicas", 1)).job
    return job.runtime is Runtime.OPTPLAN or model.has_other_kernels or not torchrec_fault(job, entry.placements)


def released_plan(store: PlanStore, model: CostModel, entry: Entry) -> Plan:
    """A job that has run under this plan goes on with it, but is told if it does not fit by today's estimate."""
    price = decode(Price, entry.header["price"])
    model = model.with_replicas(price.replicas)
    try:
        check(model, entry.placements)
    except InvalidInput as error:
        warnings.warn(
            f"{store.path}: the plan that an earlier optplan stored would not be made today: {error}\n"
            f"  to plan afresh, remove it: optplan store remove STORE {entry.fingerprint[:12]}",
            stacklevel=5,
        )
    report = decode(SolveReport | None, entry.header.get("report"))
    return Plan(as_released(model.job), entry.placements, price, entry.lower_bound_ms, report)


def holds_today(model: CostModel, plan: Plan) -> bool:
    """Whether a new search may start from the plan: it fits, and has no last resort."""
    try:
        check(model.with_replicas(plan.replicas), plan.placements)
    except InvalidInput:
        return False
    return not any(resort.is_taken_by(model.job, each) for resort in LastResort for each in plan.placements)
