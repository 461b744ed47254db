"""Gives all ranks the same plan. A solve that stops at its time limit can end differently on each."""

from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

import optplan
from optplan.display.text import counted, rank_ranges
from optplan.models.common.errors import InvalidInput, PlanMismatch
from optplan.plan import Plan
from optplan.result.fingerprint import placements_digest
from optplan.result.priced_plan import require_plan
from optplan.runtime.comm.ranks import Ranks


def collective_optimize(*args: Any, process_group: dist.ProcessGroup | None = None, **options: Any) -> Plan:
    """Calls `optimize` on rank 0, and gives every rank its plan or its error."""
    ranks, plan = Ranks(process_group), None
    with ranks.together():
        if ranks.rank == 0:
            plan = optplan.optimize(*args, **options)
    shared = ranks.share(plan)
    return shared if plan is None else plan


def require_agreement(plan: Plan, settings: Mapping[str, object], ranks: Ranks) -> None:
    """Raises on every rank unless all have the same plan and settings, and are as many as the plan is for."""
    with ranks.together():
        require_plan("plan", plan)
    identity = plan.fingerprint + placements_digest(plan.placements)
    views = ranks.gather({"plan": identity, **{key: repr(value) for key, value in settings.items()}})
    for key, first in views[0].items():
        others = [rank for rank, view in enumerate(views) if view[key] != first]
        if others and key == "plan":
            raise PlanMismatch(
                f"the ranks' plans differ: rank 0's is not that of rank {rank_ranges(others)}; "
                "solve once with optplan.runtime.collective_optimize, or load one file on all"
            )
        if others:
            raise InvalidInput(f"{key} is {first} on rank 0, but not on rank {rank_ranges(others)}")
    if plan.job.topology.world_size != ranks.size:
        found = f"the process group has {ranks.size}" if ranks.group else "there is no process group; use torchrun"
        raise InvalidInput(f"the plan is for {counted(plan.job.topology.world_size, 'rank')}, but {found}")
