"""Output distribution: one phase's vectors from their holders to their consumers, and its gradients back."""

from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from optplan.runtime.comm.buffers import Buffers
from optplan.runtime.comm.ranks import Channel, Exchange, Ranks
from optplan.runtime.comm.timer import Task
from optplan.runtime.inputs.input_dist import Inputs
from optplan.runtime.routing.routing import ShardGroup
from optplan.runtime.step import messages
from optplan.runtime.step.messages import Held, Matrices, allocate, pack, shapes_for, shapes_of, unpack

Columns = list[list[Tensor]]
"""For each output, the vectors or gradients of each of its blocks of columns."""


class OutputDist:
    """Holders send their partial sums to a relay, which adds them: the consumer, or a rank of the holders' host.

    Ranks start the messages of an exchange by group and then by consumer, so that they match.
    """

    def __init__(self, groups: Sequence[ShardGroup], ranks: Ranks, buffers: Buffers) -> None:
        self._groups, self._ranks, self._buffers = groups, ranks, buffers
        rank = ranks.rank
        routes = [
            (group, consumer, group.relay(consumer))
            for group in groups
            for consumer in (group.consumers if rank in group.holders or rank in (group.pod or ()) else [rank])
        ]
        self._to_relays = [route for route in routes if rank in route[0].holders and route[2] != rank]
        self._relayed = [(group, consumer) for group, consumer, relay in routes if relay == rank]
        self._from_relays = [(group, group.relay(rank)) for group in groups if group.relay(rank) != rank]

    def forward(self, inputs: Inputs, held: Held, columns: Columns) -> Task:
        """Fills in this phase's `columns`."""
        rank = self._ranks.rank
        to_relays, to_consumers = self._exchange(), self._exchange()
        for group, consumer, relay in self._to_relays:
            to_relays.send(relay, pack(held[group, consumer], self._buffers))
        parts = {route: self._parts(to_relays, *route, inputs, held) for route in self._relayed}
        to_relays.start()
        yield
        to_relays.wait()
        arrived: dict[ShardGroup, Matrices] = {}
        for (group, consumer), by_holder in parts.items():
            combined = self._combine(group, by_holder, inputs)
            if consumer == rank:
                arrived[group] = combined
            else:
                to_consumers.send(consumer, pack(combined, self._buffers))
        for group, relay in self._from_relays:
            arrived[group] = self._receive(to_consumers, relay, shapes_for(group, rank, inputs))
        to_consumers.start()
        yield
        to_consumers.wait()
        for group, message in arrived.items():
            blocks = (
                message[0].unsafe_split_with_sizes(group.widths, 1)
                if messages.is_side_by_side(group, inputs)
                else message
            )
            for (output, number, _, width, *_), block in zip(group.features, blocks, strict=True):
                columns[output][number] = block if width == block.shape[1] else block[:, :width]

    def backward(self, inputs: Inputs, held: Held, columns: Columns) -> Task:
        """Fills in this phase's part of `held`, with gradients divided by the number of ranks."""
        rank = self._ranks.rank
        to_relays, to_holders = self._exchange(), self._exchange()
        for group, relay in self._from_relays:
            message, gradient = allocate(shapes_for(group, rank, inputs), self._buffers)
            self._join(group, columns, gradient)
            to_relays.send(relay, message)
        gradients = {
            (group, consumer): self._receive(to_relays, consumer, shapes_for(group, consumer, inputs))
            for group, consumer in self._relayed
            if consumer != rank
        }
        to_relays.start()
        if any(group.pod for group in self._groups):
            yield
        to_relays.wait()
        for group, consumer in self._relayed:
            if consumer != rank:
                self._send_to_holders(to_holders, group, gradients[group, consumer], held.get((group, consumer)))
            else:
                self._send_own(to_holders, group, inputs, held.get((group, rank)), columns)
        copies = []
        for group, consumer, relay in self._to_relays:
            targets = held[group, consumer]
            if messages.is_message(targets):
                to_holders.receive(relay, targets[0])
            else:
                copies.append((targets, self._receive(to_holders, relay, shapes_of(targets))))
        to_holders.start()
        yield
        to_holders.wait()
        for targets, received in copies:
            torch._foreach_copy_(targets, received)

    def _exchange(self) -> Exchange:
        return Exchange(self._ranks, Channel.VECTORS)

    def _receive(self, exchange: Exchange, peer: int, shapes: Sequence[messages.Shape]) -> Matrices:
        message, views = allocate(shapes, self._buffers)
        exchange.receive(peer, message)
        return views

    def _parts(
        self, exchange: Exchange, group: ShardGroup, consumer: int, inputs: Inputs, held: Held
    ) -> list[Matrices]:
        """Returns the matrices in which each holder's vectors for a consumer are, or will arrive."""
        if group in inputs.places:
            shapes = [[(count, group.widths[0])] for count in inputs.sent_ids[group].sum(1).tolist()]
        else:
            shapes = [shapes_for(group, consumer, inputs)] * len(group.holders)
        return [
            held[group, consumer] if holder == self._ranks.rank else self._receive(exchange, holder, shape)
            for holder, shape in zip(group.holders, shapes, strict=True)
        ]

    def _combine(self, group: ShardGroup, by_holder: list[Matrices], inputs: Inputs) -> Matrices:
        """Sums pooled vectors, and puts those of a sequence back in the order of its ids."""
        if group in inputs.places:
            in_order = torch.cat(list(chain(*by_holder))).index_select(0, inputs.places[group])
            return unpack(in_order, shapes_for(group, self._ranks.rank, inputs))
        for part in by_holder[1:]:
            torch._foreach_add_(by_holder[0], part)
        return by_holder[0]

    def _join(self, group: ShardGroup, columns: Columns, targets: Matrices) -> None:
        """Writes this rank's gradients for a shard group into `targets`."""
        by_feature = []
        for feature in group.features:
            block = columns[feature.output][feature.block]
            padding = feature.padded_width - feature.width
            by_feature.append(torch.nn.functional.pad(block, (0, padding)) if padding else block)
        if len(targets) < len(by_feature):
            torch.cat(by_feature, 1, out=targets[0])
        else:
            torch._foreach_copy_(targets, by_feature)
        if self._ranks.size > 1:
            torch._foreach_mul_(targets, 1 / self._ranks.size)

    def _send_own(
        self, exchange: Exchange, group: ShardGroup, inputs: Inputs, own: Matrices | None, columns: Columns
    ) -> None:
        if own is not None and group not in inputs.places:
            self._join(group, columns, own)
            self._send_to_holders(exchange, group, own, None)
            return
        message, gradient = allocate(shapes_for(group, self._ranks.rank, inputs), self._buffers)
        self._join(group, columns, gradient)
        if group not in inputs.places:
            self._send_to_holders(exchange, group, [message], None)
            return
        in_order = message.view(-1, group.widths[0])
        as_sent = self._buffers.take(in_order.shape).index_copy_(0, inputs.places[group], in_order)
        for holder, part in zip(group.holders, as_sent.split(inputs.sent_ids[group].sum(1).tolist()), strict=True):
            if own is not None and holder == self._ranks.rank:
                torch._foreach_copy_(own, unpack(part, shapes_of(own)))
            else:
                exchange.send(holder, part)

    def _send_to_holders(self, exchange: Exchange, group: ShardGroup, gradient: Matrices, own: Matrices | None) -> None:
        if own is not None:
            torch._foreach_copy_(own, gradient)
        others = [holder for holder in group.holders if holder != self._ranks.rank]
        message = pack(gradient, self._buffers) if others else gradient[0]
        for holder in others:
            exchange.send(holder, message)
