"""Output distribution: one phase's vectors from their holders to their consumers, and its gradients back."""

from collections.abc import Sequence

import torch
from torch import Tensor

from optplan.runtime.comm.buffers import Buffers
from optplan.runtime.comm.ranks import Channel, Exchange, Ranks
from optplan.runtime.comm.timer import Task
from optplan.runtime.inputs.input_dist import Inputs
from optplan.runtime.routing.routing import Lane
from optplan.runtime.step import panels
from optplan.runtime.step.panels import Panels

Held = dict[tuple[Lane, int], Panels]
"""Views of the outputs of this rank's lookups, or of their gradients, by lane and consumer."""

Pieces = list[list[Tensor]]
"""For each output, the vectors or gradients of each of its blocks of columns."""


class OutputDist:
    """Holders send to a consumer's relay, which sums. That is the consumer, or a rank of the holders' own host.

    Ranks start the messages of an exchange by lane and then by consumer, so that they match.
    """

    def __init__(self, lanes: Sequence[Lane], ranks: Ranks, buffers: Buffers) -> None:
        self._lanes, self._ranks, self._buffers = lanes, ranks, buffers
        rank = ranks.rank
        routes = [
            (lane, consumer, lane.relay(consumer))
            for lane in lanes
            for consumer in (lane.consumers if rank in lane.holders or rank in (lane.pod or ()) else [rank])
        ]
        self._to_relays = [route for route in routes if rank in route[0].holders and route[2] != rank]
        self._relayed = [(lane, consumer) for lane, consumer, relay in routes if relay == rank]
        self._from_relays = [(lane, lane.relay(rank)) for lane in lanes if lane.relay(rank) != rank]

    def forward(self, inputs: Inputs, held: Held, pieces: Pieces) -> Task:
        """Fills in this phase's `pieces`."""
        rank = self._ranks.rank
        to_relays, to_consumers = self._exchange(), self._exchange()
        for lane, consumer, relay in self._to_relays:
            to_relays.send(relay, panels.pack(held[lane, consumer], self._buffers))
        parts = {route: self._receive_parts(to_relays, *route, inputs, held) for route in self._relayed}
        to_relays.start()
        yield
        to_relays.wait()
        arrived: dict[Lane, Panels] = {}
        for (lane, consumer), by_holder in parts.items():
            combined = self._combine(lane, by_holder, inputs)
            if consumer == rank:
                arrived[lane] = combined
            else:
                to_consumers.send(consumer, panels.pack(combined, self._buffers))
        for lane, relay in self._from_relays:
            arrived[lane] = self._receive(to_consumers, relay, panels.message_shapes(lane, rank, inputs))
        to_consumers.start()
        yield
        to_consumers.wait()
        for lane, message in arrived.items():
            blocks = (
                message[0].unsafe_split_with_sizes(lane.widths, 1) if panels.is_side_by_side(lane, inputs) else message
            )
            for slot, block in zip(lane.slots, blocks, strict=True):
                pieces[slot.output][slot.piece] = block if slot.width == slot.padded_width else block[:, : slot.width]

    def backward(self, inputs: Inputs, held: Held, pieces: Pieces) -> Task:
        """Fills in this phase's part of `held`, with gradients divided by the number of ranks."""
        rank = self._ranks.rank
        to_relays, to_holders = self._exchange(), self._exchange()
        for lane, relay in self._from_relays:
            message, gradient = panels.new_message(panels.message_shapes(lane, rank, inputs), self._buffers)
            self._join(lane, pieces, gradient)
            to_relays.send(relay, message)
        gradients = {
            (lane, consumer): self._receive(to_relays, consumer, panels.message_shapes(lane, consumer, inputs))
            for lane, consumer in self._relayed
            if consumer != rank
        }
        to_relays.start()
        if any(lane.pod for lane in self._lanes):
            yield
        to_relays.wait()
        for lane, consumer in self._relayed:
            if consumer != rank:
                self._send_to_holders(to_holders, lane, gradients[lane, consumer], held.get((lane, consumer)))
            else:
                self._send_own(to_holders, lane, inputs, held.get((lane, rank)), pieces)
        copies = []
        for lane, consumer, relay in self._to_relays:
            targets = held[lane, consumer]
            if panels.is_message(targets):
                to_holders.receive(relay, targets[0])
            else:
                copies.append((targets, self._receive(to_holders, relay, panels.shapes_of(targets))))
        to_holders.start()
        yield
        to_holders.wait()
        for targets, received in copies:
            panels.copy_panels(targets, received)

    def _exchange(self) -> Exchange:
        return Exchange(self._ranks, Channel.VECTORS)

    def _receive(self, exchange: Exchange, peer: int, shapes: Sequence[panels.Shape]) -> Panels:
        message, views = panels.new_message(shapes, self._buffers)
        exchange.receive(peer, message)
        return views

    def _receive_parts(self, exchange: Exchange, lane: Lane, consumer: int, inputs: Inputs, held: Held) -> list[Panels]:
        """What each holder has for a consumer."""
        if lane in inputs.places:
            shapes = [[(count, lane.widths[0])] for count in inputs.sent_ids[lane].sum(1).tolist()]
        else:
            shapes = [panels.message_shapes(lane, consumer, inputs)] * len(lane.holders)
        return [
            held[lane, consumer] if holder == self._ranks.rank else self._receive(exchange, holder, shape)
            for holder, shape in zip(lane.holders, shapes, strict=True)
        ]

    def _combine(self, lane: Lane, by_holder: list[Panels], inputs: Inputs) -> Panels:
        """Sums pooled vectors, and puts those of a sequence back in the order of its ids."""
        if lane in inputs.places:
            in_order = torch.cat([panel for part in by_holder for panel in part]).index_select(0, inputs.places[lane])
            return panels.unpack(in_order, panels.message_shapes(lane, self._ranks.rank, inputs))
        for part in by_holder[1:]:
            torch._foreach_add_(by_holder[0], part)
        return by_holder[0]

    def _join(self, lane: Lane, pieces: Pieces, targets: Panels) -> None:
        """Writes this rank's gradients for a lane into `targets`."""
        by_slot = []
        for slot in lane.slots:
            block = pieces[slot.output][slot.piece]
            padding = slot.padded_width - slot.width
            by_slot.append(torch.nn.functional.pad(block, (0, padding)) if padding else block)
        if len(targets) < len(by_slot):
            torch.cat(by_slot, 1, out=targets[0])
        else:
            panels.copy_panels(targets, by_slot)
        if self._ranks.size > 1:
            torch._foreach_mul_(targets, 1 / self._ranks.size)

    def _send_own(self, exchange: Exchange, lane: Lane, inputs: Inputs, own: Panels | None, pieces: Pieces) -> None:
        if own is not None and lane not in inputs.places:
            self._join(lane, pieces, own)
            self._send_to_holders(exchange, lane, own, None)
            return
        message, gradient = panels.new_message(panels.message_shapes(lane, self._ranks.rank, inputs), self._buffers)
        self._join(lane, pieces, gradient)
        if lane not in inputs.places:
            self._send_to_holders(exchange, lane, [message], None)
            return
        in_order = message.view(-1, lane.widths[0])
        as_sent = self._buffers.take(in_order.shape).index_copy_(0, inputs.places[lane], in_order)
        for holder, part in zip(lane.holders, as_sent.split(inputs.sent_ids[lane].sum(1).tolist()), strict=True):
            if own is not None and holder == self._ranks.rank:
                panels.copy_panels(own, panels.unpack(part, panels.shapes_of(own)))
            else:
                exchange.send(holder, part)

    def _send_to_holders(self, exchange: Exchange, lane: Lane, gradient: Panels, own: Panels | None) -> None:
        if own is not None:
            panels.copy_panels(own, gradient)
        others = [holder for holder in lane.holders if holder != self._ranks.rank]
        message = panels.pack(gradient, self._buffers) if others else gradient[0]
        for holder in others:
            exchange.send(holder, message)
