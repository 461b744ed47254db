"""Steers row-wise Adagrad on CPU into FBGEMM's plain loop, where that is faster than its generated kernel.

FBGEMM uses the generated kernel for an FP32 table with one feature. On AMD processors that takes about 400 ns for a row
of any width, which is two or three times as long as the loop takes for a narrow one. So backward is told of a second
feature for such a table, with no columns and no ids.
"""

from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_common import PoolingMode
from torch import Tensor

from optplan.runtime.lookups.base import Bags

WIDEST_IN_PLAIN_LOOP = 192  # the loop's time grows with the width, and at 256 the two are level


@cache
def is_faster() -> bool:
    """It is measured on AMD processors only, so others keep FBGEMM's choice."""
    cpu_info = Path("/proc/cpuinfo")
    return cpu_info.is_file() and b"AuthenticAMD" in cpu_info.read_bytes()


class PlainLoopBackward:
    """The backward of a split TBE. Which loop a table takes depends on its width alone, and so does its rounding."""

    def __init__(self, tbe: Any) -> None:
        self._tbe, features = tbe, Counter(tbe.feature_table_map)
        copies = [
            1 + (features[table] == 1 and tbe.dims[table] <= WIDEST_IN_PLAIN_LOOP) for table in tbe.feature_table_map
        ]
        self._original = torch.repeat_interleave(torch.tensor(copies))  # the true feature behind each
        is_added = self._original.diff(prepend=torch.tensor([-1])) == 0
        self._true_features = torch.nonzero(~is_added).view(-1)
        # An added feature has its table's rows, and begins where the columns of the true one end.
        last = torch.tensor([len(copies)])
        self._columns = tbe.D_offsets[torch.cat([self._original + is_added, last])]
        self._rows = tbe.hash_size_cumsum[torch.cat([self._original, last])]
        self._weights = tbe.weights_host.data, *self._per_feature(tbe.weights_placements, tbe.weights_offsets)
        self._state = tbe.momentum1_host.data, *self._per_feature(tbe.momentum1_placements, tbe.momentum1_offsets)

    def __call__(self, bags: Bags, learning_rate: float, gradient: Tensor) -> None:
        tbe, bag_count = self._tbe, len(gradient)
        if not len(bags.ids):
            return
        ends = bags.offsets[bag_count::bag_count]
        offsets = bags.offsets.new_empty(len(self._original) * bag_count + 1)
        offsets[-1] = ends[-1]
        grid = offsets[:-1].view(-1, bag_count).copy_(ends[self._original, None])
        grid.index_copy_(0, self._true_features, bags.offsets[:-1].view(-1, bag_count))
        torch.ops.fbgemm.split_embedding_backward_codegen_rowwise_adagrad_cpu(
            gradient,
            *self._weights,
            self._columns,
            tbe.max_D,
            self._rows,
            tbe.total_hash_size_bits,
            bags.ids,
            offsets,
            int(PoolingMode.SUM),
            bags.weights,
            False,  # stochastic rounding
            *self._state,
            torch.tensor(learning_rate, dtype=torch.float32),
            tbe.optimizer_args.eps,
        )

    def _per_feature(self, *arrays: Tensor) -> list[Tensor]:
        return [array[self._original] for array in arrays]
