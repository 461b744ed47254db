"""Lets `TrainPipelineSparseDist` run a sharded model, and tell its collections of their next batches."""

from abc import abstractmethod
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from torch import nn
from torch._dynamo import OptimizedModule
from torch.nn.parallel import DistributedDataParallel
from torchrec.distributed.embedding_sharding import KJTListSplitsAwaitable
from torchrec.distributed.train_pipeline import train_pipelines
from torchrec.distributed.train_pipeline.runtime_forwards import PipelinedForward
from torchrec.distributed.types import Awaitable, NoWait, NullShardedModuleContext, ShardedModule

from optplan.models.common.errors import InvalidInput


class Pipelined(ShardedModule):
    """A module as TorchRec's pipelines know it. They only announce batches to it: forward looks up what it is given.

    A pipeline calls every module's `input_dist` before the forward of the step before, and waits for the results
    between that forward and its backward, which is the time for a prefetch.
    """

    @abstractmethod
    def announce(self, features: Any) -> Callable[[], None]:
        """Notes the batch of a later forward, and returns a function that starts to distribute it."""

    def create_context(self) -> NullShardedModuleContext:
        return NullShardedModuleContext()

    def input_dist(self, ctx: Any, features: Any) -> KJTListSplitsAwaitable:
        return KJTListSplitsAwaitable([_Start(self.announce(features), features)], ctx)

    def compute(self, ctx: Any, dist_input: Any) -> Any:
        return type(self).forward(self, dist_input[0])

    def output_dist(self, ctx: Any, output: Any) -> Any:
        return output


class _Start(Awaitable):
    def __init__(self, start: Callable[[], None], features: Any) -> None:
        super().__init__()
        self._start, self._features = start, features

    def _wait_impl(self) -> NoWait:
        self._start()
        return NoWait(self._features)


class _OwnForward(PipelinedForward):
    """TorchRec's would look up the announced batch, once, whatever the model passes and however often it calls."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return type(self._module).forward(self._module, *args, **kwargs)


@cache
def adapt_pipelines() -> None:
    """A pipeline traces its model, looks through no wrapper but `DistributedModelParallel`, and has no hook there."""
    train_pipelines._rewrite_model = partial(_rewrite_model, train_pipelines._rewrite_model)


def _rewrite_model(
    rewrite: Callable[..., Any],
    model: nn.Module,
    *args: Any,
    pipelined_forward: type = PipelinedForward,
    **options: Any,
) -> Any:
    if not any(isinstance(module, Pipelined) for module in model.modules()):
        return rewrite(model, *args, pipelined_forward=pipelined_forward, **options)
    if pipelined_forward is not PipelinedForward:
        raise InvalidInput(
            f"shard cannot run in a pipeline with {pipelined_forward.__name__}; use TrainPipelineSparseDist"
        )
    inner = model
    while isinstance(inner, OptimizedModule | DistributedDataParallel):
        inner = inner._orig_mod if isinstance(inner, OptimizedModule) else inner.module
    modules, _, *others = rewrite(inner, *args, pipelined_forward=_OwnForward, **options)
    return modules, model, *others
