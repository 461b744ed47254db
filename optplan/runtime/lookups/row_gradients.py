"""The gradient of a table's rows, for a table that has no room for all of it at once."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from optplan.runtime.comm.tensors import to_device
from optplan.runtime.lookups.base import Bags


def row_gradients(bags: Bags, bag_gradients: Tensor, bounds: Sequence[int], marks_rows: bool) -> Iterator[Tensor]:
    """Yields the gradient of the rows between each pair of bounds. `bag_gradients` has a row for each bag.

    This is a lookup in which rows and bags swap roles: a row's gradient is the sum over the bags that hold it. With
    `marks_rows`, one more column counts how often each row was looked up.
    """
    ids, order = bags.ids.long().sort(stable=True)
    bag_of_id = torch.repeat_interleave(bags.offsets.diff().long(), output_size=len(ids))[order]
    weights = None if bags.weights is None else bags.weights[order]
    edges = torch.searchsorted(ids, to_device(np.array(bounds), ids.device)).tolist()
    for (start, stop), (low, high) in zip(pairwise(bounds), pairwise(edges), strict=True):
        offsets = torch.searchsorted(ids[low:high], torch.arange(start, stop + 1, device=ids.device))
        gradient = torch.nn.functional.embedding_bag(
            bag_of_id[low:high],
            bag_gradients,
            offsets[:-1],
            mode="sum",
            per_sample_weights=None if weights is None else weights[low:high],
        )
        if marks_rows:
            gradient = torch.cat([gradient, offsets.diff()[:, None].to(gradient.dtype)], 1)
        yield gradient
