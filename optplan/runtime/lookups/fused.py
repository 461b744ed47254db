"""The `fused` kernels: FBGEMM's split TBE, whose backward applies the optimizer."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode, EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    SplitTableBatchedEmbeddingBagsCodegen,
    WeightDecayMode,
)
from torch import Tensor

from optplan.models.common.enums import DataType, Optimizer
from optplan.models.common.errors import InvalidInput
from optplan.runtime.comm.tensors import empty, starts_of
from optplan.runtime.lookups import plain_loop
from optplan.runtime.lookups.base import Backward, Bags, Context, LocalShard
from optplan.runtime.lookups.cpu_operators import CpuOperators
from optplan.runtime.lookups.optimizers import OptimizerSettings
from optplan.runtime.lookups.tbe import TORCH_TYPES, TbeLookup, sparse_type
from optplan.runtime.lookups.update_cpu import group_by_row
from optplan.runtime.lookups.updates import Rows, decay_rows, update_on_cpu

_MAX_CPU_ROWS = 2**31 - 2  # FBGEMM's backward on CPU holds a row's number in 32 bits
_DECAY_IN_KERNEL = (Optimizer.ROWWISE_ADAGRAD, Optimizer.ADAM)
_FBGEMM_OPTIMIZERS = {
    Optimizer.SGD: EmbOptimType.EXACT_SGD,
    Optimizer.ADAGRAD: EmbOptimType.EXACT_ADAGRAD,
    Optimizer.ROWWISE_ADAGRAD: EmbOptimType.EXACT_ROWWISE_ADAGRAD,
    Optimizer.ADAM: EmbOptimType.ADAM,
}


def fused_lookup(shards: Sequence[LocalShard], context: Context) -> "FusedLookup":
    """The in-memory lookup for any optimizer on any device.

    On CPU, FBGEMM has no Adam, no stochastic rounding and no weight decay that always applies, and its Adagrad works on
    one value at a time.
    """
    shard, has_kernel = shards[0], context.optimizer.kind in (Optimizer.SGD, Optimizer.ROWWISE_ADAGRAD)
    is_plain = has_kernel and shard.table.dtype is DataType.FP32 and not shard.settings.weight_decay
    return (UnfusedLookup if context.device.type == "cpu" and not is_plain else FusedLookup)(shards, context)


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
        # Row-wise Adagrad averages a row's squared gradient over its padding too. Scaling the gradient up by this
        # factor gives the average over the true width, and scaling the rate down by it then gives the true step.
        self._gradient_scale = math.sqrt(shards[0].padded_width / shards[0].width) if settings.is_rowwise else 1.0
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
        self.rows = [Rows.of(values, shard, context) for values, shard in zip(self.tables, shards, strict=False)]
        self._first_features = np.searchsorted(self.feature_table_map, range(len(self.tables) + 1)).tolist()
        has_two_loops = on_cpu and self.tbe.optimizer is EmbOptimType.EXACT_ROWWISE_ADAGRAD
        widest_in_loop = plain_loop.WIDEST_IN_PLAIN_LOOP if has_two_loops and plain_loop.is_faster() else 0
        self._on_cpu = CpuOperators(self.tbe, widest_in_loop) if on_cpu else None

    def forward(self, bags: Bags, training: bool) -> tuple[Tensor, Backward | None]:
        return self._run(self.kernel_input(bags), training)

    def call_tbe(self, bags: Bags) -> Tensor:
        return self._on_cpu.forward(bags) if self._on_cpu else super().call_tbe(bags)

    def _run(self, bags: Bags, training: bool) -> tuple[Tensor, Backward | None]:
        settings = self.step_settings()
        if not self._on_cpu:
            self.tbe.set_learning_rate(settings.learning_rate / self._gradient_scale)
        if settings.kind is Optimizer.ADAM:
            self.tbe.iter_cpu.fill_(settings.steps)  # FBGEMM would count every forward as a step
            self.tbe.iter.fill_(settings.steps)
        with torch.set_grad_enabled(training):
            output = self.call_tbe(bags)
        return output.data, partial(self._backward, settings, bags, output) if training else None

    def _backward(self, settings: OptimizerSettings, bags: Bags, output: Tensor, gradient: Tensor) -> None:
        if self._gradient_scale != 1:
            gradient.mul_(self._gradient_scale)
        if settings.weight_decay and settings.kind not in _DECAY_IN_KERNEL:
            self._decay(settings, bags)
        if self._on_cpu:
            self._on_cpu.backward(bags, settings.learning_rate / self._gradient_scale, gradient)
        else:
            output.backward(gradient)

    def _decay(self, settings: OptimizerSettings, bags: Bags) -> None:
        edges = starts_of(bags.counts)[self._first_features].tolist()
        for rows, (start, stop) in zip(self.rows, pairwise(edges), strict=True):
            decay_rows(rows, settings, bags.ids[start:stop])

    def _tbe_options(self) -> dict[str, Any]:
        kind, decay = self.context.optimizer.kind, self.shards[0].settings.weight_decay
        options: dict[str, Any] = {"optimizer": _FBGEMM_OPTIMIZERS[kind]}
        if decay and kind in _DECAY_IN_KERNEL:
            options |= {"weight_decay": decay * self._gradient_scale, "weight_decay_mode": WeightDecayMode.DECOUPLE}
        if self.context.device.type == "cpu":
            size = sum(rows * width for rows, width in self.shapes)
            weights = empty([size], self.context.device, TORCH_TYPES[self.shards[0].table.dtype]).zero_()
            options["preallocated_host_buffers"] = {"weights": weights}
        return options

    def _states(self) -> list[list[Tensor]]:
        return self.tbe.split_optimizer_states() or [[] for _ in self.shapes]


class UnfusedLookup(FusedLookup):
    """The TBE only looks rows up, and a compiled loop on the CPU updates those rows, as FBGEMM's optimizers would."""

    def forward(self, bags: Bags, training: bool) -> tuple[Tensor, Backward | None]:
        bags = self.kernel_input(bags)
        with torch.no_grad():
            return self.call_tbe(bags), partial(self._step, self.step_settings(), bags) if training else None

    def _step(self, optimizer: OptimizerSettings, bags: Bags, gradient: Tensor) -> None:
        if not len(bags.ids):
            return
        ids, offsets, (count, stride), column = bags.ids.numpy(), bags.offsets.numpy(), gradient.shape, 0
        weights = np.empty(0, np.float32) if bags.weights is None else bags.weights.numpy()
        for rows, (first, last) in zip(self.rows, pairwise(self._first_features), strict=True):
            width = rows.values[0].shape[1]
            entries = group_by_row(
                ids, offsets[first * count : last * count + 1], weights, count, column, width, stride
            )
            update_on_cpu(rows, optimizer, entries, gradient)
            column += (last - first) * width

    def _tbe_options(self) -> dict[str, Any]:
        return super()._tbe_options() | {"optimizer": EmbOptimType.EXACT_SGD}

    def _states(self) -> list[list[Tensor]]:
        device, widths_of = self.context.device, self.context.optimizer.state_widths
        return [[empty([rows, columns], device).zero_() for columns in widths_of(width)] for rows, width in self.shapes]
