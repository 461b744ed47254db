"""Splits ids among the ranks that hold their rows."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from optplan.models.common.arrays import Ints
from optplan.runtime.comm.tensors import gather_segments, segment_sums, starts_of, to_device
from optplan.runtime.inputs.batch_checks import CheckedBatch
from optplan.runtime.inputs.bucketize_cpu import split_ids
from optplan.runtime.routing.id_routes import RowSplit


class Buckets(NamedTuple):
    """The bags that each holder gets of each feature, with ids that count from the holder's first row.

    `bags` and `counts` (of ids, and still on the device) have the size of each bucket. For sequence tables and
    distinct rows, `places` says where each id went.
    """

    lengths: Tensor
    ids: Tensor
    weights: Tensor | None
    bags: Ints
    counts: Tensor
    places: Tensor | None


class Bucketizer:
    def __init__(self, split: RowSplit, device: torch.device) -> None:
        self._split, self._bounds, self._holders = split, split.bounds, split.bounds.shape[1] - 1
        self._device_bounds = list(torch.from_numpy(self._bounds).to(device))
        self._first_sizes = torch.tensor(self._bounds[:, 1], device=device)

    def split(self, batch: CheckedBatch) -> Buckets:
        return self.split_on_cpu(batch) if batch.ids.is_cpu else self.split_with_fbgemm(batch)

    def split_on_cpu(self, batch: CheckedBatch) -> Buckets:
        """FBGEMM's operator takes several times as long here, for it branches on every id."""
        order, split = batch.positions[self._split.outputs], self._split
        weights = batch.weights.numpy() if split.weighted and batch.weights is not None else np.empty(0, np.float32)
        lengths, ids, split_weights, counts, places = split_ids(
            batch.lengths.numpy(),
            batch.ids.numpy(),
            weights,
            np.column_stack([starts_of(batch.bags)[order], batch.bags[order]]),
            np.column_stack([starts_of(batch.counts)[order], batch.counts[order]]),
            self._bounds,
            split.is_sequence,
        )
        return Buckets(
            torch.from_numpy(lengths),
            torch.from_numpy(ids),
            torch.from_numpy(split_weights) if split.weighted else None,
            np.tile(batch.bags[order], self._holders),
            torch.from_numpy(counts),
            torch.from_numpy(places) if split.is_sequence else None,
        )

    def split_with_fbgemm(self, batch: CheckedBatch) -> Buckets:
        order, split = batch.positions[self._split.outputs], self._split
        lengths, ids = (
            gather_segments(batch.lengths, batch.bags, order),
            gather_segments(batch.ids, batch.counts, order),
        )
        weights = (
            None if batch.weights is None or not split.weighted else gather_segments(batch.weights, batch.counts, order)
        )
        bags = np.tile(batch.bags[order], self._holders)
        if not len(ids):
            return Buckets(
                lengths.repeat(self._holders),
                ids,
                weights,
                bags,
                ids.new_zeros(len(bags)),
                ids if split.is_sequence else None,
            )
        is_variable = bags.min() != bags.max()
        lengths, ids, weights, _, places = torch.ops.fbgemm.block_bucketize_sparse_features(
            lengths,
            ids,
            bucketize_pos=False,
            sequence=split.is_sequence,
            block_sizes=self._first_sizes,
            my_size=self._holders,
            weights=weights,
            batch_size_per_feature=to_device(batch.bags[order], ids.device) if is_variable else None,
            max_B=int(bags.max()),
            block_bucketize_pos=self._device_bounds,
        )
        return Buckets(lengths, ids, weights, bags, segment_sums(lengths, bags), places if split.is_sequence else None)
