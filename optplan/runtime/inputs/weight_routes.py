"""Takes the gradient of the ids' weights from the ranks that looked the ids up to the batch that they came from."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from optplan.models.common.arrays import Ints
from optplan.runtime.comm.ranks import Ranks
from optplan.runtime.comm.tensors import gather_segments, starts_of
from optplan.runtime.inputs.batch_checks import CheckedBatch
from optplan.runtime.inputs.bucketize import Buckets
from optplan.runtime.routing.id_routes import Field, IdRoutes
from optplan.runtime.routing.routing import Routing


class WeightRoutes(NamedTuple):
    """The way of one batch's weights, in reverse.

    Attributes:
        sizes: The size of each segment of weights in this rank's lookups.
        by_rank: Those segments in the order of the ranks that sent them, with this one first.
        sent, received: How many values go back to each other rank, and come back from it, if any rank holds another's.
        origins: If this rank needs the gradient, the place in its batch of each weight that it kept, then of each that
            it sent, and then of each in its stacks' bags.
    """

    sizes: Ints
    by_rank: Ints
    sent: list[int] | None
    received: list[int]
    origins: Tensor | None

    @classmethod
    def of(
        cls, routing: Routing, routes: IdRoutes, by_segment: Ints, batch: CheckedBatch, buckets: Sequence[Buckets]
    ) -> "WeightRoutes":
        held, first = routes.held_weights, Field.WEIGHTS * routes.source_count
        senders, by_rank = routes.senders_of(held), np.argsort(held, kind="stable")
        sent = np.bincount(senders, by_segment[held], routing.world_size).astype(np.int64)
        sent[routing.rank], is_weights = 0, routes.outgoing >= first
        received = np.diff(starts_of(by_segment[routes.outgoing] * is_weights)[routes.first_outgoing])
        origins = None
        if batch.learned_weights is not None:
            stacked = [index for stack in routing.stacks if stack.weighted for index in stack.outputs]
            sources = np.concatenate([np.sort(held[senders == routing.rank]), routes.outgoing[is_weights]]) - first
            of_buckets = by_segment[first + len(batch.positions) : first + routes.source_count]
            place = np.append(batch.positions, len(batch.counts) + np.arange(len(of_buckets)))
            parts = [each.origins for each in buckets if each.weights is not None and each.origins is not None]
            everything = torch.cat([torch.arange(len(batch.ids), device=batch.ids.device), *parts])
            order = place[np.append(sources, stacked).astype(np.int64)]
            origins = gather_segments(everything, np.append(batch.counts, of_buckets), order)
        return cls(
            by_segment[held], by_rank, sent.tolist() if routes.sends_weights else None, received.tolist(), origins
        )

    def send_back(self, held: Tensor, ranks: Ranks) -> Tensor:
        """Every rank must call it. It returns a term of the gradient for each weight that this rank kept or sent.

        Args:
            held: The gradient of each weight in this rank's lookups, which is divided by the number of ranks.
        """
        terms = gather_segments(held, self.sizes, self.by_rank) * ranks.size
        if self.sent is None:
            return terms
        own, outgoing = terms.split_with_sizes([len(held) - sum(self.sent), sum(self.sent)])
        ranks.all_to_all(incoming := held.new_empty(sum(self.received)), outgoing, self.received, self.sent)
        return torch.cat([own, incoming])
