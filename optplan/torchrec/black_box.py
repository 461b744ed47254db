"""Planning for a TorchRec `PerfModel`, which can only rate whole plans."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torchrec.distributed.planner.types import PerfModel

from optplan.models.common.enums import ShardingType
from optplan.models.common.errors import Infeasible, NoPlanFound
from optplan.models.sharding.placement import Placement
from optplan.plan import Plan
from optplan.planning.plan_job import plan_job
from optplan.solvers.control.settings import Settings
from optplan.torchrec.costs.enumerator_model import EnumeratorModel


def best_rated(model: PerfModel, costs: EnumeratorModel, settings: Settings, **plan_options: Any) -> Plan:
    """Runs the greedy solver with the model as its rating: once freely, and once for each sharding type alone."""
    offered = {kind for allowed in costs.job.constraints.values() for kind in allowed.sharding_types or ()}
    alone = [kind for kind in ShardingType if kind in offered and len(offered) > 1 and not plan_options.get("previous")]
    part = settings.part(1 / (len(alone) + 1))

    def rate(placements: Sequence[Placement]) -> float:
        return model.rate(costs.options(placements))

    plans = [plan_job(costs, part, rating=rate, **plan_options)]
    for kind in alone:
        with suppress(Infeasible, NoPlanFound):
            plans.append(plan_job(costs.preferring(kind), part, rating=rate))
    best = min(plans, key=lambda plan: rate(plan.placements))
    return replace(plans[0], placements=best.placements, price=best.price)  # only the free run's bound is for all plans
