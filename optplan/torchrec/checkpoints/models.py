"""Finds the state of any model that has checkpoints."""

from torch import nn
from torch._dynamo import OptimizedModule
from torch.nn.parallel import DistributedDataParallel
from torchrec.distributed import DistributedModelParallel

from optplan.models.common.errors import InvalidInput
from optplan.models.common.validation import text
from optplan.torchrec.checkpoints.model_parallel_state import ModelParallelState
from optplan.torchrec.checkpoints.model_state import ModelState
from optplan.torchrec.checkpoints.runtime_state import RuntimeState
from optplan.torchrec.sharded.collections import ShardedCollection


def state_of(model: nn.Module) -> ModelState:
    while isinstance(model, OptimizedModule | DistributedDataParallel):
        model = model._orig_mod if isinstance(model, OptimizedModule) else model.module
    if isinstance(model, DistributedModelParallel):
        return ModelParallelState(model)
    if isinstance(model, nn.Module) and any(isinstance(module, ShardedCollection) for module in model.modules()):
        return RuntimeState(model)
    raise InvalidInput(f"model must be a DistributedModelParallel or what shard returned, not {type(model).__name__}")


def check_keys(model_key: object, optimizer_key: object) -> None:
    if text("model_key", model_key) == (None if optimizer_key is None else text("optimizer_key", optimizer_key)):
        raise InvalidInput(f"model_key and optimizer_key are both {model_key!r}, and must differ")
