"""Which vectors go to which rank, worked out once from the plan. Gradients come back along the same routes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from optplan.models.common.arrays import Flags, Ints
from optplan.runtime.routing.id_routes import IdRoutes
from optplan.runtime.routing.routing import Routing, ShardGroup


class Routes(NamedTuple):
    """Each entry is the vectors that a holder makes of one TBE feature for a consumer, from one of its id sources.

    `sender` is the rank that gives them to the consumer. If that is not the holder, it is called a relay.
    """

    holder: Ints
    sender: Ints
    consumer: Ints
    feature: Ints
    source: Ints

    def at(self, chosen: Ints | Flags) -> "Routes":
        return Routes(*(column[chosen] for column in self))

    def ordered_by(self, peer: Ints) -> "Routes":
        """Sorts the entries as both ends of an exchange lay them out."""
        return self.at(np.lexsort([self.feature, self.consumer, peer]))


class VectorRoutes:
    """The routes of some shard groups that pass through this rank.

    Pooled partial sums for a consumer on another host go to the relay that has the consumer's local index on the
    holder's host, which sends their sum. All other vectors go straight to their consumer.

    Attributes:
        own: What this rank makes for itself.
        made: What it makes for others, and sends them itself.
        to_relays: What it makes for others, and gives to a relay.
        relayed: What it gets from other holders as their relay.
        outgoing: What it sends to consumers. Of entries that are summed on the way, this has one.
        incoming: What it gets as a consumer, likewise.
        made_places, relayed_places: The outgoing entry that each of those entries goes into.
        relayed_adds: Whether each relayed entry is added to an earlier one.
        term_adds: The same for each own entry and then each incoming one.
        relayed_columns: Where `Sizes.peer_bags` has the batch size of each relayed entry.
    """

    def __init__(self, routing: Routing, id_routes: IdRoutes, groups: Sequence[ShardGroup]) -> None:
        self._rank, self._world_size = routing.rank, routing.world_size
        self._pod, self._feature_count = routing.plan.job.replica.ranks_per_pod, len(routing.tbe_features.target)
        # Whether any rank at all takes part in each exchange.
        self.has_peers = self._world_size > 1 and not all(group.is_replicated for group in groups)
        self.has_relays = 1 < self._pod < self._world_size and any(map(_is_summed, groups))

        tables = [self._through_here(group, id_routes.sources[group]) for group in groups]
        routes = Routes(*np.concatenate([np.empty((5, 0), np.int64), *tables], axis=1))
        holds, sends, consumes = (ranks == self._rank for ranks in routes[:3])
        self.own, self.made = routes.at(holds & consumes), routes.at(holds & sends & ~consumes)
        to_relays, relayed = routes.at(holds & ~sends), routes.at(sends & ~holds)
        self.to_relays, self.relayed = to_relays.ordered_by(to_relays.sender), relayed.ordered_by(relayed.holder)
        outgoing, incoming = routes.at(sends & ~consumes), routes.at(consumes & ~holds)
        self.outgoing = outgoing.at(np.unique(self._keys(outgoing.consumer, outgoing), return_index=True)[1])
        self.incoming = incoming.at(np.unique(self._keys(incoming.sender, incoming), return_index=True)[1])

        keys = self._keys(self.outgoing.consumer, self.outgoing)
        self.made_places, self.relayed_places = (
            np.searchsorted(keys, self._keys(some.consumer, some)) for some in (self.made, self.relayed)
        )
        self.relayed_adds = _repeats(self.made_places, self.relayed_places)
        features, terms = routing.tbe_features, np.append(self.own.feature, self.incoming.feature)
        self.term_adds = _repeats(terms[:0], terms) & (features.is_sequence[terms] == 0)
        self.relayed_columns = id_routes.sized.searchsorted(features.output[self.relayed.feature])

    def _through_here(self, group: ShardGroup, sources: Ints) -> Ints:
        rank, pod, holders = self._rank, self._pod, np.array(group.holders)
        consumers = np.array([rank]) if group.is_replicated else np.arange(self._world_size)
        if rank not in group.holders:  # leaves out most pairs that do not concern this rank
            consumers = consumers[consumers % pod == rank % pod] if _is_summed(group) else np.array([rank])
        holder, consumer = np.broadcast_arrays(holders[:, None], consumers)
        is_relayed = _is_summed(group) & (holder // pod != consumer // pod)
        sender = np.where(is_relayed, holder - holder % pod + consumer % pod, holder)
        pairs = np.nonzero((holder == rank) | (sender == rank) | (consumer == rank))
        ranks = (column[pairs][:, None] for column in (holder, sender, consumer))
        return np.reshape(np.broadcast_arrays(*ranks, group.features, sources[pairs[0]]), (5, -1))

    def _keys(self, peers: Ints, routes: Routes) -> Ints:
        return peers * self._feature_count + routes.feature


def _is_summed(group: ShardGroup) -> bool:
    return group.sharding_type.splits_rows and not group.kind.is_sequence


def _repeats(earlier: Ints, values: Ints) -> Flags:
    """Whether each of the values is among the earlier ones, or among those before it."""
    is_repeat = np.ones(len(earlier) + len(values), bool)
    is_repeat[np.unique(np.concatenate([earlier, values]), return_index=True)[1]] = False
    return is_repeat[len(earlier) :]
