"""Answers a request from the store where it can, and otherwise keeps the result of its search."""

import math
import warnings
from dataclasses import replace
from typing import NamedTuple

from optplan.models.common.errors import InvalidInput, OptplanError, PlanMismatch
from optplan.models.common.text_files import FilePath
from optplan.models.costs.checker import check
from optplan.models.costs.cost_model import CostModel
from optplan.models.costs.registry import cost_model_of, stored_cost_model
from optplan.models.inputs.job import Job
from optplan.plan import Plan, SolveReport, Status
from optplan.result.fingerprint import fingerprint
from optplan.result.key_order import KeyOrder
from optplan.result.serialization import decode
from optplan.solvers.control.result import Termination
from optplan.store.plan_store import ROUNDING, PlanStore
from optplan.store.records import Entry, Request
from optplan.store.released import as_released, holds_today, is_released, released_plan, runs_on


class Recalled(NamedTuple):
    """The store's plan, which answers the request if it is `replayed`. A stale one gives way to any new plan."""

    plan: Plan | None
    is_stale: bool = False


def as_store(store: PlanStore | FilePath | None) -> PlanStore | None:
    return store if isinstance(store, PlanStore | None) else PlanStore(store)


def cost_model_for(store: PlanStore | None, job: Job) -> CostModel:
    """A job that names no cost model keeps the one of version 0.1 if the store has a plan that it got from there."""
    model = cost_model_of(job)
    if store and model.job is not job and store.has_unnamed_plan(fingerprint(as_released(job))):
        return stored_cost_model(job)
    return model


def look_up(store: PlanStore, model: CostModel, request: Request) -> tuple[Entry | None, bool]:
    """Like `PlanStore.lookup`, but it also finds the plan that an earlier release stored for the job."""
    entry, searched = store.lookup(fingerprint(model.job), request)
    if entry:
        return entry, searched
    entry, searched = store.lookup(fingerprint(as_released(model.job)), request)
    return (entry, searched) if entry and is_released(entry) and runs_on(model, entry) else (None, False)


def recall(store: PlanStore, model: CostModel, request: Request) -> Recalled:
    """The plan to replay, or else the one to start from, if there is any."""
    entry, searched = look_up(store, model, request)
    if entry is None:
        return Recalled(None)
    if is_released(entry):
        released = released_plan(store, model, entry)
        if searched or _is_close_enough(released, model.job, request):
            return Recalled(replace(released, replayed=True))
        if not holds_today(model, released):
            warnings.warn(
                f"{store.path}: the plan of an earlier optplan is replaced, as you asked for a new search", stacklevel=4
            )
            return Recalled(None, is_stale=True)
    stored = checked_plan(store, model, entry)
    if not _same_price(entry, stored):
        warnings.warn(
            f"{store.path}: the stored plan no longer costs what it did, so it is only the start of a new search; "
            "optplan or the perf model has changed",
            stacklevel=4,
        )
        return Recalled(stored, is_stale=True)
    is_answer = searched or _is_close_enough(stored, model.job, request)
    return Recalled(replace(stored, replayed=True) if is_answer else stored)


def keep(store: PlanStore, model: CostModel, request: Request, recalled: Recalled, plan: Plan) -> Plan:
    """Offers a new plan, and returns the current one, so that processes that solve at once tend to agree."""
    stored = recalled.plan
    # The search has weighed the stored plan too, and a slower one may have a lower peak.
    is_traded = bool(request.move or (stored and model.job.balance_memory and plan.placements != stored.placements))
    if stored and not request.move:  # a longer search is for the same model
        plan = replace(plan, key_order=stored.key_order)
    if stored:
        if not is_traded and plan.critical_path_ms >= stored.critical_path_ms * (1 - ROUNDING):
            # A tie is not worth a move.
            plan = replace(plan, job=stored.job, placements=stored.placements, price=stored.price)
        plan = replace(plan, lower_bound_ms=min(max(plan.lower_bound_ms, stored.lower_bound_ms), plan.critical_path_ms))
    entry = Entry.of(plan)
    # A search that stopped at its gap limit does not answer a later request with a lower one.
    met_gap_limit = not request.move and plan.status is not Status.OPTIMAL and plan.gap <= model.job.gap_limit
    is_cut_short = met_gap_limit or (plan.report and plan.report.termination == Termination.INTERRUPTED)
    try:
        current = store.offer(entry, None if is_cut_short else request, recalled.is_stale or is_traded)
    except OptplanError as error:
        warnings.warn(f"the plan was not stored: {error}", stacklevel=4)
        return plan
    return plan if current.placements == plan.placements else checked_plan(store, model, current)


def checked_plan(store: PlanStore, model: CostModel, entry: Entry) -> Plan:
    """Stored placements are trusted no more than a solver's. Their bound holds only while their price does."""
    model = model.with_replicas(entry.header["price"].get("replicas", 1))
    try:
        price = check(model, entry.placements)
    except InvalidInput as error:
        raise PlanMismatch(
            f"{store.path}: the plan stored for these inputs no longer fits them: {error}\n"
            f"  to plan afresh, remove it: optplan store remove STORE {entry.fingerprint[:12]}"
        ) from None
    report, order = decode(SolveReport | None, entry.header.get("report")), entry.header.get("key_order")
    plan = Plan(model.job, entry.placements, price, report=report, key_order=decode(KeyOrder | None, order))
    return replace(plan, lower_bound_ms=entry.lower_bound_ms) if _same_price(entry, plan) else plan


def _is_close_enough(plan: Plan, job: Job, request: Request) -> bool:
    return not request.move and (plan.status is Status.OPTIMAL or plan.gap <= job.gap_limit)


def _same_price(entry: Entry, plan: Plan) -> bool:
    return math.isclose(entry.critical_path_ms, plan.critical_path_ms, rel_tol=ROUNDING)
