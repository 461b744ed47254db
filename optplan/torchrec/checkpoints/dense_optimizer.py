"""The state of the optimizer that trains a model's dense part, and with it TorchRec's data-parallel tables."""

from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torchrec.optim import CombinedOptimizer
from torchrec.optim.fused import FusedOptimizer

from optplan.models.common.errors import InvalidInput
from optplan.runtime.state.checkpoint.model_state import DenseOptimizer, DenseState
from optplan.runtime.training.parameters import TableParameter


def dense_optimizer_of(optimizer: Optimizer | None, parameters: dict[str, nn.Parameter]) -> DenseOptimizer:
    """It leaves out the runtime's tables, whose state is saved with them whichever optimizer steps them."""
    if not isinstance(optimizer, Optimizer | None):
        raise InvalidInput(f"dense_optimizer must be a torch optimizer, not {type(optimizer).__name__}")
    names, states, groups = {id(parameter): name for name, parameter in parameters.items()}, {}, []
    for part in _parts(optimizer):
        for group in part.param_groups:
            groups.append(group)
            for parameter in group["params"]:
                if id(parameter) not in names:
                    raise InvalidInput("dense_optimizer has a parameter that is not the model's")
                if not isinstance(parameter, TableParameter):
                    states[names[id(parameter)]] = DenseState(parameter, part.state[parameter], "betas" in group)
    return DenseOptimizer(states, groups, optimizer)


def _parts(optimizer: Any) -> Iterator[Optimizer]:
    if isinstance(optimizer, CombinedOptimizer):
        for _, part in optimizer.optimizers:
            yield from _parts(part)
    elif hasattr(optimizer, "_optimizer"):  # TorchRec's wrappers, such as for warm-up and clipping
        yield from _parts(optimizer._optimizer)
    elif not isinstance(optimizer, FusedOptimizer | None):
        yield optimizer
