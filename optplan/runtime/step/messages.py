"""How a shard group's vectors are laid out in a lookup's output and in a message.

A message is one or more matrices, end to end. With one batch size it is a single matrix, with the features side by
side as a TBE makes them. With variable batch sizes or sequences, each feature has a matrix of its own.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from optplan.runtime.comm.buffers import Buffers
from optplan.runtime.inputs.input_dist import Inputs
from optplan.runtime.routing.routing import ShardGroup

Matrices = list[Tensor]
Shape = tuple[int, int]
Held = dict[tuple[ShardGroup, int], Matrices]
"""Views of the outputs of this rank's lookups, or of their gradients, by shard group and consumer."""


def is_side_by_side(group: ShardGroup, inputs: Inputs) -> bool:
    return not (group in inputs.variable_groups or group.kind.is_sequence)


def shapes_for(group: ShardGroup, consumer: int, inputs: Inputs) -> list[Shape]:
    """The shapes of the matrices that a consumer gets. Of a sequence table, a rank knows only its own."""
    if is_side_by_side(group, inputs):
        return [(int(inputs.batch_sizes[consumer, group.features[0].feature]), sum(group.widths))]
    rows = inputs.sent_ids[group].sum(0) if group.kind.is_sequence else inputs.batch_sizes[consumer, group.sources]
    return list(zip(rows.tolist(), group.widths, strict=True))


def lookup_views(output: Tensor, groups: Sequence[ShardGroup], inputs: Inputs) -> Held:
    """Views of a lookup's output, or of its gradient, for each of its shard groups and consumers."""
    matrices: Held = {}
    start = 0
    for group in groups:
        vectors = inputs.vectors[group]
        widths = [sum(group.widths)] if is_side_by_side(group, inputs) else group.widths
        for width, by_consumer in zip(widths, vectors, strict=False):
            rows = by_consumer.tolist()
            if group.kind.is_sequence:
                strip, start = output[start : start + sum(rows)], start + sum(rows)
            else:
                strip, start = output[: sum(rows), start : start + width], start + width
            for consumer, matrix in zip(group.consumers, strip.split_with_sizes(rows), strict=True):
                matrices.setdefault((group, consumer), []).append(matrix)
    return matrices


def allocate(shapes: Sequence[Shape], buffers: Buffers) -> tuple[Tensor, Matrices]:
    """An unfilled message, and its matrices."""
    if len(shapes) == 1:
        message = buffers.take(shapes[0])
        return message, [message]
    message = buffers.take([sum(rows * width for rows, width in shapes)])
    return message, unpack(message, shapes)


def unpack(message: Tensor, shapes: Sequence[Shape]) -> Matrices:
    parts = message.view(-1).unsafe_split_with_sizes([rows * width for rows, width in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


def pack(matrices: Matrices, buffers: Buffers) -> Tensor:
    """The message of these matrices, copied only if they are not one already."""
    if is_message(matrices):
        return matrices[0]
    message, targets = allocate(shapes_of(matrices), buffers)
    torch._foreach_copy_(targets, matrices)
    return message


def is_message(matrices: Matrices) -> bool:
    return len(matrices) == 1 and matrices[0].is_contiguous()


def shapes_of(matrices: Matrices) -> list[Shape]:
    return [(matrix.shape[0], matrix.shape[1]) for matrix in matrices]
