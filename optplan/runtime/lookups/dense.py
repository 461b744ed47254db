"""The `dense` kernel, for data-parallel tables: FBGEMM's dense TBE, with the optimizer applied after an all-reduce."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import groupby

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import DenseTableBatchedEmbeddingBagsCodegen
from torch import Tensor

from optplan.models.enums import Optimizer
from optplan.runtime.lookups.base import Backward, Bags, Context, LocalShard
from optplan.runtime.lookups.tbe import TORCH_TYPES, TbeLookup
from optplan.runtime.optimizers import OptimizerSettings


class DenseLookup(TbeLookup):
    """Its backward only sets `gradient`. The caller sums that over the ranks, and then calls `update`."""

    def __init__(self, shards: Sequence[LocalShard], context: Context) -> None:
        super().__init__(shards, context)
        self.tbe = DenseTableBatchedEmbeddingBagsCodegen(
            self.shapes, self.feature_table_map, use_cpu=context.device.type == "cpu"
        )
        self._weights = self.tbe.weights.data.zero_().to(TORCH_TYPES[shards[0].table.dtype])
        del self.tbe.weights
        self.gradient, self._optimizer = self._weights.new_empty(0), context.optimizer
        self._runs: list[tuple[int, list[Tensor]]] = []  # the true width, weights and states of neighbours of one width
        start = 0
        for (width, padded_width), run in groupby(shards, lambda shard: (shard.width, shard.padded_width)):
            rows = [shard.rows for shard in run]
            weights = self._weights[start : start + sum(rows) * padded_width].view(-1, padded_width)
            widths = context.optimizer.state_widths(padded_width)
            values = [weights, *(torch.zeros(sum(rows), columns, device=context.device) for columns in widths)]
            self._runs.append((width, values))
            self._tensors += map(list, zip(*(tensor.split(rows) for tensor in values), strict=True))
            start += weights.numel()

    def forward(self, bags: Bags, training: bool) -> tuple[Tensor, Backward | None]:
        # The kernel gives a gradient in the type of the weights, so FP16 tables are looked up through an FP32 copy.
        self.tbe.weights = weights = self._weights.data.float().requires_grad_(training)
        # The operator records its own backward below autograd's layer of the dispatcher, which would warn of that.
        with (
            torch.set_grad_enabled(training),
            torch._C._AutoDispatchBelowAutograd() if weights.is_cpu else nullcontext(),
        ):
            output = self.tbe(*self.kernel_input(bags), None if bags.weights is None else self.no_gradient_for_weights)
        del self.tbe.weights
        backward = partial(self._backward, replace(self.context.optimizer), bags, weights, output)
        return output.data, backward if training else None

    def _backward(
        self, optimizer: OptimizerSettings, bags: Bags, weights: Tensor, output: Tensor, gradient: Tensor
    ) -> None:
        self._optimizer = optimizer
        [self.gradient] = torch.autograd.grad(output, weights, gradient)
        if optimizer.kind is Optimizer.ADAM:  # it steps only the rows that some rank looked up
            looked_up = self.gradient.new_zeros(self.first_rows[-1]).index_fill_(0, self.stacked_ids(bags), 1)
            self.gradient = torch.cat([self.gradient, looked_up])

    def update(self) -> None:
        optimizer = self._optimizer
        start, first_row = 0, self._weights.numel()
        for width, padded_values in self._runs:
            rows, padded_width = padded_values[0].shape
            gradient = self.gradient[start : start + rows * padded_width].view(rows, padded_width)[:, :width]
            values = [tensor[:, :width] for tensor in padded_values]
            if optimizer.kind is Optimizer.ADAM:
                looked_up = self.gradient[first_row : first_row + rows].nonzero().view(-1)
                optimizer.update_rows(values, looked_up, gradient[looked_up])
            else:
                optimizer.update(values, gradient)
            start, first_row = start + rows * padded_width, first_row + rows
        self.gradient = self.gradient.new_empty(0)
