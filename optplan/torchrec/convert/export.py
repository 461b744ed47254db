"""Hands an optplan plan to `DistributedModelParallel`."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn
from torchrec.distributed.planner import ParameterConstraints, planners
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.distributed.types import ShardingPlan
from torchrec.inference import modules as quantised_models

from optplan.models.common.enums import Exchange, ShardingType, Wire
from optplan.models.common.errors import InvalidInput, PlanMismatch
from optplan.models.inputs.job import Job
from optplan.models.sharding.placement import Placement, Shards
from optplan.plan import Plan
from optplan.torchrec.convert.job_model import torchrec_names
from optplan.torchrec.convert.placements import as_option
from optplan.torchrec.convert.topologies import to_torchrec_topology
from optplan.torchrec.reading.model_tables import ModelTable, find_tables
from optplan.torchrec.reading.safe_options import first_fault
from optplan.torchrec.reading.sharders import can_deduplicate, deduplicates, wire_of


def to_sharding_plan(
    plan: Plan,
    model: nn.Module,
    sharders: Sequence[Any] | None = None,
    *,
    constraints: Mapping[str, ParameterConstraints] | None = None,
) -> ShardingPlan:
    """The plan as TorchRec's `ShardingPlan` for this model. Tables are matched by name, or by `path.name`.

    For a plan with replicas it is one replica's, which goes to `DMPCollection` with `dmp_collection_arguments(plan)`.
    It warns if the sharders will send more than the plan counts on.

    Args:
        constraints: Supplies what a plan does not hold, such as cache parameters, bounds checks and output types.

    Raises:
        PlanMismatch: The model's tables are not the plan's.
        InvalidInput: TorchRec would crash on a placement, or give wrong numbers.
    """
    job, topology = plan.job, to_torchrec_topology(plan.job.replica)
    if sharders is None:  # a quantised model gets those of `shard_quant_model`
        sharders = [*get_default_sharders(), *quantised_models.DEFAULT_SHARDERS]
    enumerator = EmbeddingEnumerator(topology, plan.job.batch_size, constraints)
    tables = find_tables(model, sharders, enumerator, constraints)
    placements = {name: plan[planned] for name, planned in _names_in_plan(plan, tables).items()}
    placements |= {
        table.name: _for_quantised(job, table, placements[table.name]) for table in tables if table.is_quantised
    }
    if fault := first_fault(tables, job, placements):
        raise InvalidInput(fault)
    _warn_of_more_bytes(job, tables, placements)
    return planners.to_sharding_plan([as_option(table, placements[table.name]) for table in tables], topology)


def dmp_collection_arguments(plan: Plan) -> dict[str, Any]:
    """The keywords with which `DMPCollection` gives each of a plan's replicas a run of consecutive ranks."""
    return {
        "world_size": plan.job.topology.world_size,
        "sharding_group_size": plan.job.replica.world_size,
        "node_group_size": plan.job.replica.ranks_per_pod,
        "use_inter_host_allreduce": True,
    }


def _for_quantised(job: Job, table: ModelTable, placement: Placement) -> Placement:
    """The same shards under one of the three types that inference has, in the sizes that TorchRec expects of it."""
    kind, shards = placement.sharding_type, placement.shards.array.copy()
    pieces = len(placement.shards.column_starts)
    if len(shards) == 1:
        kind = ShardingType.TABLE_WISE
    elif kind is ShardingType.TABLE_COLUMN_WISE:
        kind = ShardingType.COLUMN_WISE
    elif kind.fills_host and pieces == 1 and len(shards) == job.replica.world_size:
        kind = ShardingType.ROW_WISE
    if pieces == 1:
        shards[:, 4] = table.table.dim  # with each row's scale and padding
    elif table.table.dim != (dim := job.table(placement.table).dim) and table.config.data_type.name == "FP16":
        raise InvalidInput(f"table {table.name!r}: TorchRec cannot split the {dim} columns of a quantised FP16 table")
    return replace(placement, sharding_type=kind, shards=Shards(shards))


def _warn_of_more_bytes(job: Job, tables: list[ModelTable], placements: Mapping[str, Placement]) -> None:
    """A `ShardingPlan` holds neither the exchange nor the wire: the sharders decide them."""
    distinct = [table for table in tables if placements[table.name].exchange is Exchange.DISTINCT_ROWS]
    found = []
    if off := [table.name for table in distinct if can_deduplicate(table) and not deduplicates(table)]:
        found.append(f"{off[0]!r} gets distinct rows only from EmbeddingCollectionSharder(use_index_dedup=True)")
    if pooled := [table.name for table in distinct if not can_deduplicate(table)]:
        found.append(
            f'TorchRec has no distinct rows for tables such as {pooled[0]!r}, so plan with exchanges="outputs"'
        )
    if job.wire in (Wire.FP16, Wire.BF16) and any(wire_of([table]) is Wire.FP32 for table in tables):
        found.append(f"a wire of {job.wire} needs sharders with a qcomm_codecs_registry")
    if found:
        warnings.warn(f"TorchRec will send more than this plan counts on: {'; '.join(found)}", stacklevel=3)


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
        # A quantised table may be planned by its width, or as it is packed. A virtual one is by the rows that it holds.
        dim = getattr(table.config, "embedding_dim", found.dim)
        if planned.dim not in (dim, found.dim) or (planned.rows != found.rows and not table.is_virtual):
            differences.append(f"{name!r} is {found.rows:,} x {dim}, not {planned.rows:,} x {planned.dim}")
    differences += [f"{name!r} is not in the model" for name in sorted(set(plan) - set(matched.values()))]
    if differences:
        more = f"; and {len(differences) - 5} more" if len(differences) > 5 else ""
        raise PlanMismatch(f"the plan is for other tables than the model's: {'; '.join(differences[:5])}{more}")
    return matched
