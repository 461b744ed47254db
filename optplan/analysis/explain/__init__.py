"""Why a table is sharded as it is: what its other choices would cost."""

import math
from dataclasses import replace

from optplan.analysis.explain.alternatives import Alternative, RestOfPlan, Shortfall
from optplan.analysis.explain.explanation import Explanation
from optplan.display.summary import describe_model
from optplan.models.common.errors import InvalidInput, PlanMismatch
from optplan.models.costs.registry import stored_cost_model
from optplan.models.sharding.candidates import splits_of
from optplan.models.sharding.placement import Placement
from optplan.models.step.perf_models import PerfModel, as_perf_model
from optplan.result.priced_plan import PricedPlan

__all__ = ["Alternative", "Explanation", "Shortfall", "explain"]

_ROUNDING = 1e-9


def explain(plan: PricedPlan, table: str, *, perf_model: PerfModel | None = None) -> Explanation:
    """Prices a table's other choices while every other table stays put. `Plan.explain` calls this."""
    job = plan.job if perf_model is None else plan.job.but(perf_model=as_perf_model(perf_model))
    if not isinstance(table, str):
        raise InvalidInput(f"table must be a table's name, not {type(table).__name__}")
    rest = RestOfPlan(model := stored_cost_model(job), plan.placements, table)
    current = replace(rest.priced_with(plan[table]), best_ranks=True)
    if not math.isclose(current.critical_path_ms, plan.critical_path_ms, rel_tol=_ROUNDING):
        raise PlanMismatch(
            f"this plan's {plan.critical_path_ms:.6g} ms came from another cost model than this one, which gives "
            f"{current.critical_path_ms:.6g} ms; price it afresh with Plan.from_placements, and explain that plan"
        )
    constraints = job.constraints_of(table)
    alternatives = [
        each
        for each in map(rest.best_for, splits_of(job, job.table(table), constraints, model.tries_distinct_rows))
        if each and (_split_of(each.placement) != _split_of(current.placement) or _is_better(each, current))
    ]
    # Rounded, so that ties keep the order of the sharding types.
    alternatives.sort(key=lambda each: (not each.fits, float(f"{each.critical_path_ms:.10g}")))
    return Explanation(job.table(table), constraints, current, tuple(alternatives), describe_model(job))


def _split_of(placement: Placement) -> object:
    """Returns a key that is equal for placements that differ only in their ranks."""
    shapes = placement.shards.array[:, 1:].tobytes()
    return placement.sharding_type, placement.compute_kernel, placement.cache_load_factor, placement.exchange, shapes


def _is_better(moved: Alternative, current: Alternative) -> bool:
    return moved.fits and (not current.fits or moved.critical_path_ms < current.critical_path_ms * (1 - _ROUNDING))
