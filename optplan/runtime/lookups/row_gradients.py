"""The gradient of a table's rows, for optimizers that run outside FBGEMM's kernels."""

from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from optplan.runtime.lookups.base import Bags


class RowGradients:
    """A lookup in which rows and bags swap roles: a row's gradient is the sum over the bags that hold it."""

    def __init__(self, bags: Bags, offsets: Tensor, bag_gradients: Tensor) -> None:
        span = slice(int(offsets[0]), int(offsets[-1]))
        self._ids, order = bags.ids[span].long().sort(stable=True)
        self._bag_of_id = torch.repeat_interleave(offsets.diff().long())[order]
        self._weights = None if bags.weights is None else bags.weights[span][order]
        self._bag_gradients = bag_gradients.contiguous()

    def between(self, start: int, stop: int) -> tuple[Tensor, Tensor]:
        """The distinct rows in this range that were looked up, and their gradients."""
        span = slice(*torch.searchsorted(self._ids, self._ids.new_tensor([start, stop])).tolist())
        rows, counts = self._ids[span].unique_consecutive(return_counts=True)
        return rows, torch.nn.functional.embedding_bag(
            self._bag_of_id[span],
            self._bag_gradients,
            counts.cumsum(0) - counts,
            mode="sum",
            per_sample_weights=None if self._weights is None else self._weights[span],
        )


def by_table(
    bags: Bags, gradient: Tensor, feature_table_map: Sequence[int], widths: Sequence[int]
) -> Iterator[RowGradients]:
    """The row gradients of each table of a TBE, from the TBE's input and the gradient of its output."""
    bag_count, first_feature, first_column = len(gradient), 0, 0
    for features, width in zip(Counter(feature_table_map).values(), widths, strict=True):
        offsets = bags.offsets[first_feature * bag_count : (first_feature + features) * bag_count + 1]
        by_bag = gradient.narrow(1, first_column, features * width).unflatten(1, (features, width)).transpose(0, 1)
        yield RowGradients(bags, offsets, by_bag.reshape(-1, width))
        first_feature, first_column = first_feature + features, first_column + features * width
