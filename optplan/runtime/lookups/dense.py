"""The `dense` kernel, for data-parallel tables, whose gradients are summed over the ranks before they are applied."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import DenseTableBatchedEmbeddingBagsCodegen
from torch import Tensor

from optplan.models.common.enums import DataType, Optimizer
from optplan.models.costs.memory import DENSE_GRADIENT_BYTES
from optplan.models.inputs.table import Table
from optplan.runtime.comm.tensors import starts_of
from optplan.runtime.lookups.base import Bags, Context, LocalShard, padded, row_chunks
from optplan.runtime.lookups.cpu_operators import CpuForward
from optplan.runtime.lookups.fused import FusedLookup
from optplan.runtime.lookups.optimizers import OptimizerSettings
from optplan.runtime.lookups.row_gradients import row_gradients
from optplan.runtime.lookups.tbe import TORCH_TYPES, TbeLookup, split_rows
from optplan.runtime.lookups.update_cpu import NO_WEIGHTS, table_gradients
from optplan.runtime.lookups.updates import Rows, update_all


def is_large(table: Table) -> bool:
    """Whether the plan leaves too little room for the table's whole gradient, and for an FP32 copy of FP16 rows."""
    copies = 1 if table.dtype is DataType.FP32 else 2
    return copies * table.rows * padded(table.dim, table.dtype) * 4 > DENSE_GRADIENT_BYTES


class Block(NamedTuple):
    """The gradient of a range of rows of each of a lookup's shards.

    Attributes:
        values: It is flat, and is to be summed over the ranks in place.
        sizes: How many of its values each shard has, unless it also marks the rows that were looked up.
        apply: Takes a step from the sum.
    """

    values: Tensor
    sizes: list[int]
    apply: Callable[[OptimizerSettings], None]


class DenseLookup(TbeLookup):
    """FBGEMM's dense TBE."""

    def __init__(self, shards: Sequence[LocalShard], context: Context) -> None:
        super().__init__(shards, context)
        self.tbe = DenseTableBatchedEmbeddingBagsCodegen(
            self.shapes, self.feature_table_map, use_cpu=context.device.type == "cpu"
        )
        self._weights = self.tbe.weights.data.zero_().to(TORCH_TYPES[shards[0].table.dtype])
        del self.tbe.weights
        self._on_cpu = CpuForward(self.tbe, self._weights)
        heights, widths = np.array(self.shapes).T
        starts = starts_of(heights * widths)
        self._features = np.column_stack([starts[:-1], starts[1:], widths])[self.feature_table_map]
        self._runs: list[Rows] = []  # neighbours of one width are updated as one table
        start = 0
        for (_, padded_width), neighbours in groupby(shards, lambda shard: (shard.width, shard.padded_width)):
            run = list(neighbours)
            rows = [shard.rows for shard in run]
            weights = self._weights[start : start + sum(rows) * padded_width].view(-1, padded_width)
            states = run[0].state_widths(padded_width)
            values = [weights, *(torch.zeros(sum(rows), columns, device=context.device) for columns in states)]
            self._runs.append(Rows.of(values, run[0]))
            self._tensors += split_rows(values, rows)
            start += weights.numel()

    def forward(self, bags: Bags, expected: OptimizerSettings | None = None) -> Tensor:
        ready = self.kernel_input(bags)
        return self._on_cpu(ready) if ready.ids.is_cpu else self._look_up(ready, self._weights.float())

    def block_size(self, marks_rows: bool) -> int:
        """With `marks_rows`, the block ends in a value for each row, which is 1 if that was looked up."""
        return len(self._weights) + (int(self.first_rows[-1]) if marks_rows else 0)

    def block(self, bags: Bags, gradient: Tensor, values: Tensor) -> Block:
        """Writes the gradient of all rows into `values`, which has a `block_size`."""
        ready, totals, marks = self.kernel_input(bags), values[: len(self._weights)], values[len(self._weights) :]
        if gradient.is_cpu:
            ids, offsets = ready.ids.numpy(), ready.offsets.numpy()
            weights = NO_WEIGHTS if ready.weights is None else ready.weights.numpy()
            table_gradients(totals.numpy(), self._features, ids, offsets, weights, gradient.numpy())
        else:
            with torch.enable_grad():
                leaf = self._weights.data.float().requires_grad_()
                totals.copy_(torch.autograd.grad(self._look_up(ready, leaf), leaf, gradient)[0])
        if len(marks):
            marks.zero_().index_fill_(0, self.stacked_ids(bags), 1)
        return Block(values, [shard.rows * shard.padded_width for shard in self.shards], partial(self._apply, values))

    def _look_up(self, ready: Bags, weights: Tensor) -> Tensor:
        """On CUDA the output and gradient have the type of the weights, so it gets an FP32 copy of FP16 ones."""
        self.tbe.weights = weights
        output = self.call_tbe(ready)
        del self.tbe.weights
        return output

    def _apply(self, values: Tensor, settings: OptimizerSettings) -> None:
        start, marks = 0, values[len(self._weights) :]
        for run in self._runs:
            rows, width = run.values[0].shape
            gradient = values[start : start + rows * width].view(rows, width)
            update_all(run, settings, gradient, marks[:rows] if len(marks) else None)
            start, marks = start + rows * width, marks[rows:]


class LargeDenseLookup(FusedLookup):
    """Runs one table that has no room for its whole gradient, which is built, summed and applied in ranges of rows."""

    def __init__(self, shards: Sequence[LocalShard], context: Context) -> None:
        self.location = EmbeddingLocation.HOST if context.device.type == "cpu" else EmbeddingLocation.DEVICE
        super().__init__(shards, context, Optimizer.SGD)

    def forward(self, bags: Bags, expected: OptimizerSettings | None = None) -> Tensor:
        with torch.no_grad():
            return self.call_tbe(self.kernel_input(bags))

    def blocks(self, bags: Bags, gradient: Tensor, marks_rows: bool) -> Iterator[Block]:
        """Each block is made only when it is asked for. With `marks_rows`, it has one more column."""
        [rows], [(height, width)] = self.rows, self.shapes
        by_bag = gradient.unflatten(1, (-1, width)).transpose(0, 1).reshape(-1, width)
        bounds = [*(start for start, _ in row_chunks(0, height, width + 1, DENSE_GRADIENT_BYTES // 8)), height]
        blocks = row_gradients(self.kernel_input(bags), by_bag, bounds, marks_rows)
        for start, stop in pairwise(bounds):
            block = next(blocks)
            marks = block[:, -1] if marks_rows else None
            apply = partial(update_all, rows.between(start, stop), gradient=block, looked_up=marks)
            yield Block(block.view(-1), [block.numel()], apply)
