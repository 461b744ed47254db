"""Finds the plan that version 0.1 stored for a job, which today's planner may describe or cost in another way."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace

from optplan.models.common.enums import Wire
from optplan.models.common.errors import InvalidInput
from optplan.models.costs.checker import check
from optplan.models.costs.cost_model import CostModel
from optplan.models.costs.pricing import price
from optplan.models.costs.registry import stored_cost_model
from optplan.models.inputs.job import Job
from optplan.models.step.perf_models import OF_TORCHREC
from optplan.plan import Plan, Status
from optplan.result.fingerprint import differences
from optplan.store import PlanStore, Request
from optplan.torchrec.costs.costing import Costing, Inputs
from optplan.torchrec.costs.enumerator_model import EnumeratorModel
from optplan.torchrec.reading.describe import describe_job
from optplan.torchrec.reading.model_tables import ModelTable
from optplan.torchrec.reading.safe_options import first_fault, with_safe_options
from optplan.torchrec.reading.sharders import wire_of

_SAME_INPUTS = (
    "topology",
    "tables",
    "batch_size",
    "optimizer",
    "inference",
    "profile",
    "pipelined",
    "dense_ms",
    "replicas",
)


def released_plan(
    store: PlanStore, request: Request, found: Sequence[ModelTable], inputs: Inputs
) -> tuple[Plan, Costing] | None:
    """It is for the same tables and topology, had every choice that today's job has, and still costs what it did."""
    size = len(found), inputs.topology.world_size
    records = [each for each in store.records() if each.current and (each.tables, each.world_size) == size]
    plans = [store.get(each.id) for each in records if store.has_unnamed_plan(each.fingerprint)]
    if not plans or inputs.job_options["cost_model"] not in (None, "torchrec") or inputs.topology.calibration:
        return None
    tables = {table.name: table for table in with_safe_options(found, inputs.replica)}
    job = describe_job(list(tables.values()), inputs.topology, inputs.profile, **inputs.job_options).naming(None)
    for plan in reversed(plans):
        was_asked = store.lookup(plan.fingerprint, request)[1] or (plan.status is Status.OPTIMAL and not request.move)
        if not was_asked or differences(plan.job, job, _SAME_INPUTS) or not _offered_as_much(plan.job, job):
            continue
        if model := _model_that_priced(plan, job, tables, inputs):
            try:
                if fault := first_fault(list(tables.values()), job, {name: plan[name] for name in plan}):
                    raise InvalidInput(fault)
                costing = Costing(model, tables, inputs.enumerator)
                return costing.explainable(replace(plan, price=check(model, plan.placements), replayed=True)), costing
            except InvalidInput as error:
                warnings.warn(f"{store.path}: the plan that optplan 0.1 stored is not replayed: {error}", stacklevel=6)
    return None


def _offered_as_much(then: Job, now: Job) -> bool:
    pairs = ((then.constraints_of(table.name), now.constraints_of(table.name)) for table in now.tables)
    return all(
        set(old.sharding_types or ()) >= set(new.sharding_types or ())
        and (old.compute_kernels, old.min_partition) == (new.compute_kernels, new.min_partition)
        for old, new in pairs
    )


def _model_that_priced(plan: Plan, job: Job, tables: dict[str, ModelTable], inputs: Inputs) -> CostModel | None:
    """That version had TorchRec's formulas, and left to the enumerator whatever they did not cover."""
    if OF_TORCHREC in plan.job.perf_model.name:
        model: CostModel = EnumeratorModel(job, tables, inputs.enumerator, rated_by=inputs.rated_by)
    elif inputs.own_times(list(tables.values())) or wire_of(list(tables.values())) is not Wire.FP32:
        return None
    else:
        model = stored_cost_model(job)
    try:
        ms = price(model, plan.placements).critical_path_ms
    except InvalidInput:  # the enumerator no longer offers one of them
        return None
    is_same = model.job.perf_model.name == plan.job.perf_model.name
    return model if is_same and math.isclose(ms, plan.critical_path_ms, rel_tol=1e-6) else None
