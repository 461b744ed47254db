"""Output distribution: vectors from their holders to their consumers, and gradients back, in two exchanges each way."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from optplan.models.common.arrays import Flags, Ints
from optplan.runtime.comm.buffers import Buffers, release
from optplan.runtime.comm.matrix_copy import ByRow, MatrixCopy
from optplan.runtime.comm.ranks import Ranks
from optplan.runtime.comm.runs import Places
from optplan.runtime.comm.tensors import starts_of
from optplan.runtime.inputs.input_dist import Sizes
from optplan.runtime.routing.routing import Routing
from optplan.runtime.routing.vector_routes import Routes, VectorRoutes
from optplan.runtime.step.messages import Messages, exchange
from optplan.runtime.step.outputs import Outputs, Targets


class LookupLayout:
    """Where the vectors for each feature and consumer lie, if the outputs of a rank's lookups lie end to end."""

    def __init__(self, routing: Routing, sizes: Sizes) -> None:
        held, features, self._vectors = routing.held_features, routing.tbe_features, sizes.vectors
        self._index, self._turn = np.zeros(len(features.target), np.int64), np.argsort(routing.consumers)
        self._index[held], self._first_features = np.arange(len(held)), starts_of(routing.features_per_lookup)
        # A sequence TBE has its features below one another, and a pooled one has them side by side.
        firsts, heights, widths = self._first_features[:-1], self._vectors.sum(1), features.padded_width[held]
        below = np.add.reduceat(heights, firsts), widths[firsts]
        beside = np.maximum.reduceat(heights, firsts).clip(min=1), np.add.reduceat(widths, firsts)
        dimensions = np.where(features.is_sequence[held[firsts]], below, beside).T
        self.shapes, self.starts = dimensions.tolist(), starts_of(dimensions.prod(1))
        steps = starts_of(widths * np.where(features.is_sequence[held], heights, 1))
        self._starts = steps[:-1] + (self.starts[:-1] - steps[firsts]).repeat(routing.features_per_lookup)
        self._strides = dimensions[:, 1].repeat(routing.features_per_lookup)
        self._first_rows = self._vectors.cumsum(1) - self._vectors

    def number_of(self, features: Ints) -> Ints:
        """The lookup that has each of these features, if this rank holds it."""
        return self._first_features.searchsorted(self._index[features], "right") - 1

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

    To keep the peak low, each buffer is taken only when it is written, and released once it has been read.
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
        terms, rows = Routes(*np.concatenate([own, incoming], axis=1)), np.append(lookups.rows(own), rows)
        arrived = np.arange(len(rows)) >= len(own.feature)
        apart = Places(*np.concatenate([lookups.places(own), self._incoming.places], axis=1))
        source = Places(apart.starts + self._made_size * arrived, apart.strides)
        target, by_row = outputs.places(terms.feature, sizes.first_vectors[terms.source], sizes)
        widths, tensors = features.width[terms.feature], outputs.tensor_of[features.target[terms.feature]]

        def copy(start: Places, end: Places, chosen: Flags) -> MatrixCopy:
            shapes = rows[chosen], widths[chosen]
            return MatrixCopy(start.at(chosen), end.at(chosen), *shapes, routes.term_adds[chosen], by_row[:, chosen])

        self._scatter_own, self._scatter = (copy(apart, target, chosen).reverse for chosen in (~arrived, arrived))
        is_stack, is_copied = tensors < len(routing.stacks), tensors < outputs.assembled
        behind_stacks = Places(target.starts - sizes.stack_rows @ outputs.widths[: len(routing.stacks)], target.strides)
        self._stack, self._assemble = copy(source, target, is_stack), copy(source, behind_stacks, is_copied & ~is_stack)
        # Each of the other terms is a whole output, which stays in the tensor where it was made or arrived.
        part = np.where(arrived, len(lookups.shapes), lookups.number_of(terms.feature))
        views = np.column_stack([tensors, part, source.starts - lookups.starts[part], rows, widths, source.strides])
        self._views = views[~is_copied].tolist()

    def forward(self, made: Sequence[Tensor], targets: Targets, by_row: ByRow, ranks: Ranks, buffers: Buffers) -> None:
        """Fills in these groups' part of the stacks and of the assembled tensors, and makes the views of the others."""
        parts = [*made, self._receive(made, ranks, buffers)] if self._routes.has_peers else made
        if self._stack:
            self._stack.run(parts, targets.stacks)
        if self._assemble:
            self._assemble.run(parts, targets.assembled, by_row=by_row)
        for tensor, part, start, height, width, stride in self._views:
            targets.views[tensor] = parts[part].as_strided((height, width), (stride, 1), start)
        if self._routes.has_peers:
            release(parts[-1])

    def backward(
        self, gradients: Sequence[Tensor], made: Callable[[], Tensor], by_row: ByRow, ranks: Ranks, buffers: Buffers
    ) -> None:
        """Fills in these groups' part of the lookups' gradients, divided by the number of ranks in a replica."""
        scale = 1 / ranks.size
        is_own_last = self._routes.has_peers and (self._outgoing.is_narrow or not self._in_place)
        if self._routes.has_peers:
            leaving = buffers.take([self._incoming.total])
            self._scatter.run(gradients, leaving.zero_() if self._has_padding else leaving, scale, by_row)
        if not is_own_last:  # the gradients are in the cache now, and the exchange needs this memory anyway
            self._scatter_own.run(gradients, made(), scale, by_row)
        if self._routes.has_peers:
            self._send_back(leaving, made, ranks, buffers)
        if is_own_last:
            self._scatter_own.run(gradients, made(), scale, by_row)

    def _receive(self, made: Sequence[Tensor], ranks: Ranks, buffers: Buffers) -> Tensor:
        if self._routes.has_relays:
            self._pack_for_relays.run(made, to_relays := buffers.take([self._to_relays.total]))
            relayed = exchange(to_relays, self._to_relays, self._relayed, ranks, buffers)
        if self._in_place:
            outgoing = made[self._in_place[0]].as_strided([self._outgoing.total], [1])
        else:
            self._pack.run(made, outgoing := buffers.take([self._outgoing.total]))
        if self._routes.has_relays:
            self._relay.run([relayed], outgoing)
            release(relayed)
        return exchange(outgoing, self._outgoing, self._incoming, ranks, buffers)

    def _send_back(self, leaving: Tensor, made: Callable[[], Tensor], ranks: Ranks, buffers: Buffers) -> None:
        span = self._in_place and (self._in_place[1], self._outgoing.total)
        destination = (lambda: made().narrow(0, *span)) if span else None
        returned = exchange(leaving, self._incoming, self._outgoing, ranks, buffers, destination)
        if not span:
            self._pack.reverse.run([returned], made())
        if self._routes.has_relays:
            self._relay.reverse.run([returned], relayed := buffers.take([self._relayed.total]))
        release(returned)
        if self._routes.has_relays:
            from_relays = exchange(relayed, self._relayed, self._to_relays, ranks, buffers)
            self._pack_for_relays.reverse.run([from_relays], made())
            release(from_relays)
