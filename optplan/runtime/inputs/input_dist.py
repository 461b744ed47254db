"""Input distribution: sends each id to the ranks that hold its row, for all tables at once."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from optplan.models.common.arrays import Ints
from optplan.models.costs import wire
from optplan.runtime.comm.id_ranges import IdRanges
from optplan.runtime.comm.matrix_copy import ByRow
from optplan.runtime.comm.replicas import Replicas
from optplan.runtime.comm.tensors import (
    empty,
    gather_segments,
    remembering_upload,
    starts_of,
    to_device,
)
from optplan.runtime.inputs.batch_checks import BatchChecker, CheckedBatch
from optplan.runtime.inputs.bucketize import Bucketizer, Buckets
from optplan.runtime.inputs.compaction import Compactor, expansions_of
from optplan.runtime.inputs.lookup_bags import LookupBags
from optplan.runtime.inputs.row_requests import NOTHING, RowRequests
from optplan.runtime.inputs.weight_routes import WeightRoutes
from optplan.runtime.lookups.base import Bags
from optplan.runtime.routing.id_routes import Field, IdRoutes
from optplan.runtime.routing.lookup_kinds import LookupKind
from optplan.runtime.routing.routing import Routing

_REFUSED, _PREFETCHED, _LEARNS_WEIGHTS = _FLAGS = 1, 2, 4


class BadBatch(NamedTuple):
    """Some rank's batch was refused. `error` is this rank's reason, if it has one."""

    error: Exception | None


class Sizes(NamedTuple):
    """All that the layout of a step's vectors depends on.

    Attributes:
        bags: This rank's batch size for each output.
        peer_bags: Every rank's batch size for the outputs of `IdRoutes.sized`.
        vectors: The vectors to make here, by held feature and consumer.
        sequence_ids: The number of ids of each of this rank's sources. It is zero for those that are pooled.
        first_vectors: For a source of a sequence table that is split by rows, where it starts in `ByRow.order`. For
            one of distinct ids, where its rows go in their stack.
        stack_rows: The height of each stack of distinct rows.
    """

    bags: Ints
    peer_bags: Ints
    vectors: Ints
    sequence_ids: Ints
    first_vectors: Ints
    stack_rows: Ints


class Inputs(NamedTuple):
    """What a rank knows once the ids of a batch have been distributed.

    Attributes:
        bags: The input of each of this rank's lookups.
        stack_bags: For each stack of distinct rows, the bags to make from it.
        by_row: The lengths of the bags of `Routing.means`, and the order of the sequences that are split by rows.
        expansions: For each output whose bags were de-duplicated, the row of it that each sample or id gets.
        inverses: For each compact output, the row of each id.
        weight_routes: The way back for the gradient of the ids' weights, if any rank needs that.
        learned_weights: The caller's own tensor of those weights, if this rank needs it.
    """

    sizes: Sizes
    bags: dict[LookupKind, Bags]
    stack_bags: list[Bags]
    by_row: ByRow
    expansions: dict[int, Tensor]
    inverses: dict[int, Tensor]
    weight_routes: WeightRoutes | None
    learned_weights: Tensor | None

    def tensors(self) -> Iterator[Tensor]:
        """The tensors that a step reads."""
        yield from (*self.expansions.values(), *self.inverses.values())
        for fields in (*self.bags.values(), *self.stack_bags, self.by_row, self.weight_routes or ()):
            yield from (field for field in fields if isinstance(field, Tensor))


class InputDist:
    """Sends each peer a header with the sizes, and then one message with the segments that it needs.

    These arrive in one buffer behind the rank's own segments, from which the lookups gather their inputs.

    Args:
        concatenated: The outputs in each tensor that joins several, as indices into `Routing.outputs`.
        compact: The outputs that are to have each distinct row once.
    """

    def __init__(
        self,
        routing: Routing,
        concatenated: Mapping[str, Sequence[int]],
        replicas: Replicas,
        device: torch.device,
        compact: Sequence[int] = (),
    ) -> None:
        self.routes, self._routing, self.replicas, self._device = IdRoutes(routing), routing, replicas, device
        ranks = self._ranks = replicas.within
        self._flag_bits, self._upload = to_device(np.array(_FLAGS, np.int32), device), remembering_upload(device)
        self._checker = BatchChecker(routing, concatenated, device)
        self._compactor = Compactor(routing, compact, device) if compact else None
        self._bucketizers = [Bucketizer(split, device) for split in self.routes.row_splits]
        self._requests = RowRequests(routing, device) if routing.stacks else None
        self._has_peers = ranks.size > 1 and not all(group.is_replicated for group in routing.groups)
        self._peers = np.arange(ranks.size) != ranks.rank
        # Weights travel among the ids, as floats of the same size.
        is_narrow = wire.id_bytes(routing.plan.job) == 4
        self._id_type, self._weight_type = (torch.int32, torch.float32) if is_narrow else (torch.int64, torch.float64)
        self._lookup_bags = LookupBags(routing, self.routes, self._weight_type)

    def reroute(self, table: str, ranges: IdRanges) -> None:
        """Sends a table's raw ids by other ranges of keys from now on."""
        self._routing.key_ranges[table] = ranges
        self._bucketizers = [Bucketizer(split, self._device) for split in IdRoutes(self._routing).row_splits]
        self._requests = self._requests and RowRequests(self._routing, self._device)

    def distribute(
        self, given: Any, is_prefetch: bool = False, tables: Collection[str] | None = None
    ) -> tuple[Inputs | BadBatch, bool]:
        """Also returns whether any rank's call is a prefetch. If `tables` names some, the others get no bags."""
        routes, flags = self.routes, _PREFETCHED * is_prefetch
        inverses: dict[int, Tensor] = {}
        try:
            batch = self._checker.check(given, tables)
            expansions = expansions_of(batch, self._routing)
            if self._compactor:
                batch, inverses = self._compactor.run(batch)
                inverses |= {i: inverses[i].index_select(0, expansions.pop(i)) for i in inverses if i in expansions}
            buckets = [bucketizer.split(batch) for bucketizer in self._bucketizers]
            if self._requests:
                requests, places = self._requests.split(batch)
                buckets.append(requests)
        except Exception as error:  # whatever it is, the other ranks must hear of it
            nothing = np.zeros(len(self._routing.outputs) + routes.source_count, np.int64)
            return BadBatch(error), bool(self._exchange_headers(flags | _REFUSED, nothing)[0] & _PREFETCHED)
        counts = _on_host([split.counts for split in buckets])
        if self._requests:
            buckets[-1] = requests._replace(ids=requests.ids[: counts[-1].sum()])
        bags, by_source = batch.bags[batch.positions], np.concatenate([batch.counts[batch.positions], *counts])
        flags |= _LEARNS_WEIGHTS * (batch.learned_weights is not None)
        flags, headers = self._exchange_headers(flags, np.concatenate([bags, by_source]))
        if flags & _REFUSED:
            return BadBatch(None), bool(flags & _PREFETCHED)

        gathered, by_segment = self._exchange_segments(batch, buckets, counts, headers)
        requested = self._requests.requested(batch, places, counts[-1]) if self._requests else NOTHING
        firsts, order = self._order(buckets, counts)
        vectors, peer_bags = by_segment[routes.vector_segments], headers[:, 1 : 1 + len(routes.sized)]
        first_vectors = np.concatenate([*firsts, requested.first_rows])
        inputs = Inputs(
            Sizes(bags, peer_bags, vectors, by_source * routes.is_sequence, first_vectors, requested.rows),
            self._lookup_bags.of(gathered, by_segment, vectors.sum(1)),
            requested.bags,
            ByRow(self._divisors(batch), order),
            expansions,
            inverses,
            WeightRoutes.of(self._routing, routes, by_segment, batch, buckets) if flags & _LEARNS_WEIGHTS else None,
            batch.learned_weights,
        )
        return inputs, bool(flags & _PREFETCHED)

    def _exchange_headers(self, flags: int, sizes: Ints) -> tuple[int, Ints]:
        """Returns the flags of all ranks of all replicas together, and the header that each peer has for this rank."""
        headers, size = np.concatenate([[flags], sizes])[self.routes.header], self._ranks.size
        if self.replicas.everyone.size > 1:
            width, outgoing = self.routes.header_sizes[self._ranks.rank], to_device(headers.astype("i4"), self._device)
            incoming = outgoing.new_empty(size * width) if size > 1 else outgoing
            if size > 1:
                self._ranks.all_to_all(incoming, outgoing, [width] * size, self.routes.header_sizes)
            if self.replicas.across.size > 1:  # a replica that skipped a bad batch alone would fall out of step
                column = incoming.view(size, width)[:, :1]
                column.copy_(self.replicas.across.largest((column & self._flag_bits).amax(0)).sum())
            headers = incoming.cpu().numpy().astype(np.int64)
        headers = headers.reshape(size, -1)
        return int(np.bitwise_or.reduce(headers[:, 0])), headers

    def _exchange_segments(
        self, batch: CheckedBatch, buckets: Sequence[Buckets], counts: Sequence[Ints], headers: Ints
    ) -> tuple[Tensor, Ints]:
        """Returns the segments of `IdRoutes.lookup_order`, and the size of every segment and then a zero."""
        parts: list[CheckedBatch | Buckets] = [batch, *buckets]
        routes, of_ids = self.routes, [batch.counts, *counts]
        of_weights = [sizes * (part.weights is not None) for part, sizes in zip(parts, of_ids, strict=True)]
        arriving = headers[:, routes.size_columns] * self._peers[:, None]
        sizes = np.concatenate(
            [*(part.bags for part in parts), *of_ids, *of_weights, arriving[self._peers].ravel(), [0]]
        )
        place = _segment_places(batch, routes.source_count - len(batch.positions), len(sizes))
        weights = [part.weights.to(self._weight_type).view(self._id_type) for part in parts if part.weights is not None]
        own = [*(part.lengths for part in parts), *(part.ids for part in parts), *weights]
        total, received = int(sizes.sum()), arriving.sum(1).tolist()
        buffer = empty([total], self._device, self._id_type)
        kept, incoming = buffer.split_with_sizes([total - sum(received), sum(received)])
        torch.cat(own, out=kept)
        if self._has_peers:
            outgoing = place[routes.outgoing]
            sent = np.diff(starts_of(sizes[outgoing])[routes.first_outgoing]).tolist()
            leaving = gather_segments(buffer, sizes, outgoing, self._upload)
            self._ranks.all_to_all(incoming, leaving, received, sent)
        return gather_segments(buffer, sizes, place[routes.lookup_order], self._upload), sizes[place]

    def _order(self, buckets: Sequence[Buckets], counts: Sequence[Ints]) -> tuple[list[Ints], Tensor | None]:
        """A sequence's vectors arrive by holder. Returns where each source starts in their order, and that order."""
        firsts = [np.zeros(len(self._routing.outputs), np.int64)]
        parts: list[Tensor] = []
        for split, bucket, sizes in zip(self.routes.row_splits, buckets, counts, strict=False):
            firsts.append((sum(map(len, parts)) + starts_of(sizes)[:-1]) * split.is_sequence)
            if split.is_sequence and bucket.origins is not None:
                parts.append(bucket.origins)
        return firsts, torch.cat(parts) if parts else None

    def _divisors(self, batch: CheckedBatch) -> Tensor | None:
        if not len(means := self._routing.means):
            return None
        return gather_segments(batch.lengths, batch.bags, batch.positions[means], self._upload).float().clamp_(min=1)


def _on_host(tensors: Sequence[Tensor]) -> list[Ints]:
    """Downloads flat tensors with one stall for all."""
    if len(tensors) < 2:
        return [tensor.cpu().numpy() for tensor in tensors]
    return np.split(torch.cat(list(tensors)).cpu().numpy(), np.cumsum([len(tensor) for tensor in tensors[:-1]]))


def _segment_places(batch: CheckedBatch, buckets: int, segments: int) -> Ints:
    """The place in a rank's buffer of each segment, as `IdRoutes` numbers them.

    The two orders differ because a batch may list its features in any way, and hold some that no table reads.
    """
    lists = len(batch.bags) + buckets
    sources = np.concatenate([batch.positions, np.arange(len(batch.bags), lists)])
    return np.concatenate(
        [*(field * lists + sources for field in range(len(Field))), np.arange(len(Field) * lists, segments)]
    )
