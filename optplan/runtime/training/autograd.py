"""Ties a step into autograd."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from optplan.models.common.errors import OptplanError
from optplan.runtime.training.parameters import TableParameter

Backward = Callable[[Sequence[Tensor | None], list[str], bool], Tensor | None]
"""Takes the gradients of the outputs, the tables that want theirs, and whether this is the last time.

It returns the gradient of the ids' weights, if they need one.
"""


class StepFunction(torch.autograd.Function):
    """All outputs come from one autograd node, so every rank runs the same exchanges whichever its loss uses.

    Its inputs are the tables' parameters, so that backward runs even on a rank that holds no shard.
    """

    @staticmethod
    def forward(
        ctx: Any,
        forward: Callable[[], list[Tensor]],
        backward: Backward,
        id_weights: Tensor | None,
        *parameters: TableParameter,
    ) -> tuple[Tensor, ...]:
        ctx.run, ctx.tables = backward, [parameter.table_name for parameter in parameters]
        ctx.set_materialize_grads(False)
        outputs = tuple(forward())
        ctx.awaited = set(range(len(outputs)))
        return outputs

    @staticmethod
    @torch._disable_dynamo
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        run, tables = ctx.run, ctx.tables
        if run is None:
            raise OptplanError("backward has run through this forward before; give the first one retain_graph=True")
        if not torch._C._autograd._get_current_graph_task_keep_graph():  # each output may have a backward of its own
            ctx.awaited -= {index for index, gradient in enumerate(gradients) if gradient is not None}
        if is_last := not ctx.awaited:
            ctx.run = None
        if not torch.autograd._is_checkpoint_valid():  # which says that this backward is for only some tensors
            nodes = ctx.next_functions[len(ctx.next_functions) - len(tables) :]
            tables = [name for name, (node, _) in zip(tables, nodes, strict=True) if _runs(node, name)]
        with torch.no_grad():
            return None, None, run(gradients, tables, is_last), *[None] * len(ctx.tables)


def _runs(node: Any, table: str) -> bool:
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:
        raise OptplanError(f"torch.autograd.grad cannot return the gradient of the sharded table {table!r}") from None


class AfterBackward:
    """Has the running `backward()` call a function when it ends. Autograd alone holds this, until it ends or fails."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function
        self._queue()

    def __call__(self) -> None:
        # A reentrant checkpoint has a backward of its own, within a node of the one that the user called.
        if (outer := torch._C._current_autograd_node()) is None:
            self._function()
        else:
            self._hook = outer.register_hook(self._queue_in_outer)

    def _queue_in_outer(self, *_: object) -> None:
        self._hook.remove()
        self._queue()

    def _queue(self) -> None:
        torch.autograd.Variable._execution_engine.queue_callback(self)
