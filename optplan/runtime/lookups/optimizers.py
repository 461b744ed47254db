"""The optimizers' settings."""

from typing import NamedTuple

from optplan.models.common.enums import Optimizer

STATE_NAMES = {
    Optimizer.SGD: (),
    Optimizer.ADAGRAD: ("sum",),
    Optimizer.ROWWISE_ADAGRAD: ("sum",),
    Optimizer.ADAM: ("exp_avg", "exp_avg_sq"),
}


def state_widths(optimizer: Optimizer, width: int) -> list[int]:
    """The columns of each FP32 state that goes with weights of this width."""
    return [1 if optimizer is Optimizer.ROWWISE_ADAGRAD else width] * len(STATE_NAMES[optimizer])


class OptimizerSettings(NamedTuple):
    """All that decides one update of a table, besides its gradient.

    Attributes:
        steps: The updates that the table has had before.
        weight_decay: Is decoupled, as in AdamW.
        l2_penalty: This much of a row is added to its gradient, as `weight_decay` is by torch's other optimizers.
        initial_sum: Where Adagrad's state starts.
        has_rate_decay: Whether the rate depends on `steps`.
    """

    kind: Optimizer
    learning_rate: float
    eps: float = 1e-8
    betas: tuple[float, float] = (0.9, 0.999)
    steps: int = 0
    weight_decay: float = 0.0
    l2_penalty: float = 0.0
    initial_sum: float = 0.0
    maximize: bool = False
    has_rate_decay: bool = False

    @property
    def is_rowwise(self) -> bool:
        return self.kind is Optimizer.ROWWISE_ADAGRAD

    @property
    def decay_factor(self) -> float:
        return 1 - self.learning_rate * self.weight_decay

    @property
    def bias_corrections(self) -> list[float]:
        """What Adam divides each moment by."""
        return [1 - beta ** (self.steps + 1) for beta in self.betas]

    @property
    def decays(self) -> bool:
        return self.weight_decay > 0 or self.l2_penalty > 0

    @property
    def moves_without_gradient(self) -> bool:
        """Whether a step changes a row whose gradient is zero, so that it must know which rows were looked up."""
        return self.kind is Optimizer.ADAM or self.decays
