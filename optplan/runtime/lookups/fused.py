"""The `fused` kernels: FBGEMM's split TBE, whose backward applies the optimizer."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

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
from torch.autograd.graph import GradientEdge, get_gradient_edge

from optplan.models.common.enums import DataType, Optimizer
from optplan.models.common.errors import InvalidInput
from optplan.runtime.comm.tensors import empty, starts_of
from optplan.runtime.lookups import plain_loop
from optplan.runtime.lookups.base import Bags, Context, LocalShard
from optplan.runtime.lookups.cpu_operators import CpuBackward, CpuForward
from optplan.runtime.lookups.gradients import BagGradients
from optplan.runtime.lookups.optimizers import OptimizerSettings
from optplan.runtime.lookups.tbe import TORCH_TYPES, TbeLookup, most_bags, sparse_type
from optplan.runtime.lookups.update_cpu import NO_WEIGHTS, step_tables
from optplan.runtime.lookups.updates import Rows, decay_rows, loop_settings, update_by_rows

_MAX_CPU_ROWS = 2**31 - 2  # FBGEMM's backward on CPU holds a row's number in 32 bits
_DECAY_IN_KERNEL = (Optimizer.ROWWISE_ADAGRAD, Optimizer.ADAM)
_FBGEMM_OPTIMIZERS = {
    Optimizer.SGD: EmbOptimType.EXACT_SGD,
    Optimizer.ADAGRAD: EmbOptimType.EXACT_ADAGRAD,
    Optimizer.ROWWISE_ADAGRAD: EmbOptimType.EXACT_ROWWISE_ADAGRAD,
    Optimizer.ADAM: EmbOptimType.ADAM,
}


def fused_lookup(shards: Sequence[LocalShard], context: Context) -> "FusedLookup":
    """The in-memory lookup for any optimizer on any device."""
    return (CpuLookup if context.device.type == "cpu" else CudaLookup)(shards, context)


class FusedLookup(TbeLookup):
    """Holds weights and optimizer state in a split TBE.

    Args:
        in_kernel: The optimizer that the TBE is built with. State for any other is kept beside it.
    """

    location: EmbeddingLocation

    def __init__(self, shards: Sequence[LocalShard], context: Context, in_kernel: Optimizer) -> None:
        super().__init__(shards, context)
        first, device, self._in_kernel = shards[0], context.device, in_kernel
        if device.type == "cpu" and max(rows for rows, _ in self.shapes) > _MAX_CPU_ROWS:
            raise InvalidInput(
                f"table {max(shards, key=lambda shard: shard.rows).table.name!r}: "
                f"FBGEMM trains at most {_MAX_CPU_ROWS:,} rows of a table on one CPU rank; split it by rows"
            )
        place = self.location, ComputeDevice.CPU if device.type == "cpu" else ComputeDevice.CUDA
        self.tbe = SplitTableBatchedEmbeddingBagsCodegen(
            [(*shape, *place) for shape in self.shapes],
            self.feature_table_map,
            weights_precision=sparse_type(first.table.dtype),
            optimizer=_FBGEMM_OPTIMIZERS[in_kernel],
            device=device,
            bounds_check_mode=BoundsCheckMode.NONE,
            **self._tbe_options(),
        )
        if in_kernel is Optimizer.SGD:
            states = [[empty([rows, n], device).zero_() for n in first.state_widths(dim)] for rows, dim in self.shapes]
        else:
            states = self.tbe.split_optimizer_states()
        self.adopt([[table, *own] for table, own in zip(self.tbe.split_embedding_weights(), states, strict=True)])
        self.rows = [Rows.of(values, shard) for values, shard in zip(self.tables, shards, strict=False)]
        self._first_features = np.searchsorted(self.feature_table_map, range(len(self.tables) + 1))

    def _tbe_options(self) -> dict[str, Any]:
        return {}

    def _gradient_scale(self, settings: OptimizerSettings) -> float:
        """Row-wise Adagrad averages a row's squared gradient over its padding too.

        Scaling the gradient up by this gives the mean over the true width, and scaling the rate down the true step.
        """
        return math.sqrt(self.shards[0].padded_width / self.shards[0].width) if settings.is_rowwise else 1.0


class CpuLookup(FusedLookup):
    """A compiled loop of ours updates the rows wherever FBGEMM's CPU kernels fall short.

    Those have no Adam, no stochastic rounding and no weight decay that always applies, their Adagrad works on one value
    at a time, and their SGD sorts the ids.
    """

    location = EmbeddingLocation.HOST

    def __init__(self, shards: Sequence[LocalShard], context: Context) -> None:
        self._is_full_precision = shards[0].table.dtype is DataType.FP32
        is_rowwise = self._is_full_precision and shards[0].is_rowwise
        super().__init__(shards, context, Optimizer.ROWWISE_ADAGRAD if is_rowwise else Optimizer.SGD)
        widest_in_loop = plain_loop.WIDEST_IN_PLAIN_LOOP if is_rowwise and plain_loop.is_faster() else 0
        self._forward = CpuForward(self.tbe, self.tbe.weights_host.data)
        self._backward = CpuBackward(self.tbe, widest_in_loop)
        self._for_loop = np.array([rows.for_loop(0) for rows in self.rows])

    def forward(self, bags: Bags, expected: OptimizerSettings | None = None) -> Tensor:
        return self._forward(self.kernel_input(bags))

    def update(self, bags: Bags, gradient: Tensor, settings: OptimizerSettings) -> None:
        if not len(bags.ids):
            return
        bags = self.kernel_input(bags)
        if not self._is_full_precision or settings.decays or not settings.is_rowwise:
            self._update_in_loop(bags, gradient, settings)
        elif (scale := self._gradient_scale(settings)) == 1:
            self._backward(bags, gradient, settings)
        else:
            slower = settings._replace(learning_rate=settings.learning_rate / scale)
            self._backward(bags, gradient * scale, slower)

    def _update_in_loop(self, bags: Bags, gradient: Tensor, settings: OptimizerSettings) -> None:
        tables = (
            self._for_loop if self._is_full_precision else np.array([r.for_loop(settings.steps) for r in self.rows])
        )
        arrays = bags.ids.numpy(), bags.offsets.numpy(), NO_WEIGHTS if bags.weights is None else bags.weights.numpy()
        step_tables(tables, self._first_features, *arrays, gradient.numpy(), *loop_settings(settings))

    def _tbe_options(self) -> dict[str, Any]:
        size, dtype = sum(rows * width for rows, width in self.shapes), TORCH_TYPES[self.shards[0].table.dtype]
        return {"preallocated_host_buffers": {"weights": empty([size], self.context.device, dtype).zero_()}}


class _Recorded(NamedTuple):
    """A forward whose backward would take a step with these settings."""

    bags: Bags
    settings: OptimizerSettings
    output: GradientEdge


class CudaLookup(FusedLookup):
    """FBGEMM's update on CUDA is the backward of a forward, whose settings it keeps.

    So an update looks its bags up again, unless they and the settings are those that the last forward expected.
    """

    location = EmbeddingLocation.DEVICE

    def __init__(self, shards: Sequence[LocalShard], context: Context) -> None:
        super().__init__(shards, context, shards[0].optimizer)
        self._recorded: _Recorded | None = None

    def forward(self, bags: Bags, expected: OptimizerSettings | None = None) -> Tensor:
        self._drop_recorded()
        return self._run(bags, self.kernel_input(bags), expected)

    def update(self, bags: Bags, gradient: Tensor, settings: OptimizerSettings) -> None:
        if not self._is_fused(settings) or len(gradient) > most_bags(len(self.feature_table_map)):
            self._drop_recorded()
            update_by_rows(BagGradients(self, bags, gradient), settings)
            return
        if self._recorded is None or self._recorded.bags is not bags or self._recorded.settings != settings:
            self.forward(bags, settings)
        recorded, self._recorded, scale = self._recorded, None, self._gradient_scale(settings)
        if self._decays_apart(settings):
            self._decay(self.kernel_input(bags), settings)
        assert recorded is not None
        torch.autograd.backward(recorded.output, gradient if scale == 1 else gradient * scale)

    def _run(self, bags: Bags, ready: Bags, expected: OptimizerSettings | None) -> Tensor:
        """`ready` is the kernel's input for these bags."""
        if expected is None or not self._is_fused(expected):
            with torch.no_grad():
                return self.call_tbe(ready)
        self._configure(expected)
        with torch.enable_grad():
            output = self.call_tbe(ready)
        self._recorded = _Recorded(bags, expected, get_gradient_edge(output))
        return output.data

    def _configure(self, settings: OptimizerSettings) -> None:
        scale, (beta1, beta2) = self._gradient_scale(settings), settings.betas
        decay = 0.0 if self._decays_apart(settings) else settings.weight_decay * scale
        rate = settings.learning_rate / scale
        self.tbe.update_hyper_parameters(
            {"lr": rate, "eps": settings.eps, "beta1": beta1, "beta2": beta2, "weight_decay": decay}
        )
        if settings.kind is Optimizer.ADAM:
            self.tbe.iter_cpu.fill_(settings.steps)  # FBGEMM would count every forward as a step
            self.tbe.iter.fill_(settings.steps)

    def _is_fused(self, settings: OptimizerSettings) -> bool:
        return settings.kind is self._in_kernel and not settings.l2_penalty

    def _decays_apart(self, settings: OptimizerSettings) -> bool:
        return settings.weight_decay > 0 and settings.kind not in _DECAY_IN_KERNEL

    def _decay(self, ready: Bags, settings: OptimizerSettings) -> None:
        edges = starts_of(ready.counts)[self._first_features].tolist()
        for rows, (start, stop) in zip(self.rows, pairwise(edges), strict=True):
            decay_rows(rows, settings, ready.ids[start:stop])

    def _drop_recorded(self) -> None:
        self._recorded = None

    def _tbe_options(self) -> dict[str, Any]:
        return {"weight_decay_mode": WeightDecayMode.DECOUPLE} if self._in_kernel in _DECAY_IN_KERNEL else {}
