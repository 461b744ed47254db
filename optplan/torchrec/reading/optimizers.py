"""Which fused optimizer a table gets, and the state that FBGEMM allocates for it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torchrec.distributed.planner.shard_estimators import _get_optimizer_multipler
from torchrec.distributed.utils import optimizer_type_to_emb_opt_type

from optplan.models.common.enums import Optimizer
from optplan.models.costs.memory import STATE_BYTES


class FusedOptimizer(NamedTuple):
    """An optimizer with `per_weight` and `per_row` floats of state. It is our `nearest` one only if `is_ours`."""

    nearest: Optimizer
    is_ours: bool
    per_weight: int
    per_row: int

    def uncounted_bytes(self, weight: torch.Tensor, rows: int, width: int) -> float:
        """What TorchRec's estimate lacks. It ignores `fused_params`, and sizes state by the weights' type and dim."""
        multiplier = _get_optimizer_multipler(getattr(weight, "_optimizer_classes", [None])[0], weight.shape)
        counted = rows * width * weight.element_size() * multiplier
        return max(rows * (width * self.per_weight + self.per_row) * STATE_BYTES - counted, 0)


_SGD = FusedOptimizer(Optimizer.SGD, True, 0, 0)
_ROWWISE_ADAGRAD = FusedOptimizer(Optimizer.ROWWISE_ADAGRAD, True, 0, 1)
_UNKNOWN = FusedOptimizer(Optimizer.ADAGRAD, False, 1, 0)  # TorchRec's guess too
_BY_FBGEMM_NAME = {
    "NONE": _SGD,
    "SGD": _SGD,
    "EXACT_SGD": _SGD,
    "ROWWISE_ADAGRAD": _ROWWISE_ADAGRAD,
    "EXACT_ROWWISE_ADAGRAD": _ROWWISE_ADAGRAD,
    "EXACT_ADAGRAD": FusedOptimizer(Optimizer.ADAGRAD, True, 1, 0),
    "ADAM": FusedOptimizer(Optimizer.ADAM, True, 2, 0),
    "LAMB": FusedOptimizer(Optimizer.ADAM, False, 2, 0),
    "PARTIAL_ROWWISE_ADAM": FusedOptimizer(Optimizer.ADAGRAD, False, 1, 1),
    "PARTIAL_ROWWISE_LAMB": FusedOptimizer(Optimizer.ADAGRAD, False, 1, 1),
    "ENSEMBLE_ROWWISE_ADAGRAD": FusedOptimizer(Optimizer.ADAGRAD, False, 1, 1),
}


def optimizer_of(weight: torch.Tensor, fused_params: Mapping[str, Any]) -> FusedOptimizer:
    """As in TorchRec, an optimizer applied in backward overrides the sharder's, and FBGEMM's default is SGD."""
    applied = getattr(weight, "_optimizer_classes", [None])[0]
    kind = getattr(weight, "_optimizer_kwargs", [{}])[0].get("optimizer")
    if kind is None and applied is not None:
        try:
            kind = optimizer_type_to_emb_opt_type(applied)
        except ValueError:
            return _UNKNOWN
    kind = kind or fused_params.get("optimizer")
    return _SGD if kind is None else _BY_FBGEMM_NAME.get(getattr(kind, "name", ""), _UNKNOWN)
