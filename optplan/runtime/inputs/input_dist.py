"""Input distribution: sends each id to the ranks that hold its row, for all tables at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from optplan.models.common.arrays import Ints
from optplan.models.costs import wire
from optplan.runtime.comm.ranks import Channel, Exchange, Ranks
from optplan.runtime.comm.tensors import empty, gather_segments, offsets_of, starts_of
from optplan.runtime.inputs.batch_checks import BatchChecker, CheckedBatch
from optplan.runtime.inputs.bucketize import Bucketizer, Buckets
from optplan.runtime.lookups.base import Bags
from optplan.runtime.routing.id_routes import Field, IdRoutes, fields_of
from optplan.runtime.routing.routing import LookupKind, Routing, ShardGroup


class BadBatch(NamedTuple):
    """Some rank's batch was refused. `error` is this rank's reason, if it has one."""

    error: Exception | None


@dataclass(frozen=True)
class Inputs:
    """What a rank knows once the ids of a batch have been distributed.

    Attributes:
        batch_sizes: The number of bags, by rank and feature.
        variable_groups: The shard groups of pooled tables whose features differ in batch size on some rank.
        bags: The input of each of this rank's lookups.
        vectors: For each shard group held here, the vectors to make, by feature and consumer.
        sent_ids: For each shard group of sequence tables, the ids that this rank sent, by holder and feature.
        places: For each such shard group that is split by rows, where each of this rank's ids is among those sent.
    """

    batch: CheckedBatch
    batch_sizes: Ints
    variable_groups: set[ShardGroup]
    bags: dict[LookupKind, Bags]
    vectors: dict[ShardGroup, Ints]
    sent_ids: dict[ShardGroup, Ints]
    places: dict[ShardGroup, Tensor]


class InputDist:
    """Sends each peer a header with the sizes, and then one message with the segments that it needs.

    These arrive in one buffer behind the rank's own segments, from which the lookups gather their inputs.
    """

    def __init__(self, routing: Routing, ranks: Ranks, device: torch.device) -> None:
        self._routing, self._routes, self._ranks, self._device = routing, IdRoutes(routing), ranks, device
        tables = routing.plan.job.tables
        self._checker = BatchChecker(tables, routing.features, device)
        self._bucketizers = {group: Bucketizer(group, device) for group in routing.groups if group.splits_rows}
        self._sequences = [group for group in routing.groups if group.kind.is_sequence]
        self._pooled = [group for group in routing.groups if not group.kind.is_sequence]
        # Weights travel among the ids, as floats of the same size.
        is_narrow = wire.id_bytes(routing.plan.job) == 4
        self._id_type, self._weight_type = (torch.int32, torch.float32) if is_narrow else (torch.int64, torch.float64)

    def distribute(self, given: Any) -> Inputs | BadBatch:
        routes = self._routes
        try:
            batch = self._checker.check(given)
            buckets = {group: bucketizer.split(batch) for group, bucketizer in self._bucketizers.items()}
        except Exception as error:  # whatever it is, the other ranks must hear of it
            self._exchange_headers(np.full(len(self._routing.features), -1), routes.outgoing * 0)
            return BadBatch(error)
        parts: list[CheckedBatch | Buckets] = [batch, *buckets.values()]
        own_sizes, place = _segments_of(parts, batch.positions)
        batch_sizes, arriving_sizes = self._exchange_headers(
            batch.bags[batch.positions], own_sizes[place[routes.outgoing]]
        )
        if batch_sizes.min() < 0:
            return BadBatch(None)
        sizes = np.concatenate([own_sizes, arriving_sizes.ravel()])
        buffer = self._make_buffer(parts, int(sizes.sum()))
        self._exchange_segments(buffer, sizes, place[routes.outgoing], arriving_sizes)
        order = np.concatenate([place, np.arange(len(own_sizes), len(sizes))])[routes.lookup_order]
        return Inputs(
            batch._replace(lengths=buffer[: batch.lengths.numel()]),  # the caller may reuse its tensors
            batch_sizes,
            {group for group in self._pooled if _differ(batch_sizes[:, group.sources])}
            if _differ(batch_sizes)
            else set(),
            *self._lookup_inputs(gather_segments(buffer, sizes, order), sizes[order]),
            sent_ids={
                group: sizes[place[Field.IDS * routes.source_count + routes.sources[group]]]
                for group in self._sequences
            },
            places={group: split.places for group, split in buckets.items() if split.places is not None},
        )

    def _exchange_headers(self, batch_sizes: Ints, outgoing_sizes: Ints) -> tuple[Ints, Ints]:
        """Returns every rank's batch sizes, which are -1 for a bad batch, and the sizes of each peer's segments."""
        rank, peers, wanted, features = self._ranks.rank, self._routes.peers, self._routes.wanted, len(batch_sizes)
        if not peers:
            return batch_sizes[None], outgoing_sizes[None]
        ends = np.cumsum([len(wanted[peer]) for peer in peers])
        outgoing = np.concatenate(
            [part for sizes in np.split(outgoing_sizes, ends[:-1]) for part in (batch_sizes, sizes)]
        )
        messages = torch.from_numpy(outgoing).to(self._device).split([features + len(wanted[peer]) for peer in peers])
        incoming = torch.empty(self._ranks.size, features + len(wanted[rank]), dtype=torch.int64, device=self._device)
        exchange = Exchange(self._ranks, Channel.IDS)
        for peer, message in zip(peers, messages, strict=True):
            exchange.receive(peer, incoming[peer])
            exchange.send(peer, message)
        exchange.run()
        headers = incoming.cpu().numpy()
        headers[rank, :features] = batch_sizes
        return headers[:, :features], headers[peers, features:]

    def _make_buffer(self, parts: Sequence[CheckedBatch | Buckets], size: int) -> Tensor:
        buffer, start = empty([size], self._device, self._id_type), 0
        for field in ("lengths", "ids", "weights"):
            for part in parts:
                if (values := getattr(part, field)) is not None:
                    target = buffer.narrow(0, start, values.numel())
                    (target.view(self._weight_type) if field == "weights" else target).copy_(values)
                    start += values.numel()
        return buffer

    def _exchange_segments(self, buffer: Tensor, sizes: Ints, outgoing: Ints, arriving_sizes: Ints) -> None:
        peers, wanted = self._routes.peers, self._routes.wanted
        if not peers:
            return
        sent = np.diff(starts_of(sizes[outgoing])[np.cumsum([0, *(len(wanted[peer]) for peer in peers)])]).tolist()
        received = arriving_sizes.sum(1).tolist()
        messages = gather_segments(buffer, sizes, outgoing).split_with_sizes(sent)
        arriving = buffer[buffer.numel() - sum(received) :].split_with_sizes(received)
        exchange = Exchange(self._ranks, Channel.IDS)
        for peer, message, target in zip(peers, messages, arriving, strict=True):
            exchange.receive(peer, target)
            exchange.send(peer, message)
        exchange.run()

    def _lookup_inputs(self, gathered: Tensor, sizes: Ints) -> tuple[dict[LookupKind, Bags], dict[ShardGroup, Ints]]:
        starts = self._routes.lookup_starts
        arrays = iter(gathered.split_with_sizes(np.diff(starts_of(sizes)[starts]).tolist()))
        bags, vectors, field_number = {}, {}, 0
        for kind, groups in self._routing.held.items():
            fields = {field: next(arrays) for field in fields_of(kind)}
            start = starts[field_number]  # the first field has one entry for each vector: a length, or an id
            for group in groups:
                end = start + len(group.features) * len(group.consumers)
                vectors[group], start = sizes[start:end].reshape(len(group.features), -1), end
            bags[kind] = self._bags(fields, np.concatenate([vectors[group].sum(1) for group in groups]))
            field_number += len(fields)
        return bags, vectors

    def _bags(self, fields: dict[Field, Tensor], vectors_per_feature: Ints) -> Bags:
        ids, weights = fields[Field.IDS], fields.get(Field.WEIGHTS)
        if ids.numel() >= 2**31:  # FBGEMM's sum of 32-bit lengths would wrap around silently
            ids = ids.long()
        if Field.LENGTHS not in fields:
            return Bags(ids, torch.from_numpy(starts_of(vectors_per_feature)).to(ids))
        offsets = _with_empty_bags(offsets_of(fields[Field.LENGTHS].to(ids)), vectors_per_feature)
        return Bags(ids, offsets, None if weights is None else weights.view(self._weight_type).float())


def _differ(batch_sizes: Ints) -> bool:
    return bool((batch_sizes != batch_sizes[:, :1]).any())


def _segments_of(parts: Sequence[CheckedBatch | Buckets], positions: Ints) -> tuple[Ints, Ints]:
    """The sizes of a rank's own segments in the buffer, and the place there of each one that `IdRoutes` numbers.

    The two orders differ because a batch may list its features in any way, and hold some that no table reads.
    """
    weights = [part.counts * (part.weights is not None) for part in parts]
    sizes = np.concatenate([*(part.bags for part in parts), *(part.counts for part in parts), *weights])
    lists = len(sizes) // len(Field)
    sources = np.concatenate([positions, np.arange(len(parts[0].bags), lists)])
    return sizes, np.concatenate([field * lists + sources for field in range(len(Field))])


def _with_empty_bags(offsets: Tensor, bags: Ints) -> Tensor:
    """Gives every feature as many bags as the fullest, and at least one.

    FBGEMM's own variable batch sizes are missing from its dense, quantised and Adagrad kernels.
    """
    if bags.min() == bags.max() > 0:
        return offsets
    starts = torch.from_numpy(starts_of(bags)).to(offsets.device)
    index = torch.minimum(starts[:-1, None] + torch.arange(max(bags.max(), 1), device=offsets.device), starts[1:, None])
    return offsets.index_select(0, torch.cat([index.view(-1), starts[-1:]]))
