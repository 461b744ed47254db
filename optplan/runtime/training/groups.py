"""Reads the parameter groups of a torch optimizer as settings for the runtime's kernels."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from optplan.models.common.enums import Optimizer
from optplan.models.common.errors import InvalidInput
from optplan.runtime.lookups.optimizers import OptimizerSettings
from optplan.runtime.lookups.table_settings import TableSettings
from optplan.runtime.training.optimizers import FusedOptimizer
from optplan.runtime.training.parameters import TableParameter

Group = Mapping[str, Any]

_LEAST_EPS = 1e-30  # at zero, a row without a gradient would become NaN
_CLASSES = {
    Optimizer.SGD: "torch.optim.SGD",
    Optimizer.ADAGRAD: "torch.optim.Adagrad",
    Optimizer.ROWWISE_ADAGRAD: "optplan.runtime.RowwiseAdagrad",
    Optimizer.ADAM: "torch.optim.Adam",
}


def tables_in(optimizer: torch.optim.Optimizer) -> Iterator[tuple[Group, list[TableParameter]]]:
    """Each group that has the parameters of sharded tables, and those."""
    for group in optimizer.param_groups:
        if tables := [each for each in group["params"] if type(each) is TableParameter]:
            yield group, tables


def settings_of(
    optimizer: torch.optim.Optimizer, group: Group, table: str, planned: Optimizer, own: TableSettings, steps: int
) -> OptimizerSettings:
    """How this group of an optimizer steps a table, for which the plan counted another or the same kind.

    Raises:
        InvalidInput: The kernels cannot do what the optimizer would, or the table has no memory for its state.
    """
    name = type(optimizer).__name__
    if isinstance(optimizer, FusedOptimizer):
        settings = OptimizerSettings(planned, float(group["lr"]), group["eps"], tuple(group["betas"]), steps)
    elif read := _READERS.get(type(optimizer).step.__module__):  # a subclass that steps in its own way is not found
        settings = read(group, steps)._replace(steps=steps, maximize=bool(group.get("maximize")))
    else:
        raise InvalidInput(_cannot_step(name, table, planned))
    if lacking := next((key for key in ("momentum", "amsgrad", "differentiable") if group.get(key)), None):
        raise InvalidInput(_cannot_step(f"{name} with {lacking}={group[lacking]}", table, planned))
    if settings.kind not in (planned, Optimizer.SGD):
        raise InvalidInput(
            f"{name} cannot step table {table!r}, whose plan counts memory for {planned}: pass "
            f"optimizer={settings.kind.value!r} to shard or optimize, or give the table to {_CLASSES[planned]}"
        )
    decay = settings.weight_decay + (own.weight_decay or 0.0)
    eps, betas = own.eps or max(settings.eps, _LEAST_EPS), own.betas or settings.betas
    return settings._replace(eps=eps, betas=betas, weight_decay=decay)


def _cannot_step(optimizer: str, table: str, planned: Optimizer) -> str:
    return (
        f"{optimizer} cannot step the sharded table {table!r}: give the tables to an optimizer of their own, such as "
        f"{_CLASSES[planned]}, or pass learning_rate= so that backward steps them. Tables take SGD without momentum, "
        "Adagrad, Adam, AdamW, SparseAdam and row-wise Adagrad"
    )


def _sgd(group: Group, steps: int) -> OptimizerSettings:
    """Without momentum, a penalty and a decoupled decay are the same."""
    return OptimizerSettings(Optimizer.SGD, float(group["lr"]), weight_decay=float(group["weight_decay"]))


def _adagrad(group: Group, steps: int) -> OptimizerSettings:
    rate_decay = group.get("lr_decay", 0.0)
    return OptimizerSettings(
        Optimizer.ADAGRAD,
        float(group["lr"]) / (1 + steps * rate_decay),
        group["eps"],
        l2_penalty=group["weight_decay"],
        initial_sum=group.get("initial_accumulator_value", 0.0),
        has_rate_decay=rate_decay > 0,
    )


def _rowwise_adagrad(group: Group, steps: int) -> OptimizerSettings:
    return _adagrad(group, steps)._replace(kind=Optimizer.ROWWISE_ADAGRAD)


def _adam(group: Group, steps: int) -> OptimizerSettings:
    betas, decay = (float(group["betas"][0]), float(group["betas"][1])), group.get("weight_decay", 0.0)
    settings = OptimizerSettings(Optimizer.ADAM, float(group["lr"]), group["eps"], betas)
    if group.get("decoupled_weight_decay"):
        return settings._replace(weight_decay=decay)
    return settings._replace(l2_penalty=decay)


def _sparse_adam(group: Group, steps: int) -> OptimizerSettings:
    """It adds `eps` before it corrects the second moment's bias, and Adam does so afterwards."""
    settings = _adam(group, steps)._replace(steps=steps)
    return settings._replace(eps=settings.eps / settings.bias_corrections[1] ** 0.5)


_READERS: dict[str, Callable[[Group, int], OptimizerSettings]] = {
    "torch.optim.sgd": _sgd,
    "torch.optim.adagrad": _adagrad,
    "torch.optim.adam": _adam,  # and AdamW
    "torch.optim.sparse_adam": _sparse_adam,
    "torchrec.optim.rowwise_adagrad": _rowwise_adagrad,
    FusedOptimizer.__module__: _rowwise_adagrad,
}
