"""Output distribution: vectors from their holders to their consumers, and gradients back, in two exchanges each way."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from optplan.models.common.arrays import Ints
from optplan.runtime.comm.buffers import Buffers
from optplan.runtime.comm.matrix_copy import MatrixCopy, Places
from optplan.runtime.comm.ranks import Ranks
from optplan.runtime.comm.tensors import starts_of
from optplan.runtime.inputs.input_dist import Sizes
from optplan.runtime.routing.routing import Routing
from optplan.runtime.routing.vector_routes import Routes, VectorRoutes
from optplan.runtime.step.messages import Messages, exchange
from optplan.runtime.step.outputs import Outputs


class LookupLayout:
    """Where the vectors for each feature and consumer lie, if the outputs of a rank's lookups lie end to end."""

    def __init__(self, routing: Routing, sizes: Sizes, shapes: Sequence[Sequence[int]]) -> None:
        held, features, self._vectors = routing.held_features, routing.tbe_features, sizes.vectors
        self._index, self._turn = np.zeros(len(features.target), np.int64), np.argsort(routing.consumers)
        self._index[held] = np.arange(len(held))
        self.shapes, dimensions = shapes, np.array(shapes, np.int64).reshape(-1, 2)
        self.starts = starts_of(dimensions.prod(1))
        # A sequence TBE has its features below one another, and a pooled one has them side by side.
        steps = starts_of(features.padded_width[held] * np.where(features.is_sequence[held], self._vectors.sum(1), 1))
        shifts = self.starts[:-1] - steps[starts_of(routing.features_per_lookup)[:-1]]
        self._starts = steps[:-1] + shifts.repeat(routing.features_per_lookup)
        self._strides = dimensions[:, 1].repeat(routing.features_per_lookup)
        self._first_rows = self._vectors.cumsum(1) - self._vectors

    def rows(self, routes: Routes) -> Ints:
        return self._vectors[self._index[routes.feature], self._turn[routes.consumer]]

    def places(self, routes: Routes) -> Places:
        index = self._index[routes.feature]
        strides = self._strides[index]
        return Places(self._starts[index] + self._first_rows[index, self._turn[routes.consumer]] * strides, strides)

    def that_starts_with(self, routes: Routes, messages: Messages, order: Ints) -> tuple[int, int] | None:
        """The number and the start of the lookup whose output begins with these very messages, if there is one."""
        if not messages.total:
            return None
        found, wanted = self.places(routes), messages.places.at(order)
        lookup = int(self.starts[:-1].searchsorted(found.starts.min(), "right")) - 1
        start, stop = self.starts[lookup : lookup + 2].tolist()
        is_same = np.array_equal(found, (wanted.starts + start, wanted.strides)) and start + messages.total <= stop
        return (lookup, start) if is_same else None


class OutputDist:
    """The copies and exchanges of some shard groups, for batches of one set of sizes.

    The first exchange takes partial sums to relays, and the second takes vectors to consumers. The outputs are then
    assembled from the lookups' outputs and what came in, taken as one buffer. Backward runs all this in reverse.
    """

    def __init__(
        self, routing: Routing, routes: VectorRoutes, sizes: Sizes, lookups: LookupLayout, outputs: Outputs
    ) -> None:
        self._routes, self._made_size, self._has_padding = routes, int(lookups.starts[-1]), routing.has_padding
        self._lay_out_sending(routing, sizes, lookups)
        self._lay_out_assembly(routing, sizes, lookups, outputs)

    def _lay_out_sending(self, routing: Routing, sizes: Sizes, lookups: LookupLayout) -> None:
        routes, features = self._routes, routing.tbe_features
        made, relayed = routes.made, routes.relayed

        def packing(some: Routes, target: Places) -> MatrixCopy:
            return MatrixCopy(lookups.places(some), target, lookups.rows(some), features.padded_width[some.feature])

        rows = np.zeros(len(routes.outgoing.feature), np.int64)
        rows[routes.made_places] = lookups.rows(made)
        rows[routes.relayed_places] = sizes.peer_bags[relayed.consumer, routes.relayed_columns]
        self._outgoing = Messages(routes.outgoing, routes.outgoing.consumer, rows, routing)
        self._pack = packing(made, self._outgoing.places.at(routes.made_places))
        self._in_place = (
            None if len(relayed.feature) else lookups.that_starts_with(made, self._outgoing, routes.made_places)
        )
        if routes.has_relays:
            to_relays, sums = routes.to_relays, self._outgoing.places.at(routes.relayed_places)
            self._to_relays = Messages(to_relays, to_relays.sender, lookups.rows(to_relays), routing)
            self._relayed = Messages(relayed, relayed.holder, rows[routes.relayed_places], routing)
            self._pack_for_relays = packing(to_relays, self._to_relays.places)
            relayed_shapes = self._relayed.rows, self._relayed.widths
            self._relay = MatrixCopy(self._relayed.places, sums, *relayed_shapes, routes.relayed_adds)

    def _lay_out_assembly(self, routing: Routing, sizes: Sizes, lookups: LookupLayout, outputs: Outputs) -> None:
        routes, features = self._routes, routing.tbe_features
        own, incoming = routes.own, routes.incoming
        bags = sizes.bags[features.output[incoming.feature]]
        rows = np.where(features.is_sequence[incoming.feature], sizes.sequence_ids[incoming.source], bags)
        self._incoming = Messages(incoming, incoming.sender, rows, routing)
        arrived = np.add(self._incoming.places, [[self._made_size], [0]])
        terms = Routes(*np.concatenate([own, incoming], axis=1))
        source = Places(*np.concatenate([lookups.places(own), arrived], axis=1))
        rows = np.append(lookups.rows(own), rows)
        target = outputs.places(terms.feature, sizes.first_vectors[terms.source], sizes)
        widths, tensors = features.width[terms.feature], outputs.tensor_of[features.target[terms.feature]]
        self._scatter, is_copied = MatrixCopy(target, source, rows, widths), tensors < outputs.assembled
        self._assemble = MatrixCopy(
            source.at(is_copied), target.at(is_copied), rows[is_copied], widths[is_copied], routes.term_adds[is_copied]
        )
        # Each of the other terms is a whole output, which stays in the tensor where it was made or arrived.
        part = np.minimum(lookups.starts.searchsorted(source.starts, "right") - 1, len(lookups.shapes))
        views = np.column_stack([tensors, part, source.starts - lookups.starts[part], rows, widths, source.strides])
        self._views = views[~is_copied].tolist()

    @property
    def spare_size(self) -> int:
        """The room that `backward` needs behind the gradients of the lookups."""
        return self._incoming.total

    def forward(
        self, made: Sequence[Tensor], assembled: Tensor, results: list[Tensor], ranks: Ranks, buffers: Buffers
    ) -> None:
        """Fills in these groups' part of the assembled tensors, and puts the views of the others into `results`."""
        incoming = buffers.take([self._incoming.total])
        if self._routes.has_relays:
            to_relays, relayed = buffers.take([self._to_relays.total]), buffers.take([self._relayed.total])
            self._pack_for_relays.run(made, to_relays)
            finish_first = exchange(relayed, self._relayed, to_relays, self._to_relays, ranks, buffers)
        if self._routes.has_peers:
            if self._in_place:
                outgoing = made[self._in_place[0]].view(-1)[: self._outgoing.total]
            else:
                self._pack.run(made, outgoing := buffers.take([self._outgoing.total]))
            if self._routes.has_relays:
                finish_first()
                self._relay.run([relayed], outgoing)
            exchange(incoming, self._incoming, outgoing, self._outgoing, ranks, buffers)()
        parts = [*made, incoming]
        self._assemble.run(parts, assembled)
        for tensor, part, start, height, width, stride in self._views:
            results[tensor] = parts[part].as_strided((height, width), (stride, 1), start)

    def backward(self, gradients: Sequence[Tensor], made: Tensor, ranks: Ranks, buffers: Buffers) -> None:
        """Fills in these groups' part of the lookups' gradients, divided by the number of ranks in a replica."""
        size, incoming = self._outgoing.total, made.narrow(0, self._made_size, self._incoming.total)
        if self._has_padding:
            incoming.zero_()
        self._scatter.run(gradients, made, 1 / ranks.size)
        if not self._routes.has_peers:
            return
        outgoing = made.narrow(0, self._in_place[1], size) if self._in_place else buffers.take([size])
        exchange(outgoing, self._outgoing, incoming, self._incoming, ranks, buffers)()
        if self._routes.has_relays:
            to_relays, relayed = buffers.take([self._to_relays.total]), buffers.take([self._relayed.total])
            self._relay.reverse.run([outgoing], relayed)
            exchange(to_relays, self._to_relays, relayed, self._relayed, ranks, buffers)()
            self._pack_for_relays.reverse.run([to_relays], made)
        if not self._in_place:
            self._pack.reverse.run([outgoing], made)
