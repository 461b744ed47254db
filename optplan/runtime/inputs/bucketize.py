"""Splits ids among the ranks that hold their rows."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from optplan.models.common.arrays import Ints
from optplan.runtime.comm.hashing import keys_of_ids
from optplan.runtime.comm.tensors import gather_segments, offsets_of, remembering_upload, segment_numbers, starts_of
from optplan.runtime.inputs.batch_checks import CheckedBatch
from optplan.runtime.inputs.bucketize_cpu import split_ids
from optplan.runtime.routing.id_routes import RowSplit


class Buckets(NamedTuple):
    """The bags that each holder gets of each feature, with ids as `IdRanges` describes them.

    `bags` and `counts` (of ids, and still on the device) have the size of each bucket. `origins` says where each id
    came from: its place in its feature for sequence tables, and in the batch where the weights need a gradient.
    """

    lengths: Tensor
    ids: Tensor
    weights: Tensor | None
    bags: Ints
    counts: Tensor
    origins: Tensor | None


class Bucketizer:
    def __init__(self, split: RowSplit, device: torch.device) -> None:
        self._split, self._bounds, self._holders = split, split.bounds, split.bounds.shape[1] - 1
        self._device_bounds = list(torch.from_numpy(self._bounds).to(device))
        self._first_sizes = torch.tensor(self._bounds[:, 1], device=device)
        self._upload = remembering_upload(device)

    def split(self, batch: CheckedBatch) -> Buckets:
        return self.split_on_cpu(batch) if batch.ids.is_cpu else self.split_with_fbgemm(batch)

    def split_on_cpu(self, batch: CheckedBatch) -> Buckets:
        """FBGEMM's operator takes several times as long here, for it branches on every id."""
        order, split = batch.positions[self._split.outputs], self._split
        weights = batch.weights.numpy() if split.weighted and batch.weights is not None else np.empty(0, np.float32)
        tracks = split.is_sequence or (split.weighted and batch.learned_weights is not None)
        lengths, ids, split_weights, counts, origins = split_ids(
            batch.lengths.numpy(),
            batch.ids.numpy(),
            weights,
            np.column_stack([starts_of(batch.bags)[order], batch.bags[order]]),
            np.column_stack([starts_of(batch.counts)[order], batch.counts[order]]),
            self._bounds,
            split.is_hashed,
            split.is_sequence,
            tracks,
        )
        return Buckets(
            torch.from_numpy(lengths),
            torch.from_numpy(ids),
            torch.from_numpy(split_weights) if split.weighted and batch.weights is not None else None,
            np.tile(batch.bags[order], self._holders),
            torch.from_numpy(counts),
            torch.from_numpy(origins) if tracks else None,
        )

    def split_with_fbgemm(self, batch: CheckedBatch) -> Buckets:
        order, split, upload = batch.positions[self._split.outputs], self._split, self._upload
        tracks = split.is_sequence or (split.weighted and batch.learned_weights is not None)
        lengths = gather_segments(batch.lengths, batch.bags, order, upload)
        ids, weights = gather_segments(batch.ids, batch.counts, order, upload), None
        if split.weighted and batch.weights is not None:
            weights = gather_segments(batch.weights, batch.counts, order, upload)
        bags = np.tile(batch.bags[order], self._holders)
        if not len(ids):
            counts = ids.new_zeros(len(bags))
            return Buckets(lengths.repeat(self._holders), ids, weights, bags, counts, ids if tracks else None)
        lengths, rows, weights, _, places = torch.ops.fbgemm.block_bucketize_sparse_features(
            lengths,
            keys_of_ids(ids) if split.is_hashed else ids,
            bucketize_pos=False,
            sequence=tracks or split.is_hashed,
            block_sizes=self._first_sizes,
            my_size=self._holders,
            weights=weights,
            batch_size_per_feature=upload(batch.bags[order]) if bags.min() != bags.max() else None,
            max_B=int(bags.max()),
            block_bucketize_pos=self._device_bounds,
        )
        ids = rows.index_copy_(0, places, ids) if split.is_hashed else rows
        counts = offsets_of(lengths).index_select(0, upload(starts_of(bags))).diff()
        return Buckets(lengths, ids, weights, bags, counts, self._origins(batch, order, places) if tracks else None)

    def _origins(self, batch: CheckedBatch, order: Ints, places: Tensor) -> Tensor:
        """`places` says where each id of these features went."""
        starts = starts_of(batch.counts[order])
        shifts = starts_of(batch.counts)[order] * (not self._split.is_sequence) - starts[:-1]
        ends, by_feature = self._upload(np.stack([starts[1:], shifts]))
        origins = by_feature.index_select(0, segment_numbers(ends, len(places)))
        return torch.empty_like(origins).index_copy_(
            0, places, origins.add_(torch.arange(len(places), device=ends.device))
        )
