"""The two torch optimizers that are ours."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from optplan.models.common.validation import number
from optplan.runtime.lookups.optimizers import OptimizerSettings
from optplan.runtime.lookups.table_settings import TableSettings, checked_eps, checked_learning_rate
from optplan.runtime.training.parameters import TableParameter


class RowwiseAdagrad(Optimizer):
    """Adagrad with one sum for each row: that of the mean of the row's squared gradient.

    It steps sharded tables and ordinary parameters alike, so the same loop runs with and without sharding. Each value
    of a parameter with one dimension is a row.

    Args:
        weight_decay: This much of the weights is added to their gradient.
    """

    def __init__(self, params: ParamsT, lr: float, eps: float = 1e-8, weight_decay: float = 0.0) -> None:
        decay = number("weight_decay", weight_decay, 0, 1e30)
        super().__init__(params, {"lr": checked_learning_rate(lr), "eps": checked_eps(eps), "weight_decay": decay})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            for weights in group["params"]:
                if weights.grad is not None:
                    gradient = weights.grad.to_dense().add(weights, alpha=group["weight_decay"])
                    squares, state = gradient.square(), self.state[weights]
                    means = squares.mean(list(range(1, weights.dim())), keepdim=True) if weights.dim() > 1 else squares
                    state["sum"], state["step"] = state.get("sum", 0) + means, state.get("step", torch.tensor(0.0)) + 1
                    weights.addcdiv_(gradient, state["sum"].sqrt().add_(group["eps"]), value=-group["lr"])
        return loss


class FusedOptimizer(Optimizer):
    """Holds the rates of the tables that backward steps, for schedulers to change. Its own `step` does nothing.

    Tables share a group if they agree in its `"module"`, and in its `"own_rate"`, which is that of their
    `TableSettings` or `None`.

    Attributes:
        tables: The names of those tables.
    """

    def __init__(self, eps: float, betas: tuple[float, float]) -> None:
        super().__init__([{"params": []}], {"eps": eps, "betas": betas})
        self.param_groups.clear()
        self.tables: set[str] = set()
        self._given: dict[str | None, float] = {}  # the rates that were set, for all modules or for one

    def rate(self, module: str | None = None) -> float | None:
        """That of the tables that have none of their own, in one module or in the first."""
        given = self._given.get(module, self._given.get(None))
        return next((float(group["lr"]) for group in self._shared_groups(module)), given)

    def set_rate(self, value: float, module: str | None = None) -> bool:
        """Returns whether more tables may have a rate now."""
        is_first, value = module not in self._given, checked_learning_rate(value)
        self._given = {None: value} if module is None else self._given | {module: value}
        for group in self._shared_groups(module):
            group["lr"] = value
        return is_first

    def follow(self, settings: Mapping[str, OptimizerSettings]) -> None:
        """Takes over the rates with which these tables were stepped."""
        for group in self.param_groups:
            rates = (settings[each.table_name].learning_rate for each in group["params"] if each.table_name in settings)
            group["lr"] = next(rates, group["lr"])

    def regroup(self, parameters: Iterable[TableParameter], settings: Mapping[str, TableSettings]) -> None:
        """Takes the tables that have a rate. A group that exists stays, with the rate that it has by now."""
        members: dict[tuple[str, float | None], list[TableParameter]] = {}
        for parameter in parameters:
            members.setdefault((parameter.table.module, settings[parameter.table_name].learning_rate), []).append(
                parameter
            )
        for group in self.param_groups:
            group["params"] = members.pop((group["module"], group["own_rate"]), [])
        for (module, own_rate), each in members.items():
            if (rate := self.rate(module) if own_rate is None else own_rate) is not None:
                self.add_param_group({"params": each, "lr": rate, "module": module, "own_rate": own_rate})
        self.tables = {parameter.table_name for group in self.param_groups for parameter in group["params"]}

    def _shared_groups(self, module: str | None) -> list[dict[str, Any]]:
        return [group for group in self.param_groups if group["own_rate"] is None and module in (None, group["module"])]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        return None if closure is None else closure()
