"""The state of the optimizer that trains a model's dense part, and with it TorchRec's data-parallel tables."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer
from torchrec.optim import CombinedOptimizer
from torchrec.optim.fused import FusedOptimizer

from optplan.models.common.errors import InvalidInput


class DenseState(NamedTuple):
    """A parameter, and the optimizer's own dict of its state, which may be empty until the first step."""

    parameter: nn.Parameter
    values: dict[str, Any]
    is_adam: bool


def dense_states(optimizer: Optimizer | None, parameters: dict[str, nn.Parameter]) -> dict[str, DenseState]:
    """The states by their parameters' names, under which a `KeyedOptimizer` saves them."""
    if not isinstance(optimizer, Optimizer | None):
        raise InvalidInput(f"dense_optimizer must be a torch optimizer, not {type(optimizer).__name__}")
    names, states = {id(parameter): name for name, parameter in parameters.items()}, {}
    for part in _parts(optimizer):
        for group in part.param_groups:
            for parameter in group["params"]:
                if id(parameter) not in names:
                    raise InvalidInput("dense_optimizer has a parameter that is not the model's")
                states[names[id(parameter)]] = DenseState(parameter, part.state[parameter], "betas" in group)
    return states


def _parts(optimizer: Any) -> Iterator[Optimizer]:
    if isinstance(optimizer, CombinedOptimizer):
        for _, part in optimizer.optimizers:
            yield from _parts(part)
    elif hasattr(optimizer, "_optimizer"):  # TorchRec's wrappers, such as for warm-up and clipping
        yield from _parts(optimizer._optimizer)
    elif not isinstance(optimizer, FusedOptimizer | None):
        yield optimizer
