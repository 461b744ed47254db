"""Gives all ranks the same plan. A solve that stops at its time limit can end differently on each."""

import pickle
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import torch.distributed as dist

import optplan
from optplan.display.text import counted, rank_ranges
from optplan.models.common.errors import InvalidInput, OptplanError, PlanMismatch
from optplan.plan import Plan
from optplan.result.fingerprint import placements_digest
from optplan.result.priced_plan import require_plan
from optplan.runtime.comm.ranks import Ranks

T = TypeVar("T")


def collective_optimize(*args: Any, process_group: dist.ProcessGroup | None = None, **options: Any) -> Plan:
    """Calls `optimize` on rank 0, and gives every rank its plan or its error."""
    return on_first_rank(Ranks(process_group).group, partial(optplan.optimize, *args, **options))


def on_first_rank(group: dist.ProcessGroup | None, function: Callable[[], T], names_rank: bool = True) -> T:
    """Calls a function on rank 0. Every rank gets the result or the error, so that none is left waiting.

    With `names_rank`, the others' error is one of ours that says where it happened. Otherwise it is the error itself.
    """
    if group is None or dist.get_world_size(group) == 1:
        return function()
    message: list[Any] = [None]
    if dist.get_rank(group) != 0:
        dist.broadcast_object_list(message, group=group, group_src=0)
        result, error = pickle.loads(message[0])
        if error is not None:
            raise error
        return result
    try:
        result = function()
        message = [pickle.dumps((result, None))]
        return result
    except BaseException as error:
        message = [pickle.dumps((None, _portable(error, names_rank)))]
        raise
    finally:
        dist.broadcast_object_list(message, group=group, group_src=0)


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


def _portable(error: BaseException, names_rank: bool) -> BaseException:
    """An error like this one that another process can rebuild."""
    text = f"{type(error).__name__}: {error}"
    try:
        if names_rank and isinstance(error, OptplanError):
            error = type(error)(f"rank 0: {error}")
        elif names_rank:
            error = OptplanError(f"rank 0: {text}")
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return OptplanError(f"planning failed on rank 0: {text}")
