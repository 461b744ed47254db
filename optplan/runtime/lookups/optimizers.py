"""The optimizers' settings."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from optplan.models.common.enums import Optimizer
from optplan.models.common.errors import InvalidInput
from optplan.models.common.validation import number, one_or_many
from optplan.runtime.lookups.table_settings import TableSettings, checked_learning_rate

STATE_NAMES = {
    Optimizer.SGD: (),
    Optimizer.ADAGRAD: ("sum",),
    Optimizer.ROWWISE_ADAGRAD: ("sum",),
    Optimizer.ADAM: ("exp_avg", "exp_avg_sq"),
}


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
    weight_decay: float = 0.0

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

    def for_step(self, table: TableSettings) -> "OptimizerSettings":
        """A copy for one step of the tables that have these settings."""
        rate = self.learning_rate if table.learning_rate is None else table.learning_rate
        return replace(self, learning_rate=rate, weight_decay=table.weight_decay or 0.0)

    @property
    def decay_factor(self) -> float:
        return 1 - self.learning_rate * self.weight_decay

    @property
    def bias_corrections(self) -> list[float]:
        """What Adam divides each moment by in the coming step."""
        return [1 - beta ** (self.steps + 1) for beta in self.betas]

    @property
    def moves_without_gradient(self) -> bool:
        """Whether a step changes a row whose gradient is zero, so that it must know which rows were looked up."""
        return self.kind is Optimizer.ADAM or self.weight_decay > 0
