"""Input distribution: sends each id to the ranks that hold its row, for all tables at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from optplan.models.enums import ShardingType
from optplan.runtime.batch_checks import BatchChecker, CheckedBatch
from optplan.runtime.bucketize import Bucketizer, Segments, segments_of
from optplan.runtime.lookups.base import Bags
from optplan.runtime.ranks import Channel, Exchange, Ranks
from optplan.runtime.routing import Lane, LookupKind, Routing
from optplan.runtime.tensors import Ints, empty, offsets_of, starts_of


class BadBatch(NamedTuple):
    """Some rank's batch was refused. `error` is this rank's reason, if it has one."""

    error: Exception | None


@dataclass(frozen=True)
class Inputs:
    """A distributed batch.

    Attributes:
        batch_sizes: Bags, by rank and feature.
        is_variable: Whether the batch sizes of pooled features differ on some rank.
        bags: The input of each of this rank's lookups.
        vectors: For each lane held here, the vectors to make, by slot and consumer.
        sent_ids: For each lane of sequence tables, the ids that this rank sent, by holder and slot.
        places: For each such lane that is split by rows, where each of this rank's ids is among those sent.
    """

    batch: CheckedBatch
    batch_sizes: Ints
    is_variable: bool
    bags: dict[LookupKind, Bags]
    vectors: dict[Lane, Ints]
    sent_ids: dict[Lane, Ints]
    places: dict[Lane, Tensor]


class InputDist:
    """A rank has *sources*: the bags of each feature, and then of each holder and slot of the lanes split by rows.

    It sends each peer a header with the sizes, and then the sources that the peer needs, once each. They arrive in a
    *pool* behind the peer's own sources, and each lookup gathers its input from that.
    """

    def __init__(self, routing: Routing, ranks: Ranks, device: torch.device) -> None:
        self._routing, self._ranks, self._device = routing, ranks, device
        tables = routing.plan.job.tables
        self._checker = BatchChecker(tables, routing.features, device)
        self._id_type = torch.int32 if max(table.rows for table in tables) < 2**31 else torch.int64
        self._peers = [rank for rank in range(ranks.size) if rank != ranks.rank]
        self._pooled = np.unique([out.feature for out in routing.outputs if not out.table.is_sequence]).astype(np.int64)
        self._bucketizers = {lane: Bucketizer(lane, device) for lane in routing.lanes if lane.splits_rows}
        self._sources, features = _number_sources(routing)
        self._source_count = len(features)
        self._wanted = _wanted_sources(self._sources, ranks.size)
        self._wants_weights = {rank for lane in routing.lanes if _sends_weights(lane) for rank in lane.holders}
        self._arriving_features = features[self._wanted[ranks.rank]]
        self._gather_orders = {kind: self._gather_order(lanes) for kind, lanes in routing.held.items()}

    def distribute(self, given: Any) -> Inputs | BadBatch:
        try:
            batch = self._checker.check(given)
            splits = {lane: bucketizer.split(batch) for lane, bucketizer in self._bucketizers.items()}
        except Exception as error:  # whatever it is, the other ranks must hear of it
            self._exchange_headers(np.full(len(self._routing.features), -1), np.zeros(self._source_count, np.int64))
            return BadBatch(error)
        parts = [segments_of(batch), *(segments for segments, _ in splits.values())]
        counts = np.concatenate([part.counts for part in parts])
        # The batch may order its features in any way, and hold others. This is each source's place in the pool.
        place = np.concatenate([batch.positions, np.arange(len(batch.bags), len(counts))])
        batch_sizes, arriving_counts = self._exchange_headers(batch.bags[batch.positions], counts[place])
        if batch_sizes.min() < 0:
            return BadBatch(None)
        pool = self._make_pool(parts, batch_sizes[self._peers][:, self._arriving_features].ravel(), arriving_counts)
        self._exchange_ids(pool, place, len(counts))

        pooled_sizes = batch_sizes[:, self._pooled]
        is_variable = bool((pooled_sizes != pooled_sizes[:, :1]).any())
        sent_ids = {lane: counts[place[sources]] for lane, sources in self._sources.items() if lane.kind.is_sequence}
        places = {lane: order for lane, (_, order) in splits.items() if lane in sent_ids and order is not None}
        batch = batch._replace(lengths=pool.lengths[: len(batch.lengths)])  # the caller may reuse its tensors
        inputs = Inputs(batch, batch_sizes, is_variable, {}, {}, sent_ids, places)
        place = np.concatenate([place, np.arange(len(counts), len(pool.counts))])
        for kind, order in self._gather_orders.items():
            self._gather(inputs, kind, pool.select(place[order], kind.weighted))
        return inputs

    def _gather_order(self, lanes: Sequence[Lane]) -> Ints:
        """A lookup's lists of bags, slot by slot and within a slot by consumer."""
        rank, wanted = self._ranks.rank, self._wanted[self._ranks.rank]
        orders = []
        for lane in lanes:
            own = self._sources[lane][lane.holders.index(rank)]
            arriving = self._source_count + np.searchsorted(wanted, own)
            by_consumer = [own if c == rank else arriving + (c - (c > rank)) * len(wanted) for c in lane.consumers]
            orders.append(np.column_stack(by_consumer).ravel())
        return np.concatenate(orders)

    def _exchange_headers(self, batch_sizes: Ints, counts: Ints) -> tuple[Ints, Ints]:
        """Returns every rank's batch sizes, which are -1 for a bad batch, and the counts of the ids that will arrive."""
        rank, features = self._ranks.rank, len(batch_sizes)
        if not self._peers:
            return batch_sizes[None], counts[:0]
        outgoing = [np.concatenate([batch_sizes, counts[self._wanted[peer]]]) for peer in self._peers]
        messages = torch.from_numpy(np.concatenate(outgoing)).to(self._device).split(list(map(len, outgoing)))
        incoming = torch.empty(
            self._ranks.size, features + len(self._wanted[rank]), dtype=torch.int64, device=self._device
        )
        exchange = Exchange(self._ranks, Channel.IDS)
        for peer, message in zip(self._peers, messages, strict=True):
            exchange.receive(peer, incoming[peer])
            exchange.send(peer, message)
        exchange.run()
        headers = incoming.cpu().numpy()
        headers[rank, :features] = batch_sizes
        return headers[:, :features], headers[self._peers, features:].ravel()

    def _make_pool(self, parts: Sequence[Segments], arriving_bags: Ints, arriving_counts: Ints) -> Segments:
        bags = np.concatenate([*(part.bags for part in parts), arriving_bags])
        counts = np.concatenate([*(part.counts for part in parts), arriving_counts])
        lengths, ids = (empty([int(sizes.sum())], self._device, self._id_type) for sizes in (bags, counts))
        weights = None if parts[0].weights is None else empty(ids.shape, self._device)
        first_bag = first_id = 0
        for part in parts:
            lengths.narrow(0, first_bag, len(part.lengths)).copy_(part.lengths)
            ids.narrow(0, first_id, len(part.ids)).copy_(part.ids)
            if weights is not None and part.weights is not None:
                weights.narrow(0, first_id, len(part.ids)).copy_(part.weights)
            first_bag, first_id = first_bag + len(part.lengths), first_id + len(part.ids)
        return Segments(lengths, ids, weights, bags, counts)

    def _exchange_ids(self, pool: Segments, place: Ints, own_lists: int) -> None:
        if not self._peers:
            return
        rank, wanted = self._ranks.rank, [self._wanted[peer] for peer in self._peers]
        outgoing = pool.select(place[np.concatenate(wanted)], not self._wants_weights.isdisjoint(self._peers))
        sent = starts_of(np.array(list(map(len, wanted))))
        arriving = own_lists + len(self._wanted[rank]) * np.arange(len(self._peers) + 1)
        exchange = Exchange(self._ranks, Channel.IDS)
        for index, peer in enumerate(self._peers):
            for part in _fields(pool, arriving[index], arriving[index + 1], rank in self._wants_weights):
                exchange.receive(peer, part)
            for part in _fields(outgoing, sent[index], sent[index + 1], peer in self._wants_weights):
                exchange.send(peer, part)
        exchange.run()

    def _gather(self, inputs: Inputs, kind: LookupKind, lists: Segments) -> None:
        vectors, first = lists.counts if kind.is_sequence else lists.bags, 0
        for lane in self._routing.held[kind]:
            size = len(lane.slots) * len(lane.consumers)
            inputs.vectors[lane], first = vectors[first : first + size].reshape(len(lane.slots), -1), first + size
        per_slot = np.concatenate([inputs.vectors[lane].sum(1) for lane in self._routing.held[kind]])
        ids, lengths = (tensor.long() if len(lists.ids) >= 2**31 else tensor for tensor in (lists.ids, lists.lengths))
        if kind.is_sequence:
            offsets = torch.from_numpy(starts_of(per_slot)).to(ids)
        else:
            offsets = _with_empty_bags(offsets_of(lengths), per_slot)
        inputs.bags[kind] = Bags(ids, offsets, lists.weights)


def _number_sources(routing: Routing) -> tuple[dict[Lane, Ints], Ints]:
    """The source of each holder and slot of each lane, and the feature of each source."""
    sources, features = {}, [np.arange(len(routing.features))]
    count = len(routing.features)
    for lane in routing.lanes:
        sources[lane] = lane.features[None]
        if lane.splits_rows:
            features.append(np.tile(lane.features, len(lane.holders)))
            sources[lane] = np.arange(count, count + len(features[-1])).reshape(len(lane.holders), -1)
            count += len(features[-1])
    return sources, np.concatenate(features)


def _wanted_sources(sources: dict[Lane, Ints], world_size: int) -> list[Ints]:
    """The sources that each rank needs from every other."""
    wanted: list[list[Ints]] = [[np.empty(0, np.int64)] for _ in range(world_size)]
    for lane, by_holder in sources.items():
        if lane.sharding_type is not ShardingType.DATA_PARALLEL:
            for holder, needed in zip(lane.holders, by_holder, strict=True):
                wanted[holder].append(needed)
    return [np.unique(np.concatenate(arrays)) for arrays in wanted]


def _sends_weights(lane: Lane) -> bool:
    return lane.kind.weighted and lane.sharding_type is not ShardingType.DATA_PARALLEL


def _fields(segments: Segments, first: int, last: int, weighted: bool) -> list[Tensor]:
    """Views of the lengths, ids and perhaps weights of some consecutive lists."""
    bags, ids = (slice(int(sizes[:first].sum()), int(sizes[:last].sum())) for sizes in (segments.bags, segments.counts))
    fields = [segments.lengths[bags], segments.ids[ids]]
    return [*fields, segments.weights[ids]] if weighted and segments.weights is not None else fields


def _with_empty_bags(offsets: Tensor, bags: Ints) -> Tensor:
    """Gives every slot as many bags as the fullest, and at least one.

    FBGEMM's own variable batch sizes are missing from its dense, quantised and Adagrad kernels.
    """
    if bags.min() == bags.max() > 0:
        return offsets
    starts = torch.from_numpy(starts_of(bags)).to(offsets.device)
    index = torch.minimum(starts[:-1, None] + torch.arange(max(bags.max(), 1), device=offsets.device), starts[1:, None])
    return offsets.index_select(0, torch.cat([index.view(-1), starts[-1:]]))
