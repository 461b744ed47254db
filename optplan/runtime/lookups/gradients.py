"""The gradient of a lookup's output, with the bags that it belongs to. It stands for the gradient of the rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from optplan.runtime.comm.tensors import gather_segments, offsets_of, starts_of, to_device
from optplan.runtime.lookups.base import Bags, LocalShard, Lookup
from optplan.runtime.lookups.update_cpu import NO_WEIGHTS, group_by_row, sum_entries


class _Part(NamedTuple):
    """Where one shard is among a lookup's features, among its ids, and among the columns of a pooled output."""

    shard: LocalShard
    features: slice
    ids: slice
    columns: slice


@dataclass(frozen=True, eq=False)
class BagGradients:
    """`values` is contiguous, and has the shape of the output. What it holds for an empty bag means nothing."""

    lookup: Lookup
    bags: Bags
    values: Tensor

    @staticmethod
    def joined(parts: Sequence["BagGradients"]) -> "BagGradients":
        """Several batches of one lookup as one batch."""
        first, counts = parts[0], np.array([part.bags.counts for part in parts])
        if len(parts) == 1:
            return first
        by_feature = np.arange(counts.size).reshape(counts.shape).T.ravel()

        def in_order(tensors: Sequence[Tensor]) -> Tensor:
            return gather_segments(torch.cat(list(tensors)), counts.ravel(), by_feature)

        ids = in_order([part.bags.ids for part in parts])
        ids = ids.long() if len(ids) >= 2**31 else ids
        weights = [part.bags.weights for part in parts if part.bags.weights is not None]
        lengths = torch.cat([part._lengths() for part in parts], 1)
        if first._is_sequence:
            lengths, pieces = lengths.sum(1), zip(*(part._by_feature() for part in parts), strict=True)
            values = torch.cat(list(chain(*pieces)))
        else:
            values = torch.cat([part.values for part in parts])
        offsets = offsets_of(lengths.view(-1).to(ids.dtype))
        return replace(
            first, bags=Bags(ids, offsets, counts.sum(0), in_order(weights) if weights else None), values=values
        )

    def of_shards(self, chosen: Sequence[bool]) -> "BagGradients":
        """The same, with every bag of the other shards empty."""
        if all(chosen):
            return self
        bags, is_kept = self.bags, np.repeat(chosen, [len(shard.table.feature_names) for shard in self.lookup.shards])
        kept, lengths = np.flatnonzero(is_kept), self._lengths() * to_device(is_kept[:, None], self.values.device)
        ids = gather_segments(bags.ids, bags.counts, kept)
        weights = None if bags.weights is None else gather_segments(bags.weights, bags.counts, kept)
        values = self.values
        if self._is_sequence:
            pieces = self._by_feature()
            values = torch.cat([values[:0], *(pieces[feature] for feature in kept.tolist())])
        return replace(
            self, bags=Bags(ids, offsets_of(lengths.view(-1)), bags.counts * is_kept, weights), values=values
        )

    def negated(self) -> "BagGradients":
        return replace(self, values=-self.values)

    def scale(self, factors: Mapping[str, Tensor | float]) -> None:
        """Multiplies these tables' gradients in place."""
        for part in self._parts():
            if (factor := factors.get(part.shard.table.name)) is not None:
                self._values_of(part).mul_(factor)

    def by_row(self) -> Iterator[tuple[Tensor, Tensor]]:
        """For each shard, the distinct rows that were looked up and their gradients. On a GPU, each one stalls."""
        for part in self._parts():
            rows, totals = self._sum_on_cpu(part) if self.values.is_cpu else self._sum_on_device(part)
            if part.shard.table.is_raw:  # the row after the last stands for the ids that have none
                rows, totals = rows[rows < part.shard.rows], totals[rows < part.shard.rows]
            yield rows, totals[:, : part.shard.width]

    def of_id_weights(self) -> Tensor:
        """The gradient of the weight of each id, which is its row times the gradient of its bag."""
        products = []
        for index, part in enumerate(self._parts()):
            rows, places = self.bags.ids[part.ids].long().unique(return_inverse=True)
            vectors = self.lookup.gather(index, rows)[0].float().index_select(0, places)
            gradients = self._by_bag(part)[:, : part.shard.width].index_select(0, self._bag_of_each_id(part))
            products.append(torch.linalg.vecdot(vectors, gradients))
        return torch.cat(products)

    @property
    def _is_sequence(self) -> bool:
        return self.lookup.shards[0].table.is_sequence

    def _parts(self) -> Iterator[_Part]:
        starts, feature, column = starts_of(self.bags.counts).tolist(), 0, 0
        for shard in self.lookup.shards:
            count = len(shard.table.feature_names)
            ids, width = slice(starts[feature], starts[feature + count]), count * shard.padded_width
            yield _Part(shard, slice(feature, feature + count), ids, slice(column, column + width))
            feature, column = feature + count, column + width

    def _lengths(self) -> Tensor:
        return self.bags.offsets.diff().view(len(self.bags.counts), -1)

    def _by_feature(self) -> Sequence[Tensor]:
        return self.values.split_with_sizes(self.bags.counts.tolist())

    def _values_of(self, part: _Part) -> Tensor:
        return self.values[part.ids] if self._is_sequence else self.values[:, part.columns]

    def _by_bag(self, part: _Part) -> Tensor:
        """A row for each bag of a shard, feature after feature. Each id of a sequence is a bag of its own."""
        width = part.shard.padded_width
        return self._values_of(part).unflatten(1, (-1, width)).transpose(0, 1).reshape(-1, width)

    def _offsets_of(self, part: _Part) -> Tensor:
        if self._is_sequence:
            return torch.arange(part.ids.start, part.ids.stop + 1, device=self.values.device)
        bags = len(self.values)
        return self.bags.offsets[part.features.start * bags : part.features.stop * bags + 1]

    def _bag_of_each_id(self, part: _Part) -> Tensor:
        return torch.repeat_interleave(self._offsets_of(part).diff().long(), output_size=part.ids.stop - part.ids.start)

    def _sum_on_cpu(self, part: _Part) -> tuple[Tensor, Tensor]:
        width, offsets = part.shard.padded_width, self._offsets_of(part).to(self.bags.ids.dtype).numpy()
        weights = NO_WEIGHTS if self.bags.weights is None else self.bags.weights.numpy()
        if self._is_sequence:
            layout = max(len(offsets) - 1, 1), part.ids.start * width, width, width
        else:
            layout = len(self.values), part.columns.start, width, self.values.shape[1]
        entries = group_by_row(self.bags.ids.numpy(), offsets, weights, *layout)
        return torch.from_numpy(entries[0]), torch.from_numpy(sum_entries(entries, self.values.numpy().ravel(), width))

    def _sum_on_device(self, part: _Part) -> tuple[Tensor, Tensor]:
        """A lookup in which rows and bags swap roles: a row's gradient is the sum over the bags that hold it."""
        ids, order = self.bags.ids[part.ids].long().sort(stable=True)
        rows, bags = ids.unique_consecutive(), self._bag_of_each_id(part)[order]
        weights = None if self.bags.weights is None else self.bags.weights[part.ids][order]
        return rows, torch.nn.functional.embedding_bag(
            bags, self._by_bag(part), torch.searchsorted(ids, rows), mode="sum", per_sample_weights=weights
        )
