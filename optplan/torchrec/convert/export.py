"""Hands an optplan plan to `DistributedModelParallel`."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn
from torchrec.distributed.planner import ParameterConstraints, planners
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.types import ShardingOption
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.distributed.types import ShardingPlan

from optplan.models.common.errors import InvalidInput, PlanMismatch
from optplan.plan import Plan
from optplan.torchrec.convert.job_model import torchrec_names
from optplan.torchrec.convert.placements import as_option
from optplan.torchrec.convert.topologies import to_torchrec_topology
from optplan.torchrec.reading.model_tables import ModelTable, by_collection, find_tables
from optplan.torchrec.reading.shapes import Collection


def to_sharding_plan(
    plan: Plan,
    model: nn.Module,
    sharders: Sequence[Any] | None = None,
    *,
    constraints: Mapping[str, ParameterConstraints] | None = None,
) -> ShardingPlan:
    """The plan as TorchRec's `ShardingPlan` for this model. Tables are matched by name, or by `path.name`.

    Args:
        constraints: Supplies what a plan does not hold, such as cache parameters, bounds checks and output types.

    Raises:
        PlanMismatch: The model's tables are not the plan's.
        InvalidInput: TorchRec would crash on a placement, or give wrong numbers.
    """
    topology = to_torchrec_topology(plan.job.topology)
    enumerator = EmbeddingEnumerator(topology, plan.job.batch_size, constraints)
    tables = find_tables(model, get_default_sharders() if sharders is None else sharders, enumerator, constraints)
    names, job = _names_in_plan(plan, tables), plan.job
    options: list[ShardingOption] = []
    for members in by_collection(tables):
        placements = [plan[names[table.name]] for table in members]
        collection = Collection([job.table(placement.table) for placement in placements], job.batch_size, job.topology)
        if fault := collection.first_fault(job, placements):
            raise InvalidInput(fault)
        options += map(as_option, members, placements)
    return planners.to_sharding_plan(options, topology)


def _names_in_plan(plan: Plan, tables: list[ModelTable]) -> dict[str, str]:
    plan_names = {theirs: ours for ours, theirs in torchrec_names(plan.job).items()}
    matched, differences = {}, []
    for table in tables:
        found, fqn = table.table, table.options[0].fqn
        name = next((name for name in (fqn, found.name, plan_names.get(found.name)) if name in plan), None)
        if name is None:
            differences.append(f"{found.name!r} is not in the plan")
            continue
        matched[found.name], planned = name, plan.job.table(name)
        if (planned.rows, planned.dim) != (found.rows, found.dim):
            differences.append(f"{name!r} is {found.rows:,} x {found.dim}, not {planned.rows:,} x {planned.dim}")
    differences += [f"{name!r} is not in the model" for name in sorted(set(plan) - set(matched.values()))]
    if differences:
        more = f"; and {len(differences) - 5} more" if len(differences) > 5 else ""
        raise PlanMismatch(f"the plan is for other tables than the model's: {'; '.join(differences[:5])}{more}")
    return matched
