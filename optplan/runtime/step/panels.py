"""How a lane's vectors are laid out in a lookup's output and in a message.

A message is a list of *panels*, matrices that follow one another. With one batch size it is a single panel, with the
slots side by side as a TBE makes them. With variable batch sizes or sequences, each slot has a panel of its own.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from optplan.runtime.comm.buffers import Buffers
from optplan.runtime.inputs.input_dist import Inputs
from optplan.runtime.routing.routing import Lane

Panels = list[Tensor]
Shape = tuple[int, int]


def is_side_by_side(lane: Lane, inputs: Inputs) -> bool:
    return not (lane in inputs.variable_lanes or lane.kind.is_sequence)


def message_shapes(lane: Lane, consumer: int, inputs: Inputs) -> list[Shape]:
    """Of a sequence table, a rank knows this only for itself."""
    if is_side_by_side(lane, inputs):
        return [(int(inputs.batch_sizes[consumer, lane.slots[0].feature]), sum(lane.widths))]
    rows = inputs.sent_ids[lane].sum(0) if lane.kind.is_sequence else inputs.batch_sizes[consumer, lane.features]
    return list(zip(rows.tolist(), lane.widths, strict=True))


def lookup_panels(matrix: Tensor, lanes: Sequence[Lane], inputs: Inputs) -> dict[tuple[Lane, int], Panels]:
    """Views of a lookup's output, or of its gradient, for each of its lanes and consumers."""
    panels: dict[tuple[Lane, int], Panels] = {}
    start = 0
    for lane in lanes:
        vectors = inputs.vectors[lane]
        strips = (
            [(sum(lane.widths), vectors[0])]
            if is_side_by_side(lane, inputs)
            else zip(lane.widths, vectors, strict=True)
        )
        for width, by_consumer in strips:
            rows = by_consumer.tolist()
            if lane.kind.is_sequence:
                strip, start = matrix[start : start + sum(rows)], start + sum(rows)
            else:
                strip, start = matrix[: sum(rows), start : start + width], start + width
            for consumer, panel in zip(lane.consumers, strip.split_with_sizes(rows), strict=True):
                panels.setdefault((lane, consumer), []).append(panel)
    return panels


def new_message(shapes: Sequence[Shape], buffers: Buffers) -> tuple[Tensor, Panels]:
    """An unfilled message, and its panels."""
    if len(shapes) == 1:
        message = buffers.take(shapes[0])
        return message, [message]
    message = buffers.take([sum(rows * width for rows, width in shapes)])
    return message, unpack(message, shapes)


def unpack(message: Tensor, shapes: Sequence[Shape]) -> Panels:
    parts = message.view(-1).unsafe_split_with_sizes([rows * width for rows, width in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


def pack(panels: Panels, buffers: Buffers) -> Tensor:
    """The message of these panels, copied only if they are not one already."""
    if is_message(panels):
        return panels[0]
    message, targets = new_message(shapes_of(panels), buffers)
    copy_panels(targets, panels)
    return message


def is_message(panels: Panels) -> bool:
    return len(panels) == 1 and panels[0].is_contiguous()


def shapes_of(panels: Panels) -> list[Shape]:
    return [(panel.shape[0], panel.shape[1]) for panel in panels]


def copy_panels(targets: Panels, sources: Panels) -> None:
    torch._foreach_copy_(targets, sources)
