"""Splits the ids of a lane among the ranks that hold their rows."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from optplan.runtime.batch_checks import CheckedBatch
from optplan.runtime.routing import Lane
from optplan.runtime.tensors import Ints, gather_segments, segment_sums


class Segments(NamedTuple):
    """Lists of bags, one after another. `bags` and `counts` (of ids) have the size of each list."""

    lengths: Tensor
    ids: Tensor
    weights: Tensor | None
    bags: Ints
    counts: Ints

    def select(self, order: Ints, weighted: bool = True) -> "Segments":
        weights = gather_segments(self.weights, self.counts, order) if weighted and self.weights is not None else None
        lengths, ids = gather_segments(self.lengths, self.bags, order), gather_segments(self.ids, self.counts, order)
        return Segments(lengths, ids, weights, self.bags[order], self.counts[order])


def segments_of(batch: CheckedBatch) -> Segments:
    return Segments(batch.lengths, batch.ids, batch.weights, batch.bags, batch.counts)


class Bucketizer:
    def __init__(self, lane: Lane, device: torch.device) -> None:
        self._lane = lane
        self._bounds = [torch.tensor(slot.row_bounds, device=device) for slot in lane.slots]
        self._first_sizes = torch.tensor([slot.row_bounds[1] for slot in lane.slots], device=device)

    def split(self, batch: CheckedBatch) -> tuple[Segments, Tensor | None]:
        """A list for each holder and slot, with ids that count from the holder's first row.

        For sequence tables, it also gives the place in those lists of each id.
        """
        lane, holders = self._lane, len(self._lane.holders)
        whole = segments_of(batch).select(batch.positions[lane.features], lane.kind.weighted)
        bags = np.tile(whole.bags, holders)
        if not len(whole.ids):
            return whole._replace(lengths=whole.lengths.repeat(holders), bags=bags, counts=bags * 0), whole.ids
        is_variable = bags.min() != bags.max()
        lengths, ids, weights, _, places = torch.ops.fbgemm.block_bucketize_sparse_features(
            whole.lengths,
            whole.ids,
            bucketize_pos=False,
            sequence=lane.kind.is_sequence,
            block_sizes=self._first_sizes,
            my_size=holders,
            weights=whole.weights,
            batch_size_per_feature=torch.from_numpy(whole.bags).to(whole.ids.device) if is_variable else None,
            max_B=int(bags.max()),
            block_bucketize_pos=self._bounds,
        )
        return Segments(lengths, ids, weights, bags, segment_sums(lengths, bags)), places
