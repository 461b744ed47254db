"""Makes outputs from the distinct rows that a rank asked for, and sums their gradients for each row."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from numba import carray
from torch import Tensor

from optplan.models.common.arrays import Ints
from optplan.runtime.comm.buffers import Buffers
from optplan.runtime.comm.compiled import compiled, floats_at
from optplan.runtime.lookups.base import Bags

RowGradients = Callable[[Sequence[Tensor]], Tensor]

_NO_WEIGHTS = np.empty(0, np.float32)


def pool(rows: Tensor, bags: Bags, outputs: Sequence[Tensor], buffers: Buffers) -> RowGradients:
    """Fills the outputs, whose rows are the sums of these bags in turn. They may be columns of wider tensors.

    It returns a function from their gradients to that of `rows`.
    """
    if rows.is_cpu:
        _sum_bags(rows.numpy(), *_arrays(bags, outputs))
        return partial(_gradients_on_cpu, rows.shape, bags, buffers)
    with torch.enable_grad():
        leaf = rows.data.requires_grad_()
        sums = torch.nn.functional.embedding_bag(
            bags.ids, leaf, bags.offsets, mode="sum", per_sample_weights=bags.weights, include_last_offset=True
        )
    torch._foreach_copy_(list(outputs), sums.data.split_with_sizes([len(output) for output in outputs]))
    edge = torch.autograd.graph.get_gradient_edge(sums)  # which, unlike the sums, takes no memory
    return lambda gradients: torch.autograd.grad(edge, leaf, torch.cat(list(gradients)))[0]


def _gradients_on_cpu(shape: torch.Size, bags: Bags, buffers: Buffers, gradients: Sequence[Tensor]) -> Tensor:
    """torch's own backward would sort the ids first."""
    gradients = [each if each.stride(1) == 1 else each.contiguous() for each in gradients]
    sums = buffers.take(shape).zero_()
    _add_to_rows(sums.numpy(), *_arrays(bags, gradients))
    return sums


def _arrays(bags: Bags, matrices: Sequence[Tensor]) -> tuple[Ints, Ints, np.ndarray, Ints]:
    """A matrix is given by its address, the bytes from one row to the next, and its height."""
    layouts = np.array([(each.data_ptr(), 4 * each.stride(0), len(each)) for each in matrices])
    return (
        bags.ids.numpy(),
        bags.offsets.numpy(),
        _NO_WEIGHTS if bags.weights is None else bags.weights.numpy(),
        layouts,
    )


@compiled
def _sum_bags(rows: np.ndarray, ids: Ints, offsets: Ints, weights: np.ndarray, outputs: Ints) -> None:
    width, bag = rows.shape[1], 0
    for address, step, height in outputs:
        for number in range(height):
            output, start, stop = carray(floats_at(address + number * step), width), offsets[bag], offsets[bag + 1]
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
            bag += 1


@compiled
def _add_to_rows(rows: np.ndarray, ids: Ints, offsets: Ints, weights: np.ndarray, gradients: Ints) -> None:
    width, bag = rows.shape[1], 0
    for address, step, height in gradients:
        for number in range(height):
            gradient = carray(floats_at(address + number * step), width)
            for index in range(offsets[bag], offsets[bag + 1]):
                row, weight = np.uint64(ids[index]), weights[index] if len(weights) else np.float32(1)
                for column in range(width):
                    rows[row, column] += weight * gradient[column]
            bag += 1
