"""Which parts of a batch go to which rank, worked out once from the plan."""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from optplan.models.common.arrays import Ints
from optplan.models.common.enums import ShardingType
from optplan.runtime.routing.routing import LookupKind, Routing, ShardGroup


class Field(IntEnum):
    LENGTHS = 0
    IDS = 1
    WEIGHTS = 2


class IdRoutes:
    """Numbers the parts of a batch, and lists those that each rank needs.

    A source is the bags of a feature or, where rows are split, the bags that one holder gets of it. A segment is a
    source's lengths, ids or weights, numbered `field * source_count + source`. Peers' segments follow a rank's own.

    Attributes:
        sources: For each shard group, the source of each holder and feature.
        wanted: For each rank, the segments that it needs from every other, once each.
        outgoing: The segments for each peer in turn.
        lookup_order: For each lookup and each of its fields, the segments by feature and then by consumer.
        lookup_starts: Where each such field starts in `lookup_order`.
    """

    def __init__(self, routing: Routing) -> None:
        self._rank = routing.rank
        self.peers = [rank for rank in range(routing.world_size) if rank != routing.rank]
        self.sources: dict[ShardGroup, Ints] = {}
        self.source_count = len(routing.features)
        for group in routing.groups:
            self.sources[group] = group.sources[None]
            if group.splits_rows:
                size = len(group.holders) * len(group.features)
                self.sources[group] = self.source_count + np.arange(size).reshape(len(group.holders), -1)
                self.source_count += size
        self.wanted = self._wanted(routing.world_size)
        self.outgoing = _join([self.wanted[peer] for peer in self.peers])
        orders = [self._order(groups, field) for kind, groups in routing.held.items() for field in fields_of(kind)]
        self.lookup_order = _join(orders)
        self.lookup_starts = np.cumsum([0, *map(len, orders)])

    def _wanted(self, world_size: int) -> list[Ints]:
        wanted: list[list[Ints]] = [[] for _ in range(world_size)]
        for group, by_holder in self.sources.items():
            if group.sharding_type is not ShardingType.DATA_PARALLEL:
                for holder, sources in zip(group.holders, by_holder, strict=True):
                    wanted[holder] += [field * self.source_count + sources for field in fields_of(group.kind)]
        return [np.unique(_join(segments)) for segments in wanted]

    def _order(self, groups: Sequence[ShardGroup], field: Field) -> Ints:
        rank, wanted = self._rank, self.wanted[self._rank]
        orders = []
        for group in groups:
            own = field * self.source_count + self.sources[group][group.holders.index(rank)]
            arriving = len(Field) * self.source_count + np.searchsorted(wanted, own)
            by_consumer = [own if c == rank else arriving + (c - (c > rank)) * len(wanted) for c in group.consumers]
            orders.append(np.column_stack(by_consumer).ravel())
        return _join(orders)


def fields_of(kind: LookupKind) -> tuple[Field, ...]:
    """Sequences need no lengths: their vectors go back in the order of their ids."""
    if kind.is_sequence:
        return (Field.IDS,)
    return (Field.LENGTHS, Field.IDS, Field.WEIGHTS) if kind.weighted else (Field.LENGTHS, Field.IDS)


def _join(arrays: Sequence[Ints]) -> Ints:
    return np.concatenate([np.empty(0, np.int64), *arrays])
