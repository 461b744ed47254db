"""Makes outputs from the distinct rows that a rank asked for, and sums their gradients for each row."""

from collections.abc import Sequence

import numpy as np
import torch
from numba import carray
from torch import Tensor

from optplan.models.common.arrays import Ints
from optplan.runtime.comm.buffers import Buffers
from optplan.runtime.comm.compiled import compiled, floats_at, side_by_side
from optplan.runtime.lookups.base import Bags
from optplan.runtime.routing.routing import Stack

_NO_WEIGHTS, _NO_ROWS = np.empty(0, np.float32), np.empty((0, 0), np.float32)


class Pooling:
    """Fills the outputs, whose rows are these bags of a stack in turn. They may be columns of wider tensors.

    Args:
        learns_weights: Whether the weights of the ids need a gradient, for which the rows must be kept.
    """

    def __init__(self, stack: Stack, rows: Tensor, bags: Bags, outputs: Sequence[Tensor], learns_weights: bool) -> None:
        self._stack, self._shape, self._bags, self._learns = stack, rows.shape, bags, learns_weights and stack.weighted
        if rows.is_cpu:
            self._rows = rows.numpy() if self._learns else _NO_ROWS
            _sum_bags(rows.numpy(), *self._arrays(outputs))
            return
        with torch.enable_grad():
            self._leaves = [rows.data.requires_grad_()]
            if (weights := bags.weights) is not None and self._learns:
                self._leaves.append(weights := weights.data.requires_grad_())
            sums = torch.nn.functional.embedding_bag(
                bags.ids,
                self._leaves[0],
                bags.offsets,
                mode="sum",
                per_sample_weights=weights,
                include_last_offset=True,
            )
            if stack.is_mean:
                sums.div_(bags.offsets.diff().clamp_(min=1)[:, None])
        torch._foreach_copy_(list(outputs), sums.data.split_with_sizes([len(output) for output in outputs]))
        self._edge = torch.autograd.graph.get_gradient_edge(sums)  # which, unlike the sums, takes no memory

    def backward(self, gradients: Sequence[Tensor], buffers: Buffers) -> list[Tensor]:
        """From the gradients of the outputs, makes that of the rows, and then that of the weights if they need one."""
        if self._stack.frozen and not self._learns:  # it is never read, but has its place among the others
            return [gradients[0].new_empty([]).expand(self._shape)]
        if not gradients[0].is_cpu:
            joined = torch.cat(list(gradients)) if len(gradients) > 1 else gradients[0]
            return list(torch.autograd.grad(self._edge, self._leaves, joined, retain_graph=True))
        # torch's own backward would sort the ids first.
        sums = buffers.take(self._shape).zero_()
        of_weights = sums.new_empty(len(self._bags.ids) * self._learns)
        _add_to_rows(sums.numpy(), self._rows, of_weights.numpy(), *self._arrays(gradients))
        return [sums, of_weights] if self._learns else [sums]

    def _arrays(self, matrices: Sequence[Tensor]) -> tuple[Ints, Ints, np.ndarray, bool, Ints]:
        """A matrix is given by its address, its height, and the bytes from one row and one column to the next."""
        layouts = np.array([(each.data_ptr(), len(each), 4 * each.stride(0), 4 * each.stride(1)) for each in matrices])
        weights = _NO_WEIGHTS if self._bags.weights is None else self._bags.weights.numpy()
        return self._bags.ids.numpy(), self._bags.offsets.numpy(), weights, self._stack.is_mean, layouts


@compiled
def _sum_bags(rows: np.ndarray, ids: Ints, offsets: Ints, weights: np.ndarray, is_mean: bool, outputs: Ints) -> None:
    width, bag = rows.shape[1], 0
    for address, height, distance, _ in outputs:
        for number in range(height):
            output, start, stop = carray(floats_at(address + number * distance), width), offsets[bag], offsets[bag + 1]
            if start == stop:
                output[:] = 0
            for index in range(start, stop):
                row, weight = np.uint64(ids[index]), weights[index] if len(weights) else np.float32(1)
                if index == start:
                    for column in range(width):
                        output[column] = weight * rows[row, column]
                else:
                    for column in range(width):
                        output[column] += weight * rows[row, column]
            if is_mean and stop - start > 1:
                for column in range(width):
                    output[column] /= np.float32(stop - start)
            bag += 1


@compiled
def _add_to_rows(
    sums: np.ndarray,
    rows: np.ndarray,
    of_weights: np.ndarray,
    ids: Ints,
    offsets: Ints,
    weights: np.ndarray,
    is_mean: bool,
    gradients: Ints,
) -> None:
    """Also fills `of_weights`, unless it is empty."""
    width, bag, scratch = sums.shape[1], 0, np.empty(sums.shape[1], np.float32)
    for address, height, distance, step in gradients:
        for number in range(height):
            place = side_by_side(address + number * distance, step, width, np.int64(scratch.ctypes.data))
            gradient, start, stop = carray(floats_at(place), width), offsets[bag], offsets[bag + 1]
            divisor = np.float32(stop - start if is_mean else 1)
            for index in range(start, stop):
                row, weight = np.uint64(ids[index]), (weights[index] if len(weights) else np.float32(1)) / divisor
                for column in range(width):
                    sums[row, column] += weight * gradient[column]
                if len(of_weights):
                    product = np.float32(0)
                    for column in range(width):
                        product += rows[row, column] * gradient[column]
                    of_weights[index] = product / divisor
            bag += 1
    scratch[0] = 0  # keeps it alive, since only its address is used above
