"""Why a table is sharded as it is: what its other choices would cost."""

import copy
import math
from contextlib import suppress
from dataclasses import replace

from optplan.analysis.explain.alternatives import Alternative, RestOfPlan, Shortfall
from optplan.analysis.explain.explanation import Explanation
from optplan.display.summary import describe_model, format_ms
from optplan.models.common.errors import InvalidInput, PlanMismatch
from optplan.models.costs.registry import stored_cost_model
from optplan.models.sharding.candidates import splits_of_tables
from optplan.models.sharding.placement import Placement
from optplan.models.step.perf_models import BUILT_IN, OF_TORCHREC, PerfModel, as_perf_model
from optplan.result.priced_plan import PricedPlan

__all__ = ["Alternative", "Explanation", "Shortfall", "explain"]

_ROUNDING = 1e-9
_NEAREST = (
    "The plan's {} ms rest on figures from TorchRec's enumerator, which are not saved with it. These are optplan's "
    "own for the nearest job, so TorchRec may not offer every choice. The planner's last_plan gives the exact ones."
)
_EARLIER = "An earlier optplan gave the plan {} ms. These are today's figures."


def explain(plan: PricedPlan, table: str, *, perf_model: PerfModel | None = None) -> Explanation:
    """Prices a table's other choices while every other table stays put. `Plan.explain` calls this."""
    name, is_listed, _ = plan.job.perf_model.name.partition(OF_TORCHREC)
    objective = perf_model or (name if is_listed and name in BUILT_IN else plan.job.perf_model)
    job = plan.job.but(perf_model=as_perf_model(objective))
    if not isinstance(table, str):
        raise InvalidInput(f"table must be a table's name, not {type(table).__name__}")
    model = copy.copy(plan.costs) or stored_cost_model(job)
    model.job, is_nearest = job, bool(is_listed) and plan.costs is None
    rest = RestOfPlan(model, plan.placements, table, plan.price.used if is_nearest else None)
    current = replace(rest.priced_with(plan[table]), best_ranks=True)
    is_earlier = plan.price.runtime is None and type(job.perf_model) in BUILT_IN.values()
    is_same = math.isclose(current.critical_path_ms, plan.critical_path_ms, rel_tol=_ROUNDING)
    if not (is_nearest or is_earlier or is_same):
        raise PlanMismatch(
            f"this plan's {plan.critical_path_ms:.6g} ms came from another cost model than this one, which gives "
            f"{current.critical_path_ms:.6g} ms; price it afresh with Plan.from_placements, and explain that plan"
        )
    constraints = job.constraints_of(table)
    splits = model.splits()[job.table_index[table]] if plan.costs else ()
    if not plan.costs:
        with suppress(InvalidInput):  # TorchRec's planner may have placed a table for which we have no split
            splits = splits_of_tables(job, False, model.tries_distinct_rows)[job.table_index[table]]
    alternatives = [
        each
        for each in map(rest.best_for, splits)
        if each and (_split_of(each.placement) != _split_of(current.placement) or _is_better(each, current))
    ]
    # Rounded, so that ties keep the order of the sharding types.
    alternatives.sort(key=lambda each: (not each.fits, float(f"{each.critical_path_ms:.10g}")))
    caveat = (_NEAREST if is_nearest else "" if is_same else _EARLIER).format(format_ms(plan.critical_path_ms))
    return Explanation(job.table(table), constraints, current, tuple(alternatives), describe_model(job), caveat)


def _split_of(placement: Placement) -> object:
    """Returns a key that is equal for placements that differ only in their ranks."""
    shapes = placement.shards.array[:, 1:].tobytes()
    return placement.sharding_type, placement.compute_kernel, placement.cache_load_factor, placement.exchange, shapes


def _is_better(moved: Alternative, current: Alternative) -> bool:
    return moved.fits and (not current.fits or moved.critical_path_ms < current.critical_path_ms * (1 - _ROUNDING))
