"""The `dense` kernel, for data-parallel tables: FBGEMM's dense TBE, with the optimizer applied after an all-reduce."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import groupby

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import DenseTableBatchedEmbeddingBagsCodegen
from torch import Tensor

from optplan.models.common.enums import DataType, Optimizer
from optplan.models.costs.memory import DENSE_GRADIENT_BYTES
from optplan.models.inputs.table import Table
from optplan.runtime.lookups.base import Backward, Bags, Context, LocalShard, padded, row_chunks
from optplan.runtime.lookups.fused import UnfusedLookup
from optplan.runtime.lookups.optimizers import OptimizerSettings
from optplan.runtime.lookups.tbe import TORCH_TYPES, TbeLookup, split_rows

_TEMPORARIES = 16  # an update works on this part of a chunk at once, so that its temporaries stay in the CPU's cache


class Replicated(ABC):
    """A lookup whose backward changes nothing until the ranks have pooled their gradients."""

    @abstractmethod
    def to_sum(self) -> Iterator[Tensor]:
        """Yields tensors that the caller must sum over the ranks in place, each before it asks for the next."""

    @abstractmethod
    def update(self) -> None:
        """Finishes the step, after the last sum."""


def is_large(table: Table) -> bool:
    """Whether the plan leaves too little room for the table's whole gradient, and for an FP32 copy of FP16 rows."""
    copies = 1 if table.dtype is DataType.FP32 else 2
    return copies * table.rows * padded(table.dim, table.dtype) * 4 > DENSE_GRADIENT_BYTES


class DenseLookup(TbeLookup, Replicated):
    def __init__(self, shards: Sequence[LocalShard], context: Context) -> None:
        super().__init__(shards, context)
        self.tbe = DenseTableBatchedEmbeddingBagsCodegen(
            self.shapes, self.feature_table_map, use_cpu=context.device.type == "cpu"
        )
        self._weights = self.tbe.weights.data.zero_().to(TORCH_TYPES[shards[0].table.dtype])
        del self.tbe.weights
        self._optimizer = context.optimizer
        self._sums: list[Tensor] = []
        self._runs: list[tuple[int, list[Tensor]]] = []  # the true width, weights and states of neighbours of one width
        start = 0
        for (width, padded_width), run in groupby(shards, lambda shard: (shard.width, shard.padded_width)):
            rows = [shard.rows for shard in run]
            weights = self._weights[start : start + sum(rows) * padded_width].view(-1, padded_width)
            widths = context.optimizer.state_widths(padded_width)
            values = [weights, *(torch.zeros(sum(rows), columns, device=context.device) for columns in widths)]
            self._runs.append((width, values))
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
            output = self.tbe(*self.kernel_input(bags), None if bags.weights is None else self.no_gradient_for_weights)
        del self.tbe.weights
        backward = partial(self._backward, replace(self.context.optimizer), bags, weights, output)
        return output.data, backward if training else None

    def _backward(
        self, optimizer: OptimizerSettings, bags: Bags, weights: Tensor, output: Tensor, gradient: Tensor
    ) -> None:
        self._optimizer, self._sums = optimizer, list(torch.autograd.grad(output, weights, gradient))
        if optimizer.kind is Optimizer.ADAM:  # it steps only the rows that some rank looked up
            self._sums.append(gradient.new_zeros(self.first_rows[-1]).index_fill_(0, self.stacked_ids(bags), 1))

    def to_sum(self) -> Iterator[Tensor]:
        return iter(self._sums)

    def update(self) -> None:
        (gradients, *looked_up), self._sums = self._sums, []
        start = first_row = 0
        for width, padded_values in self._runs:
            rows, padded_width = padded_values[0].shape
            gradient = gradients[start : start + rows * padded_width].view(rows, padded_width)
            for low, high in row_chunks(0, rows, padded_width * _TEMPORARIES):
                *values, part = (tensor[low:high, :width] for tensor in (*padded_values, gradient))
                if looked_up:
                    chosen = looked_up[0][first_row + low : first_row + high].nonzero().view(-1)
                    self._optimizer.update_rows(values, chosen, part[chosen])
                else:
                    self._optimizer.update(values, part)
            start, first_row = start + rows * padded_width, first_row + rows


class LargeDenseLookup(UnfusedLookup, Replicated):
    """Runs a table that has no room for its whole gradient, which is built, summed and applied in ranges of rows."""

    def _step(self, optimizer: OptimizerSettings, bags: Bags, gradient: Tensor) -> None:
        self._pending = [(optimizer, *table) for table in self._row_gradients(bags, gradient)]

    def to_sum(self) -> Iterator[Tensor]:
        pending, self._pending = self._pending, []
        for (optimizer, padded_values, gradients), shard in zip(pending, self.shards, strict=False):
            values = [tensor[:, : shard.width] for tensor in padded_values]
            for start, stop in row_chunks(0, len(values[0]), shard.width + 1):
                rows, own = gradients.between(start, stop)
                block = own.new_zeros(stop - start, shard.width + 1)  # the last column counts who looked a row up
                block.index_copy_(0, rows - start, torch.nn.functional.pad(own[:, : shard.width], (0, 1), value=1))
                yield block
                chosen = block[:, -1].nonzero().view(-1)
                optimizer.update_rows(values, chosen + start, block[chosen, :-1])

    def update(self) -> None:
        """Each block was applied as soon as it was summed."""
