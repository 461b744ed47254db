"""Input distribution: sends each id to the ranks that hold its row, for all tables at once."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from enum import IntFlag
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from optplan.models.common.arrays import Ints
from optplan.models.costs import wire
from optplan.runtime.comm.replicas import Replicas
from optplan.runtime.comm.tensors import empty, gather_segments, offsets_of, ranges, starts_of, to_device
from optplan.runtime.inputs.batch_checks import BatchChecker, CheckedBatch
from optplan.runtime.inputs.bucketize import Bucketizer, Buckets
from optplan.runtime.inputs.row_requests import NOTHING, RowRequests
from optplan.runtime.lookups.base import Bags
from optplan.runtime.routing.id_routes import Field, IdRoutes, fields_of
from optplan.runtime.routing.lookup_kinds import LookupKind
from optplan.runtime.routing.routing import Routing


class _Flag(IntFlag):
    REFUSED = 1
    PREFETCHED = 2


class BadBatch(NamedTuple):
    """Some rank's batch was refused. `error` is this rank's reason, if it has one."""

    error: Exception | None


class Sizes(NamedTuple):
    """All that the layout of a step's vectors depends on.

    Attributes:
        bags: This rank's batch size for each output.
        peer_bags: Every rank's batch size for the outputs of `IdRoutes.sized`.
        vectors: The vectors to make here, by held feature and consumer.
        sequence_ids: The number of ids of each of this rank's sources. It is all zero without sequence tables.
        first_vectors: For a source of a sequence table that is split by rows, how many ids earlier holders got. For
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
        places: For each output of a sequence table that is split by rows, where each id's vector will arrive in it.
        stack_bags: For each stack of distinct rows, the bags to make from it.
    """

    batch: CheckedBatch
    sizes: Sizes
    bags: dict[LookupKind, Bags]
    places: dict[int, Tensor]
    stack_bags: list[Bags]

    def tensors(self) -> Iterator[Tensor]:
        """The tensors that a step reads."""
        yield from (self.batch.lengths, *self.batch.inverse_indices.values(), *self.places.values())
        for bags in (*self.bags.values(), *self.stack_bags):
            yield from (field for field in bags if isinstance(field, Tensor))


class InputDist:
    """Sends each peer a header with the sizes, and then one message with the segments that it needs.

    These arrive in one buffer behind the rank's own segments, from which the lookups gather their inputs.
    """

    def __init__(
        self, routing: Routing, concatenated: Mapping[str, Sequence[str]], replicas: Replicas, device: torch.device
    ) -> None:
        self.routes, self._routing, self.replicas, self._device = IdRoutes(routing), routing, replicas, device
        ranks = self._ranks = replicas.within
        self._flag_bits = to_device(np.array(list(_Flag), np.int32), device)
        self._checker = BatchChecker(routing, concatenated, device)
        self._bucketizers = [Bucketizer(split, device) for split in self.routes.row_splits]
        self._requests = RowRequests(routing, device) if routing.stacks else None
        self._has_sequences = any(group.kind.is_sequence for group in routing.groups)
        self._has_peers = ranks.size > 1 and not all(group.is_replicated for group in routing.groups)
        self._peers = np.arange(ranks.size) != ranks.rank
        # Weights travel among the ids, as floats of the same size.
        is_narrow = wire.id_bytes(routing.plan.job) == 4
        self._id_type, self._weight_type = (torch.int32, torch.float32) if is_narrow else (torch.int64, torch.float64)

    def distribute(
        self, given: Any, is_prefetch: bool = False, tables: Collection[str] | None = None
    ) -> tuple[Inputs | BadBatch, bool]:
        """Also returns whether any rank's call is a prefetch. If `tables` names some, the others get no bags."""
        routes, flags = self.routes, _Flag.PREFETCHED.value * is_prefetch
        try:
            batch = self._checker.check(given, tables)
            buckets = [bucketizer.split(batch) for bucketizer in self._bucketizers]
            if self._requests:
                buckets.append(self._requests.split(batch))
        except Exception as error:  # whatever it is, the other ranks must hear of it
            nothing = np.zeros(len(self._routing.outputs) + routes.source_count, np.int64)
            return BadBatch(error), bool(self._exchange_headers(flags | _Flag.REFUSED, nothing)[0] & _Flag.PREFETCHED)
        counts = [batch.counts, *_on_host([split.counts for split in buckets])]
        buckets = [each._replace(ids=each.ids[: sizes.sum()]) for each, sizes in zip(buckets, counts[1:], strict=True)]
        parts: list[CheckedBatch | Buckets] = [batch, *buckets]
        bags, by_source = batch.bags[batch.positions], np.concatenate([batch.counts[batch.positions], *counts[1:]])
        flags, headers = self._exchange_headers(flags, np.concatenate([bags, by_source]))
        if flags & _Flag.REFUSED:
            return BadBatch(None), bool(flags & _Flag.PREFETCHED)

        own_sizes, arriving_sizes = (
            _segment_sizes(parts, counts),
            headers[:, routes.size_columns] * self._peers[:, None],
        )
        sizes = np.concatenate([own_sizes, arriving_sizes[self._peers].ravel()])
        place = np.concatenate([_segment_places(batch, len(own_sizes)), np.arange(len(own_sizes), len(sizes))])
        buffer = self._make_buffer(parts, int(sizes.sum()))
        if self._has_peers:
            self._exchange_segments(buffer, sizes, place[routes.outgoing], arriving_sizes.sum(1).tolist())
        gathered, by_segment = gather_segments(buffer, sizes, place[routes.lookup_order]), np.append(sizes[place], 0)
        first_vectors, places = self._sequence_places(buckets, counts[1:])
        requested = self._requests.requested(batch, buckets[-1], counts[-1]) if self._requests else NOTHING
        first_vectors = np.append(first_vectors, requested.first_rows)
        vectors, peer_bags = by_segment[routes.vector_segments], headers[:, 1 : 1 + len(routes.sized)]
        inputs = Inputs(
            batch._replace(lengths=buffer[: batch.lengths.numel()]),  # the caller may reuse its tensors
            Sizes(bags, peer_bags, vectors, by_source * self._has_sequences, first_vectors, requested.rows),
            self._lookup_inputs(gathered, by_segment, vectors.sum(1)),
            places,
            requested.bags,
        )
        return inputs, bool(flags & _Flag.PREFETCHED)

    def _exchange_headers(self, flags: int, sizes: Ints) -> tuple[int, Ints]:
        """Returns the flags of all ranks of all replicas together, and the header that each peer has for this rank."""
        headers, size = np.concatenate([[flags], sizes])[self.routes.header], self._ranks.size
        if self.replicas.everyone.size > 1:
            width, outgoing = self.routes.header_sizes[self._ranks.rank], to_device(headers.astype("i4"), self._device)
            incoming = outgoing.new_empty(size * width) if size > 1 else outgoing
            if size > 1:
                self._ranks.all_to_all(incoming, outgoing, [width] * size, self.routes.header_sizes).wait()
            if self.replicas.across.size > 1:  # a replica that skipped a bad batch alone would fall out of step
                column = incoming.view(size, width)[:, :1]
                column.copy_(self.replicas.across.largest((column & self._flag_bits).amax(0)).sum())
            headers = incoming.cpu().numpy().astype(np.int64)
        headers = headers.reshape(size, -1)
        return int(np.bitwise_or.reduce(headers[:, 0])), headers

    def _make_buffer(self, parts: Sequence[CheckedBatch | Buckets], size: int) -> Tensor:
        buffer, start = empty([size], self._device, self._id_type), 0
        for field in ("lengths", "ids", "weights"):
            for part in parts:
                if (values := getattr(part, field)) is not None:
                    target = buffer.narrow(0, start, values.numel())
                    (target.view(self._weight_type) if field == "weights" else target).copy_(values)
                    start += values.numel()
        return buffer

    def _exchange_segments(self, buffer: Tensor, sizes: Ints, outgoing: Ints, received: list[int]) -> None:
        sent = np.diff(starts_of(sizes[outgoing])[starts_of(self.routes.segment_counts)]).tolist()
        arriving = buffer[len(buffer) - sum(received) :]
        self._ranks.all_to_all(arriving, gather_segments(buffer, sizes, outgoing), received, sent).wait()

    def _sequence_places(self, buckets: Sequence[Buckets], counts: Sequence[Ints]) -> tuple[Ints, dict[int, Tensor]]:
        """An output's vectors arrive by holder, so this renumbers the places of ids to count within their outputs."""
        firsts = [np.zeros(len(self._routing.outputs), np.int64)]
        places: dict[int, Tensor] = {}
        for split, bucket, sizes in zip(self.routes.row_splits, buckets, counts, strict=False):
            by_holder = sizes.reshape(-1, len(split.features))
            firsts.append((by_holder.cumsum(0) - by_holder).ravel() * split.is_sequence)
            if bucket.places is not None:
                within = ranges(to_device(firsts[-1], self._device), bucket.counts, len(bucket.ids))
                by_output = within.index_select(0, bucket.places).split_with_sizes(by_holder.sum(0).tolist())
                places |= zip(self._routing.tbe_features.target[split.features].tolist(), by_output, strict=True)
        return np.concatenate(firsts), places

    def _lookup_inputs(self, gathered: Tensor, by_segment: Ints, vectors: Ints) -> dict[LookupKind, Bags]:
        routes, counts = self.routes, by_segment[self.routes.id_segments].sum(1)
        field_sizes = np.diff(starts_of(by_segment[routes.lookup_order])[routes.lookup_starts])
        arrays, bags, start = iter(gathered.split_with_sizes(field_sizes.tolist())), {}, 0
        for kind, features in zip(self._routing.held, self._routing.features_per_lookup.tolist(), strict=True):
            held, start = slice(start, start + features), start + features
            bags[kind] = self._bags({field: next(arrays) for field in fields_of(kind)}, vectors[held], counts[held])
        return bags

    def _bags(self, fields: dict[Field, Tensor], vectors: Ints, counts: Ints) -> Bags:
        ids, weights = fields[Field.IDS], fields.get(Field.WEIGHTS)
        if ids.numel() >= 2**31:  # FBGEMM's sum of 32-bit lengths would wrap around silently
            ids = ids.long()
        if Field.LENGTHS not in fields:
            return Bags(ids, to_device(starts_of(counts), self._device).to(ids.dtype), counts)
        offsets = _with_empty_bags(offsets_of(fields[Field.LENGTHS].to(ids.dtype)), vectors)
        return Bags(ids, offsets, counts, None if weights is None else weights.view(self._weight_type).float())


def _on_host(tensors: Sequence[Tensor]) -> list[Ints]:
    """Downloads flat tensors with one stall for all."""
    if not tensors:
        return []
    return np.split(
        torch.cat(list(tensors)).cpu().numpy(), np.cumsum([len(tensor) for tensor in tensors[:-1]], dtype=int)
    )


def _segment_sizes(parts: Sequence[CheckedBatch | Buckets], counts: Sequence[Ints]) -> Ints:
    """The sizes of a rank's own segments, in the order in which they lie in its buffer."""
    weights = [sizes * (part.weights is not None) for part, sizes in zip(parts, counts, strict=True)]
    return np.concatenate([*(part.bags for part in parts), *counts, *weights])


def _segment_places(batch: CheckedBatch, segments: int) -> Ints:
    """The place in a rank's buffer of each of its own segments, as `IdRoutes` numbers them.

    The two orders differ because a batch may list its features in any way, and hold some that no table reads.
    """
    lists = segments // len(Field)
    sources = np.concatenate([batch.positions, np.arange(len(batch.bags), lists)])
    return np.concatenate([field * lists + sources for field in range(len(Field))])


def _with_empty_bags(offsets: Tensor, bags: Ints) -> Tensor:
    """Gives every feature as many bags as the fullest, and at least one.

    FBGEMM's own variable batch sizes are missing from its dense, quantised and Adagrad kernels.
    """
    if bags.min() == bags.max() > 0:
        return offsets
    starts = to_device(starts_of(bags), offsets.device)
    index = torch.minimum(starts[:-1, None] + torch.arange(max(bags.max(), 1), device=offsets.device), starts[1:, None])
    return offsets.index_select(0, torch.cat([index.view(-1), starts[-1:]]))
