"""The `fused` kernels: FBGEMM's split TBE, whose backward applies the optimizer."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode, EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import ComputeDevice, SplitTableBatchedEmbeddingBagsCodegen
from torch import Tensor

from optplan.models.common.enums import Optimizer
from optplan.models.common.errors import InvalidInput
from optplan.runtime.comm.tensors import empty
from optplan.runtime.lookups import plain_loop
from optplan.runtime.lookups.base import Backward, Bags, Context, LocalShard
from optplan.runtime.lookups.optimizers import OptimizerSettings
from optplan.runtime.lookups.row_gradients import RowGradients, by_table
from optplan.runtime.lookups.tbe import TORCH_TYPES, TbeLookup, sparse_type

_MAX_CPU_ROWS = 2**31 - 2  # FBGEMM's backward on CPU holds a row's number in 32 bits
_FBGEMM_OPTIMIZERS = {
    Optimizer.SGD: EmbOptimType.EXACT_SGD,
    Optimizer.ADAGRAD: EmbOptimType.EXACT_ADAGRAD,
    Optimizer.ROWWISE_ADAGRAD: EmbOptimType.EXACT_ROWWISE_ADAGRAD,
    Optimizer.ADAM: EmbOptimType.ADAM,
}


def fused_lookup(shards: Sequence[LocalShard], context: Context) -> "FusedLookup":
    """The in-memory lookup for any optimizer on any device."""
    if context.device.type == "cpu" and context.optimizer.kind is Optimizer.ADAM:
        return UnfusedLookup(shards, context)  # FBGEMM has no Adam there
    return FusedLookup(shards, context)


class FusedLookup(TbeLookup):
    cuda_location = EmbeddingLocation.DEVICE

    def __init__(self, shards: Sequence[LocalShard], context: Context) -> None:
        super().__init__(shards, context)
        settings, on_cpu = context.optimizer, context.device.type == "cpu"
        if on_cpu and max(rows for rows, _ in self.shapes) > _MAX_CPU_ROWS:
            raise InvalidInput(
                f"table {max(shards, key=lambda shard: shard.rows).table.name!r}: "
                f"FBGEMM trains at most {_MAX_CPU_ROWS:,} rows of a table on one CPU rank; split it by rows"
            )
        place = (EmbeddingLocation.HOST, ComputeDevice.CPU) if on_cpu else (self.cuda_location, ComputeDevice.CUDA)
        self.tbe = SplitTableBatchedEmbeddingBagsCodegen(
            [(*shape, *place) for shape in self.shapes],
            self.feature_table_map,
            weights_precision=sparse_type(shards[0].table.dtype),
            eps=settings.eps,
            beta1=settings.betas[0],
            beta2=settings.betas[1],
            device=context.device,
            bounds_check_mode=BoundsCheckMode.NONE,
            **self._tbe_options(),
        )
        weights = self.tbe.split_embedding_weights()
        self.adopt([[table, *states] for table, states in zip(weights, self._states(), strict=True)])
        # Row-wise Adagrad averages a row's squared gradient over its padding too. Scaling the gradient up by this
        # factor gives the average over the true width, and scaling the rate down by it then gives the true step.
        self._gradient_scale = math.sqrt(shards[0].padded_width / shards[0].width) if settings.is_rowwise else 1.0
        has_two_loops = (
            on_cpu and self.tbe.optimizer is EmbOptimType.EXACT_ROWWISE_ADAGRAD and weights[0].dtype == torch.float32
        )
        self._plain_loop = plain_loop.PlainLoopBackward(self.tbe) if has_two_loops and plain_loop.is_faster() else None

    def forward(self, bags: Bags, training: bool) -> tuple[Tensor, Backward | None]:
        return self._run(self.kernel_input(bags), training)

    def _run(self, bags: Bags, training: bool) -> tuple[Tensor, Backward | None]:
        settings = self.context.optimizer
        learning_rate = settings.learning_rate / self._gradient_scale
        self.tbe.set_learning_rate(learning_rate)
        if settings.kind is Optimizer.ADAM:
            self.tbe.iter_cpu.fill_(settings.steps)  # FBGEMM would count every forward as a step
            self.tbe.iter.fill_(settings.steps)
        with torch.set_grad_enabled(training and not self._plain_loop):
            output = self.tbe(*bags, None if bags.weights is None else self.no_gradient_for_weights)
        backward = partial(self._plain_loop, bags, learning_rate) if self._plain_loop else output.backward
        return output.data, partial(self._scaled, backward) if training else None

    def _scaled(self, backward: Callable[[Tensor], object], gradient: Tensor) -> None:
        backward(gradient if self._gradient_scale == 1 else gradient.mul_(self._gradient_scale))

    def _tbe_options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"optimizer": _FBGEMM_OPTIMIZERS[self.context.optimizer.kind]}
        if self.context.device.type == "cpu":
            size = sum(rows * width for rows, width in self.shapes)
            weights = empty([size], self.context.device, TORCH_TYPES[self.shards[0].table.dtype]).zero_()
            options["preallocated_host_buffers"] = {"weights": weights}
        return options

    def _states(self) -> list[list[Tensor]]:
        return self.tbe.split_optimizer_states() or [[] for _ in self.shapes]


class UnfusedLookup(FusedLookup):
    """The TBE only looks rows up. As in FBGEMM's own optimizers, a step leaves all other rows alone."""

    def forward(self, bags: Bags, training: bool) -> tuple[Tensor, Backward | None]:
        bags = self.kernel_input(bags)
        backward = partial(self._step, replace(self.context.optimizer), bags) if training else None
        return self._run(bags, training=False)[0], backward

    def _step(self, optimizer: OptimizerSettings, bags: Bags, gradient: Tensor) -> None:
        for values, gradients in self._row_gradients(bags, gradient):
            optimizer.update_rows(values, *gradients.between(0, len(values[0])))

    def _row_gradients(self, bags: Bags, gradient: Tensor) -> Iterator[tuple[list[Tensor], RowGradients]]:
        """The weights and states of each of the TBE's tables, with the gradients of its rows."""
        widths = [width for _, width in self.shapes]
        return zip(self.tables, by_table(bags, gradient, self.feature_table_map, widths), strict=True)

    def _tbe_options(self) -> dict[str, Any]:
        return super()._tbe_options() | {"optimizer": EmbOptimType.EXACT_SGD}

    def _states(self) -> list[list[Tensor]]:
        device, widths_of = self.context.device, self.context.optimizer.state_widths
        return [[empty([rows, columns], device).zero_() for columns in widths_of(width)] for rows, width in self.shapes]
