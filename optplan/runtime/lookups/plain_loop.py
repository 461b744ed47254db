"""Steers row-wise Adagrad on CPU into FBGEMM's plain loop, where that is faster than its generated kernel.

FBGEMM uses the generated kernel for an FP32 table with one feature. On some processors that takes about 400 ns for a
row of any width, which is several times as long as the loop takes for a narrow one. On others the kernel is faster.
To get the loop, backward is told of a second feature for such a table, with no columns and no ids.
"""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation, PoolingMode
from fbgemm_gpu.split_table_batched_embeddings_ops_training import ComputeDevice, SplitTableBatchedEmbeddingBagsCodegen
from torch import Tensor

from optplan.runtime.lookups.base import Bags

WIDEST_IN_PLAIN_LOOP = 192  # the loop's time grows with the width, and at 256 it is level with a slow kernel

_TRIAL_SHAPE = (1024, 16)
_TRIALS = 9
_CLEAR_GAIN = 1.5  # processors show at most 1.1 or at least 2, so that a machine always decides alike


@cache
def is_faster() -> bool:
    """Whether the plain loop clearly wins on a small table. A processor's vendor does not tell, so this times both."""
    rows, width = _TRIAL_SHAPE
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):  # a TBE draws its first weights
        tbe = SplitTableBatchedEmbeddingBagsCodegen(
            [(rows, width, EmbeddingLocation.HOST, ComputeDevice.CPU)],
            optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD,
            device="cpu",
        )
        step = Bags(torch.arange(rows), torch.arange(rows + 1)), 0.01, torch.ones(rows, width)
        kernel, loop = _least_seconds([partial(PlainLoopBackward(tbe, widest), *step) for widest in (0, width)])
    return kernel > _CLEAR_GAIN * loop


def _least_seconds(tasks: Sequence[Callable[[], None]]) -> list[float]:
    least = [float("inf")] * len(tasks)
    for index, task in [*enumerate(tasks)] * _TRIALS:
        start = time.perf_counter()
        task()
        least[index] = min(least[index], time.perf_counter() - start)
    return least


class PlainLoopBackward:
    """The backward of a split TBE. Which loop a table takes depends on its width alone, and so does its rounding."""

    def __init__(self, tbe: Any, widest: int = WIDEST_IN_PLAIN_LOOP) -> None:
        self._tbe, features = tbe, Counter(tbe.feature_table_map)
        copies = [1 + (features[table] == 1 and tbe.dims[table] <= widest) for table in tbe.feature_table_map]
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
