"""What TorchRec's `KeyedOptimizer`s need in order to resume. They are known by their attributes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from optplan.runtime.training.parameters import TableParameter


def make_entries(optimizer: Any, states: Mapping[str, Any]) -> None:
    """A keyed optimizer loads only into the state that it has, and a fresh Adam has none."""
    if hasattr(optimizer, "_optims"):
        for name, part in optimizer._optims:
            make_entries(part, {key.removeprefix(f"{name}."): each for key, each in states.items()})
    elif hasattr(getattr(optimizer, "_optimizer", None), "params"):
        make_entries(optimizer._optimizer, states)
    else:
        for key, parameter in optimizer.params.items():
            if states.get(key) and parameter not in optimizer.state:
                if isinstance(parameter, TableParameter):
                    optimizer.state[parameter]  # which makes the entry
                else:
                    optimizer.state[parameter] = {name: _beside(parameter, each) for name, each in states[key].items()}


def warm_up_counts(optimizers: Mapping[Any, Any]) -> dict[Any, list[Sequence[int]]]:
    """The step and stage of each `WarmupOptimizer`, whose state dict lacks them if it wraps a `CombinedOptimizer`."""
    counts = {key: [each._get_warmup_state() for each in _warm_ups(own)] for key, own in optimizers.items()}
    return {key: own for key, own in counts.items() if own}


def resume_warm_ups(optimizers: Mapping[Any, Any], counts: Mapping[Any, list[Sequence[int]]]) -> None:
    for key, optimizer in optimizers.items():
        for warm_up, count in zip(_warm_ups(optimizer), counts.get(key, ()), strict=False):
            if any(count):
                warm_up.state[warm_up._warmup_param] = {"warmup": torch.tensor(count)}
                warm_up.post_load_state_dict()


def _warm_ups(optimizer: Any) -> Iterator[Any]:
    if isinstance(optimizer, Optimizer):
        if hasattr(optimizer, "_warmup_param"):
            yield optimizer
        yield from _warm_ups(getattr(optimizer, "_optimizer", None))
        for part in getattr(optimizer, "_optims", ()):
            yield from _warm_ups(part[1])


def _beside(parameter: torch.Tensor, value: Any) -> Any:
    """torch keeps a count of steps on the host, and the rest with the parameter."""
    return value.to(parameter.device) if isinstance(value, torch.Tensor) and value.ndim else value
