"""Keeps the ranks' copies of the dense part equal, where no wrapper does."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from optplan.models.common.errors import InvalidInput
from optplan.runtime.comm.ranks import Ranks
from optplan.torchrec.sharded.dense import replicated

_WRAP = "wrap the model in DistributedDataParallel"
_at_end = torch.autograd.Variable._execution_engine.queue_callback


class DenseGradients:
    """Averages the dense gradients over the ranks when a backward ends.

    The mean of equal values is that value, so gradients may accumulate, and a job may average them once more.

    Args:
        is_joining: Says whether ranks may have left the loop, and so would not take part.
    """

    def __init__(self, model: nn.Module, ranks: Ranks, is_joining: Callable[[], bool]) -> None:
        self._model, self._ranks, self._is_joining = model, ranks, is_joining
        self._hooks: dict[Tensor, RemovableHandle] = {}
        self._compared: set[Tensor] = set()
        self._backward: int | None = None

    def watch(self) -> None:
        """Is called in forward, since a job may wrap the model, or add, replace and unfreeze parameters at any time."""
        if not torch.is_grad_enabled():
            return
        is_wrapped = DistributedDataParallel._get_active_ddp_module() is not None
        weights = set() if is_wrapped else set(self._trained().values())
        for weight in self._hooks.keys() - weights:
            self._hooks.pop(weight).remove()
        for weight in weights - self._hooks.keys():
            if hasattr(weight, "_in_backward_optimizers"):  # which cannot wait for the end
                self._hooks[weight] = weight.register_hook(self._average_now)
            else:
                self._hooks[weight] = weight.register_post_accumulate_grad_hook(self._average_at_end)

    def _trained(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in replicated(self._model).items() if weight.requires_grad}

    def _average_now(self, gradient: Tensor) -> Tensor:
        self._average_at_end(gradient)  # another rank may have used other weights too
        return self._mean(gradient.clone(memory_format=torch.contiguous_format))

    def _average_at_end(self, _: Tensor) -> None:
        if self._backward != (backward := torch._C._current_graph_task_id()):
            self._backward = backward
            _at_end(lambda: _at_end(self._average))  # so that on every rank it comes after the tables' own work

    @torch.no_grad()
    def _average(self) -> None:
        weights, by_type = self._trained(), defaultdict(list)
        for name, weight in weights.items():
            if weight.grad is not None and weight.grad.is_sparse:
                raise InvalidInput(f"shard cannot average the sparse gradient of {name!r}; {_WRAP}")
            by_type[weight.dtype].append(weight)
        for same_type in by_type.values():
            self._average_together(same_type)
        if new := {name: weight for name, weight in weights.items() if weight not in self._compared}:
            self._require_equal(new)
            self._compared.update(new.values())

    def _average_together(self, weights: list[Tensor]) -> None:
        """A weight that no rank has used keeps its gradient of `None`, so that its optimizer passes over it."""
        parts = [
            weight.new_zeros(weight.numel()) if weight.grad is None else weight.grad.flatten() for weight in weights
        ]
        used = torch.tensor([weight.grad is not None for weight in weights], dtype=weights[0].dtype)
        joined = self._mean(torch.cat([*parts, used.to(weights[0].device, non_blocking=True)]))
        *means, used = joined.split([*map(len, parts), len(weights)])
        for place, (weight, mean) in enumerate(zip(weights, means, strict=True)):
            if weight.grad is not None:
                weight.grad.copy_(mean.view_as(weight))
            elif used[place]:
                weight.grad = torch.empty_like(weight).copy_(mean.view_as(weight))

    def _mean(self, values: Tensor) -> Tensor:
        if self._is_joining():
            raise InvalidInput(f"within a Join, shard cannot average the dense gradients; {_WRAP}, and pass that too")
        dist.all_reduce(values.div_(self._ranks.size), group=self._ranks.group)
        return values

    def _require_equal(self, weights: Mapping[str, Tensor]) -> None:
        """`shard` made them equal, but a job may have set them since."""
        digests = {
            name: hashlib.blake2b(weight.detach().cpu().flatten().view(torch.uint8).numpy().data).digest()
            for name, weight in weights.items()
        }
        first = self._ranks.share(digests)
        with self._ranks.together():
            for name in (name for name in digests if digests[name] != first.get(name)):
                raise InvalidInput(
                    f"{name!r} differs between the ranks; set it before shard or from one seed, or {_WRAP}"
                )
