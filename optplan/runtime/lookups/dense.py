"""The `dense` kernel, for data-parallel tables: FBGEMM's dense TBE, with the optimizer applied after an all-reduce."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import groupby, pairwise

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import DenseTableBatchedEmbeddingBagsCodegen
from torch import Tensor

from optplan.models.common.enums import DataType
from optplan.models.costs.memory import DENSE_GRADIENT_BYTES
from optplan.models.inputs.table import Table
from optplan.runtime.lookups.base import Backward, Bags, Context, LocalShard, padded, row_chunks
from optplan.runtime.lookups.fused import UnfusedLookup
from optplan.runtime.lookups.optimizers import OptimizerSettings
from optplan.runtime.lookups.row_gradients import row_gradients
from optplan.runtime.lookups.tbe import TORCH_TYPES, TbeLookup, split_rows
from optplan.runtime.lookups.updates import Rows, update_all


def is_large(table: Table) -> bool:
    """Whether the plan leaves too little room for the table's whole gradient, and for an FP32 copy of FP16 rows."""
    copies = 1 if table.dtype is DataType.FP32 else 2
    return copies * table.rows * padded(table.dim, table.dtype) * 4 > DENSE_GRADIENT_BYTES


class DenseLookup(TbeLookup):
    """Backward changes nothing, but leaves flat tensors in `sums`. Once they are all-reduced, `update` applies them."""

    def __init__(self, shards: Sequence[LocalShard], context: Context) -> None:
        super().__init__(shards, context)
        self.tbe = DenseTableBatchedEmbeddingBagsCodegen(
            self.shapes, self.feature_table_map, use_cpu=context.device.type == "cpu"
        )
        self._weights = self.tbe.weights.data.zero_().to(TORCH_TYPES[shards[0].table.dtype])
        del self.tbe.weights
        self._optimizer = context.optimizer
        self.sums: list[Tensor] = []
        self._runs: list[Rows] = []  # neighbours of one width are updated as one table
        start = 0
        for (_, padded_width), neighbours in groupby(shards, lambda shard: (shard.width, shard.padded_width)):
            run = list(neighbours)
            rows = [shard.rows for shard in run]
            weights = self._weights[start : start + sum(rows) * padded_width].view(-1, padded_width)
            widths = context.optimizer.state_widths(padded_width)
            values = [weights, *(torch.zeros(sum(rows), columns, device=context.device) for columns in widths)]
            self._runs.append(Rows.of(values, run[0], context))
            self._tensors += split_rows(values, rows)
            start += weights.numel()

    def forward(self, bags: Bags, training: bool) -> tuple[Tensor, Backward | None]:
        # The kernel gives a gradient in the type of the weights, so FP16 tables are looked up through an FP32 copy.
        self.tbe.weights = weights = self._weights.data.float().requires_grad_(training)
        # The operator records its own backward below autograd's layer of the dispatcher, which would warn of that.
        with (
            torch.set_grad_enabled(training),
            torch._C._AutoDispatchBelowAutograd() if weights.is_cpu else nullcontext(),
        ):
            output = self.call_tbe(self.kernel_input(bags))
        del self.tbe.weights
        backward = partial(self._backward, self.step_settings(), bags, weights, output)
        return output.data, backward if training else None

    def _backward(
        self, optimizer: OptimizerSettings, bags: Bags, weights: Tensor, output: Tensor, gradient: Tensor
    ) -> None:
        self._optimizer, self.sums = optimizer, list(torch.autograd.grad(output, weights, gradient))
        if optimizer.moves_without_gradient:
            self.sums.append(gradient.new_zeros(self.first_rows[-1]).index_fill_(0, self.stacked_ids(bags), 1))

    def update(self) -> None:
        (gradients, *looked_up), self.sums = self.sums, []
        start = first_row = 0
        for run in self._runs:
            rows, width = run.values[0].shape
            gradient = gradients[start : start + rows * width].view(rows, width)
            update_all(run, self._optimizer, gradient, looked_up[0][first_row:][:rows] if looked_up else None)
            start, first_row = start + rows * width, first_row + rows


class LargeDenseLookup(UnfusedLookup):
    """Runs one table that has no room for its whole gradient, which is built, summed and applied in ranges of rows."""

    def _step(self, optimizer: OptimizerSettings, bags: Bags, gradient: Tensor) -> None:
        self._pending = [(optimizer, bags, gradient)]

    def sums(self) -> Iterator[Tensor]:
        """After backward, yields flat tensors to all-reduce in place. It applies each before it makes the next."""
        (optimizer, bags, gradient), [rows], [(height, width)] = self._pending.pop(), self.rows, self.shapes
        by_bag = gradient.unflatten(1, (-1, width)).transpose(0, 1).reshape(-1, width)
        bounds = [*(start for start, _ in row_chunks(0, height, width + 1, DENSE_GRADIENT_BYTES // 4)), height]
        blocks = row_gradients(bags, by_bag, bounds, optimizer.moves_without_gradient)
        for start, stop in pairwise(bounds):
            block = next(blocks)
            yield block.view(-1)
            update_all(rows.between(start, stop), optimizer, block, block[:, -1] if block.shape[1] > width else None)
