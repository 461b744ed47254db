"""Which parts of a batch go to which rank, worked out once from the plan."""

from collections import defaultdict
from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from optplan.models.common.arrays import Ints
from optplan.models.common.enums import Exchange
from optplan.runtime.routing.lookup_kinds import LookupKind
from optplan.runtime.routing.routing import Routing, ShardGroup


class Field(IntEnum):
    LENGTHS = 0
    IDS = 1
    WEIGHTS = 2


class RowSplit(NamedTuple):
    """Features of TBEs whose ids are split in one call, among equally many holders. The rest is as in `IdRanges`."""

    features: Ints
    outputs: Ints
    bounds: Ints
    weighted: bool
    is_sequence: bool
    is_hashed: bool = False


class IdRoutes:
    """Numbers the parts of a batch, and lists those that each rank needs.

    A source is the bags of an output; or, where rows are split, the bags that one holder gets of it; or the distinct
    ids that a holder gets of a table. A segment is a source's lengths, ids or weights, numbered
    `field * source_count + source`. Peers' segments follow a rank's own.

    Attributes:
        sources: For each shard group, the source of each holder and feature.
        is_sequence: Whether each source gets a vector for each id.
        outgoing: The segments for each peer in turn. `first_outgoing` says where those of each rank start.
        header: Picks each rank's header from a flag, the outputs' batch sizes and the sources' numbers of ids.
        sized: The outputs whose batch sizes come after the flag in the headers that this rank gets.
        size_columns: Where those headers have the size of each segment that arrives.
        lookup_order: For each lookup and each of its fields, the segments by feature and as in `Routing.consumers`.
        lookup_starts: Where each such field starts in `lookup_order`.
        held_weights: The segments of weights in `lookup_order`. `sends_weights` says whether any rank sends any.
        vector_segments: By held feature and consumer, the segment with an entry for each vector to make, or -1.
        id_segments: By held feature and consumer, the segment of ids, or -1.
    """

    def __init__(self, routing: Routing) -> None:
        self._routing, rank, features = routing, routing.rank, routing.tbe_features
        self.sources = {group: features.output[group.features][None] for group in routing.groups}
        self.source_count = len(routing.outputs)
        self.row_splits = self._split_rows()
        self._number_requests()
        self.is_sequence = np.zeros(self.source_count, bool)
        self.is_sequence[: len(routing.outputs)] = [output.table.is_sequence for output in routing.outputs]
        for group, sources in self.sources.items():
            self.is_sequence[sources] = group.kind.is_sequence

        holder, field, feature, source = self._needs()
        bounds = np.searchsorted(holder, range(routing.world_size + 1))
        self.outgoing = (field * self.source_count + source)[holder != rank]
        self.first_outgoing = np.append(0, (np.diff(bounds) * (np.arange(routing.world_size) != rank)).cumsum())
        self.sends_weights = routing.world_size > 1 and bool((field == Field.WEIGHTS).any())

        sized, headers = self._sized(), []
        for peer, outputs in enumerate(sized):
            wanted = slice(bounds[peer], bounds[peer + 1])
            counted = source[wanted][field[wanted] == Field.IDS]
            headers.append(np.concatenate([[0], 1 + outputs, 1 + len(routing.outputs) + counted]))
        self.header, self.header_sizes, self.sized = np.concatenate(headers), list(map(len, headers)), sized[rank]

        field, feature = field[holder == rank], feature[holder == rank]
        self.size_columns = 1 + np.where(
            field == Field.LENGTHS,
            np.searchsorted(self.sized, features.output[feature]),
            len(self.sized) + np.searchsorted(feature[field == Field.IDS], feature),
        )
        self._order_lookups(field * len(features.target) + feature)

    def senders_of(self, segments: Ints) -> Ints:
        """The rank that each segment comes from."""
        turns = (segments - len(Field) * self.source_count) // max(len(self.size_columns), 1)
        return self._routing.consumers[turns.clip(min=-1)]

    def _split_rows(self) -> list[RowSplit]:
        alike = defaultdict(list)
        for group in self._routing.groups:
            if len(group.holders) > 1 and group.exchange is Exchange.OUTPUTS:
                alike[len(group.holders), group.kind.weighted, group.kind.is_sequence, group.kind.is_raw].append(group)
        splits = []
        for (holders, *alike_in), groups in alike.items():
            features = joined(group.features for group in groups)
            sources = self.source_count + np.arange(holders * len(features)).reshape(holders, -1)
            ends = np.cumsum([len(group.features) for group in groups])
            self.sources |= zip(groups, np.split(sources, ends[:-1], axis=1), strict=True)
            self.source_count += sources.size
            blocks = [block for group in groups for block in group.blocks for _ in block.table.feature_names]
            bounds = [self._routing.id_ranges(block.table.name, block.row_bounds).bounds for block in blocks]
            outputs = self._routing.tbe_features.output[features]
            splits.append(RowSplit(features, outputs, np.array(bounds), *alike_in))
        return splits

    def _number_requests(self) -> None:
        """All the column blocks of a table get the same distinct ids."""
        firsts = {}
        for stack in self._routing.stacks:
            for name, bounds in stack.row_bounds.items():
                firsts[name], self.source_count = self.source_count, self.source_count + len(bounds) - 1
        for group in self._routing.groups:
            if group.exchange is Exchange.DISTINCT_ROWS:
                by_block = [firsts[block.table.name] for block in group.blocks]
                self.sources[group] = np.add.outer(range(len(group.holders)), by_block)

    def _needs(self) -> Ints:
        """Sorted columns of a holder, a field, a TBE's feature, and the source that the holder needs that field of."""
        needs = [np.empty((4, 0), np.int64)]
        for group, sources in self.sources.items():
            for field in () if group.is_replicated else fields_of(group.kind):
                columns = np.broadcast_arrays(np.array(group.holders)[:, None], field, group.features, sources)
                needs.append(np.reshape(columns, (4, -1)))
        table = np.concatenate(needs, axis=1)
        return table[:, np.lexsort(table[::-1])]

    def _sized(self) -> list[Ints]:
        """For each rank, the pooled outputs that it looks up, or whose sums it may take for its host."""
        routing, pod = self._routing, self._routing.plan.job.replica.ranks_per_pod
        sized: list[list[Ints]] = [[] for _ in range(routing.world_size)]
        for group in routing.groups:
            if not group.is_replicated and not group.kind.is_sequence:
                read, ranks = routing.tbe_features.output[group.features], np.array(group.holders)
                if group.sharding_type.splits_rows:
                    ranks = np.add.outer(np.unique(ranks // pod) * pod, range(pod)).ravel()
                for rank in ranks.tolist():
                    sized[rank].append(read)
        return [np.unique(joined(features)) for features in sized]

    def _order_lookups(self, arriving: Ints) -> None:
        """`arriving` has a sorted key for each segment that a peer sends here."""
        routing, rank = self._routing, self._routing.rank
        first_arriving = len(Field) * self.source_count + np.arange(routing.world_size) * len(arriving)

        def segments(group: ShardGroup, field: Field) -> Ints:
            keys = field * len(routing.tbe_features.target) + np.array(group.features)
            by_consumer = np.add.outer(np.searchsorted(arriving, keys), first_arriving)
            if group.is_replicated:
                by_consumer[:] = -1
            by_consumer[:, -1] = field * self.source_count + self.sources[group][group.holders.index(rank)]
            return by_consumer.ravel()

        by_lookup = [
            {field: joined(segments(group, field) for group in groups) for field in fields_of(kind)}
            for kind, groups in routing.held.items()
        ]
        orders = [order[order >= 0] for fields in by_lookup for order in fields.values()]
        self.lookup_order, self.lookup_starts = joined(orders), np.cumsum([0, *map(len, orders)])
        weights = joined(fields[Field.WEIGHTS] for fields in by_lookup if Field.WEIGHTS in fields)
        self.held_weights = weights[weights >= 0]
        self.vector_segments = joined(fields[min(fields)] for fields in by_lookup).reshape(-1, routing.world_size)
        self.id_segments = joined(fields[Field.IDS] for fields in by_lookup).reshape(-1, routing.world_size)


def fields_of(kind: LookupKind) -> tuple[Field, ...]:
    """Sequences need no lengths: their vectors go back in the order of their ids."""
    if kind.is_sequence:
        return (Field.IDS,)
    return (Field.LENGTHS, Field.IDS, Field.WEIGHTS) if kind.weighted else (Field.LENGTHS, Field.IDS)


def joined(arrays: Iterable[Ints | list[int]]) -> Ints:
    return np.concatenate([np.empty(0, np.int64), *arrays])
