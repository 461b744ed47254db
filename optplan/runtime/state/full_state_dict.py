"""Makes `StateDictOptions(full_state_dict=True)` gather tables. torch gathers only its own kinds of tensor."""

import functools
import sys
from typing import Any

import torch.distributed as dist

from optplan.runtime.state.live import STEP, WEIGHT, live_matrix
from optplan.runtime.state.raw.live import IdMatrix


def gather_in_full_state_dicts() -> None:
    """Is called within `state_dict()`. A job that has not imported torch's module by then is not using it."""
    if module := sys.modules.get("torch.distributed.checkpoint.state_dict"):
        _wrap(module)


@functools.cache
def _wrap(module: Any) -> None:
    gather = module._gather_state_dict

    @functools.wraps(gather)
    def with_tables(state_dict: dict[str, Any], **options: Any) -> dict[str, Any]:
        return gather(_gathered(state_dict, options), **options)

    module._gather_state_dict = with_tables


def _gathered(value: Any, options: dict[str, Any]) -> Any:
    if isinstance(value, dict):
        return {key: _gathered(each, options) for key, each in value.items()}
    if isinstance(ids := getattr(value, "matrix", None), IdMatrix):
        whole = ids.gathered()
        return None if options.get("ranks_only") and dist.get_rank() not in options["ranks_only"] else whole
    if (matrix := live_matrix(value)) is None:
        return value
    if matrix.value == STEP:
        return value.clone()
    owner, table = matrix.owner, matrix.parameter.table_name
    whole = owner.full_weight(table) if matrix.value == WEIGHT else owner.full_optimizer_state(table)[matrix.value]
    if options.get("ranks_only") and dist.get_rank() not in options["ranks_only"]:
        return None
    whole = whole.T.flatten() if value.ndim == 1 else whole
    return whole.cpu() if options.get("cpu_offload") else whole
