"""Splits the ids of a shard group among the ranks that hold their rows."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from optplan.models.common.arrays import Ints
from optplan.runtime.comm.tensors import gather_segments, segment_sums, starts_of
from optplan.runtime.inputs.batch_checks import CheckedBatch
from optplan.runtime.routing.routing import ShardGroup


class Buckets(NamedTuple):
    """The bags that each holder gets of each feature, with ids that count from the holder's first row.

    `bags` and `counts` (of ids) have the size of each bucket. For sequence tables, `places` says where each id went.
    """

    lengths: Tensor
    ids: Tensor
    weights: Tensor | None
    bags: Ints
    counts: Ints
    places: Tensor | None


class Bucketizer:
    def __init__(self, group: ShardGroup, device: torch.device) -> None:
        self._group, self._holders = group, len(group.holders)
        self._bounds = np.array([feature.row_bounds for feature in group.features])
        self._device_bounds = list(torch.from_numpy(self._bounds).to(device))
        self._first_sizes = torch.tensor(self._bounds[:, 1], device=device)

    def split(self, batch: CheckedBatch) -> Buckets:
        return self.split_on_cpu(batch) if batch.ids.is_cpu else self.split_with_fbgemm(batch)

    def split_on_cpu(self, batch: CheckedBatch) -> Buckets:
        """FBGEMM's operator takes several times as long here, for it branches on every id."""
        from optplan.runtime.inputs.bucketize_cpu import split_ids  # only plans that split rows pay for loading numba

        order, kind = batch.positions[self._group.sources], self._group.kind
        weights = batch.weights.numpy() if kind.weighted and batch.weights is not None else np.empty(0, np.float32)
        lengths, ids, split_weights, counts, places = split_ids(
            batch.lengths.numpy(),
            batch.ids.numpy(),
            weights,
            np.column_stack([starts_of(batch.bags)[order], batch.bags[order]]),
            np.column_stack([starts_of(batch.counts)[order], batch.counts[order]]),
            self._bounds,
            kind.is_sequence,
        )
        return Buckets(
            torch.from_numpy(lengths),
            torch.from_numpy(ids),
            torch.from_numpy(split_weights) if kind.weighted else None,
            np.tile(batch.bags[order], self._holders),
            counts,
            torch.from_numpy(places) if kind.is_sequence else None,
        )

    def split_with_fbgemm(self, batch: CheckedBatch) -> Buckets:
        order, kind = batch.positions[self._group.sources], self._group.kind
        lengths, ids = (
            gather_segments(batch.lengths, batch.bags, order),
            gather_segments(batch.ids, batch.counts, order),
        )
        weights = (
            None if batch.weights is None or not kind.weighted else gather_segments(batch.weights, batch.counts, order)
        )
        bags = np.tile(batch.bags[order], self._holders)
        if not len(ids):
            return Buckets(
                lengths.repeat(self._holders), ids, weights, bags, bags * 0, ids if kind.is_sequence else None
            )
        is_variable = bags.min() != bags.max()
        lengths, ids, weights, _, places = torch.ops.fbgemm.block_bucketize_sparse_features(
            lengths,
            ids,
            bucketize_pos=False,
            sequence=kind.is_sequence,
            block_sizes=self._first_sizes,
            my_size=self._holders,
            weights=weights,
            batch_size_per_feature=torch.from_numpy(batch.bags[order]).to(ids.device) if is_variable else None,
            max_B=int(bags.max()),
            block_bucketize_pos=self._device_bounds,
        )
        return Buckets(lengths, ids, weights, bags, segment_sums(lengths, bags), places if kind.is_sequence else None)
