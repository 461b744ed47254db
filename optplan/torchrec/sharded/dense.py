"""The dense part of a model: all but its sharded tables."""

import warnings
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torchrec.distributed.types import ShardedModule

from optplan.models.common.errors import InvalidInput
from optplan.runtime.comm.ranks import Ranks

_SEE_TO_THEMSELVES = (ShardedModule, DistributedDataParallel, FSDPModule, FullyShardedDataParallel)
_CONTAINERS = (nn.ParameterDict, nn.ParameterList)


def require_same_shapes(model: nn.Module, ranks: Ranks) -> None:
    """Ranks whose dense parts differ could neither start them alike nor average their gradients."""
    shapes = [(name, each.shape, each.dtype) for name, each in replicated(model, with_buffers=True).items()]
    first = ranks.share(shapes)
    with ranks.together():
        for name, *_ in sorted(set(first) ^ set(shapes), key=str):
            raise InvalidInput(f"{name!r} is missing, or has another shape or type, in the model of rank 0 or this one")


def place(model: nn.Module, device: torch.device, ranks: Ranks) -> None:
    """Puts the dense part on the device, with rank 0's values, as `DistributedModelParallel` does."""
    _materialize(model, device)
    model.to(device)
    for tensor in replicated(model, with_buffers=True).values():
        if ranks.size > 1 and tensor.layout is torch.strided:
            values = tensor.detach().contiguous()
            ranks.broadcast(values.view(-1).view(torch.uint8), 0)  # as bytes, since gloo lacks some types
            tensor.data.copy_(values)


def replicated(model: nn.Module, with_buffers: bool = False) -> dict[str, Tensor]:
    """The dense tensors of which each rank has a copy that neither DDP nor FSDP looks after, by name."""
    names: dict[Tensor, str] = {}
    for path, module in _unwrapped_modules(model, ""):
        for name, tensor in (module._parameters | (module._buffers if with_buffers else {})).items():
            is_apart = hasattr(tensor, "_ddp_ignored") or hasattr(tensor, "_fsdp_flattened")
            if tensor is not None and not (is_apart or isinstance(tensor, DTensor) or nn.parameter.is_lazy(tensor)):
                names.setdefault(tensor, path + name)
    return {name: tensor for tensor, name in names.items()}


def _unwrapped_modules(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    if not isinstance(module, _SEE_TO_THEMSELVES):
        yield path, module
        for name, child in module.named_children():
            yield from _unwrapped_modules(child, f"{path}{name}.")


def _materialize(model: nn.Module, device: torch.device) -> None:
    """Allocates what is on the meta device, and starts it by `reset_parameters`."""
    made: dict[Tensor, Tensor] = {}  # so that tied weights stay tied
    unset = []

    def allocate(module: nn.Module) -> bool:
        missing = {name: t for name, t in (module._parameters | module._buffers).items() if t is not None and t.is_meta}
        for name, tensor in missing.items():
            if tensor not in made:
                zeros = torch.zeros_like(tensor, device=device)
                made[tensor] = nn.Parameter(zeros, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else zeros
            setattr(module, name, made[tensor])
        return bool(missing)

    def start(module: nn.Module) -> None:
        if not isinstance(module, _CONTAINERS):
            own = [module, *(child for child in module.children() if isinstance(child, _CONTAINERS))]
            if sum(map(allocate, own)):
                getattr(module, "reset_parameters", lambda: unset.append(type(module).__name__))()

    model.apply(start)
    if unset:
        warnings.warn(
            f"{', '.join(sorted(set(unset)))}: on the meta device without a reset_parameters, "
            "so the values are zero until you set or load them",
            stacklevel=4,
        )
