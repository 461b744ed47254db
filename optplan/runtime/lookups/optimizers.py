"""The optimizers' settings, and FBGEMM's update rules for where its kernels cannot apply them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from optplan.models.common.enums import Optimizer
from optplan.models.common.errors import InvalidInput
from optplan.models.common.validation import number, one_or_many

STATE_NAMES = {
    Optimizer.SGD: (),
    Optimizer.ADAGRAD: ("sum",),
    Optimizer.ROWWISE_ADAGRAD: ("sum",),
    Optimizer.ADAM: ("exp_avg", "exp_avg_sq"),
}


def checked_learning_rate(value: object) -> float:
    return number("learning_rate", value, 0, 1e30)


@dataclass
class OptimizerSettings:
    """All of a rank's lookups share these settings, and read them at each forward, as FBGEMM does.

    `steps` counts the finished backward passes.
    """

    kind: Optimizer
    learning_rate: float = 0.01
    eps: float = 1e-8
    betas: tuple[float, float] = (0.9, 0.999)
    steps: int = 0

    @classmethod
    def checked(cls, kind: Optimizer, learning_rate: float, eps: float, betas: Sequence[float]) -> "OptimizerSettings":
        checked = [number("betas", beta, 0, 1) for beta in one_or_many("betas", betas)]
        if len(checked) != 2 or 1 in checked:
            raise InvalidInput(f"betas must be two numbers below 1, not {betas!r}")
        eps = number("eps", eps, 1e-30, 1)  # at zero, a row without a gradient would become NaN
        return cls(kind, checked_learning_rate(learning_rate), eps, (checked[0], checked[1]))

    @property
    def is_rowwise(self) -> bool:
        return self.kind is Optimizer.ROWWISE_ADAGRAD

    def state_widths(self, width: int) -> list[int]:
        """The columns of each FP32 state that goes with weights of this width."""
        return [1 if self.is_rowwise else width] * len(STATE_NAMES[self.kind])

    def update(self, values: Sequence[Tensor], gradient: Tensor) -> None:
        """Takes one step, in place, on the weights and states of some rows."""
        weights, *states = values
        if self.kind is Optimizer.SGD:
            weights.add_(gradient, alpha=-self.learning_rate)
        elif self.kind is Optimizer.ADAM:
            mean, square = states
            mean_bias, square_bias = (1 - beta ** (self.steps + 1) for beta in self.betas)
            mean.lerp_(gradient, 1 - self.betas[0])
            square.lerp_(gradient.square(), 1 - self.betas[1])
            weights.addcdiv_(mean, (square / square_bias).sqrt_().add_(self.eps), value=-self.learning_rate / mean_bias)
        else:
            if self.is_rowwise:
                norms = torch.linalg.vector_norm(gradient, dim=1, keepdim=True)
                states[0].addcmul_(norms, norms, value=1 / gradient.shape[1])
            else:
                states[0].addcmul_(gradient, gradient)
            weights.addcdiv_(gradient, states[0].sqrt().add_(self.eps), value=-self.learning_rate)

    def update_rows(self, values: Sequence[Tensor], rows: Tensor, gradient: Tensor) -> None:
        """Takes one step on these distinct rows, with a row of `gradient` for each. The others stay as they are."""
        selected = [torch.index_select(tensor, 0, rows) for tensor in values]
        self.update(selected, gradient)
        for tensor, updated in zip(values, selected, strict=True):
            tensor.index_copy_(0, rows, updated)
