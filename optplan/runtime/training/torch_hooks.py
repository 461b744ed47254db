"""Hears of optimizers and of `GradScaler`s. Torch has no hook for either, so this wraps one method of each."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from optplan.runtime.training.groups import tables_in

_ADOPTED: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()
_last_scaled_backward: int | None = None


@functools.cache
def install() -> None:
    """Neither wrapper changes what its method does."""
    add_param_group, scale = Optimizer.add_param_group, GradScaler.scale

    @functools.wraps(add_param_group)
    def adopting(optimizer: Optimizer, param_group: dict[str, Any]) -> None:
        add_param_group(optimizer, param_group)
        _adopt(optimizer)

    @functools.wraps(scale)
    def marking(scaler: GradScaler, outputs: Any) -> Any:
        scaled = scale(scaler, outputs)
        for tensor in tree_leaves(scaled) if scaler.is_enabled() else ():
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                tensor.register_hook(_mark_backward)
        return scaled

    Optimizer.add_param_group, GradScaler.scale = adopting, marking  # type: ignore[method-assign, assignment]


def is_backward_scaled() -> bool:
    """Whether the running backward started from a loss that a `GradScaler` had scaled."""
    return _last_scaled_backward == torch._C._current_graph_task_id()


def _mark_backward(_: Tensor) -> None:
    global _last_scaled_backward
    _last_scaled_backward = torch._C._current_graph_task_id()


def _trainers(optimizer: Optimizer) -> list[Any]:
    found = dict.fromkeys(parameter.trainer for _, tables in tables_in(optimizer) for parameter in tables)
    return [trainer for trainer in found if trainer is not None]


def _adopt(optimizer: Optimizer) -> None:
    for _, tables in tables_in(optimizer):
        for parameter in (each for each in tables if each.trainer is not None):
            parameter.trainer.succession.note_adoption(optimizer, parameter.table_name)
    for trainer in _trainers(optimizer):
        trainer.optimizers.add(optimizer)
        if optimizer not in _ADOPTED:
            _ADOPTED.add(optimizer)
            optimizer.register_step_pre_hook(_before_step)
            optimizer.register_step_post_hook(_after_step)
        trainer.on_adoption(optimizer)


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Steps the tables, or with a closure, has them stepped once that has made the gradients."""
    closure: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        return _step_tables(optimizer)

    def closure_then_tables() -> Any:
        loss = closure()
        _step_tables(optimizer)
        return loss

    return args[:1], kwargs | {"closure": closure_then_tables}


@torch._disable_dynamo
def _step_tables(optimizer: Optimizer) -> None:
    for trainer in _trainers(optimizer):
        trainer.step(optimizer)
        trainer.hides_gradients = True  # so that torch's own code passes over the tables


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    for trainer in _trainers(optimizer):
        trainer.hides_gradients = False
