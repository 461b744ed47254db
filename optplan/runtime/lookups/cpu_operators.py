"""Calls the CPU operators of a TBE directly. In a small batch, its Python and autograd would cost more."""

from collections import Counter
from typing import Any

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import PoolingMode
from torch import Tensor

from optplan.runtime.lookups.base import Bags
from optplan.runtime.lookups.optimizers import OptimizerSettings

_SUM, _FP32 = int(PoolingMode.SUM), SparseType.FP32.as_int()


class CpuForward:
    """Gives FP32 sums from weights of any type, which lie as those of a split or a dense TBE do."""

    def __init__(self, tbe: Any, weights: Tensor) -> None:
        self._tables = weights, tbe.weights_offsets, tbe.D_offsets, tbe.total_D, tbe.hash_size_cumsum

    def __call__(self, bags: Bags) -> Tensor:
        operator = torch.ops.fbgemm.split_embedding_codegen_forward_cpu
        return operator(*self._tables, bags.ids, bags.offsets, _SUM, bags.weights, _FP32)


class CpuBackward:
    """The backward of a split TBE under row-wise Adagrad.

    Args:
        widest_in_loop: Row-wise Adagrad takes FBGEMM's plain loop for tables up to this width, and so its rounding. To
            get it, backward is told of a second feature for such a table, with no columns and no ids.
    """

    def __init__(self, tbe: Any, widest_in_loop: int = 0) -> None:
        features = Counter(tbe.feature_table_map)
        copies = [1 + (features[table] == 1 and tbe.dims[table] <= widest_in_loop) for table in tbe.feature_table_map]
        self._original = torch.repeat_interleave(torch.tensor(copies))  # the true feature behind each
        is_added = self._original.diff(prepend=torch.tensor([-1])) == 0
        self._true_features = torch.nonzero(~is_added).view(-1)
        # An added feature has its table's rows, and begins where the columns of the true one end.
        last = torch.tensor([len(copies)])
        columns = tbe.D_offsets[torch.cat([self._original + is_added, last])]
        rows = tbe.hash_size_cumsum[torch.cat([self._original, last])]
        weights = tbe.weights_host.data, *self._per_feature(tbe.weights_placements, tbe.weights_offsets)
        self._layout = *weights, columns, tbe.max_D, rows, tbe.total_hash_size_bits
        self._state: tuple[Tensor, ...] = ()
        if tbe.optimizer is EmbOptimType.EXACT_ROWWISE_ADAGRAD:
            self._state = tbe.momentum1_host.data, *self._per_feature(tbe.momentum1_placements, tbe.momentum1_offsets)

    def __call__(self, bags: Bags, gradient: Tensor, settings: OptimizerSettings) -> None:
        offsets, rounds_stochastically = self._offsets(bags.offsets, len(gradient)), False
        arguments = gradient, *self._layout, bags.ids, offsets, _SUM, bags.weights, rounds_stochastically
        rate = torch.tensor(settings.learning_rate, dtype=torch.float32)
        torch.ops.fbgemm.split_embedding_backward_codegen_rowwise_adagrad_cpu(
            *arguments, *self._state, rate, settings.eps
        )

    def _offsets(self, given: Tensor, bag_count: int) -> Tensor:
        """Gives the added features their empty bags."""
        if len(self._original) == len(self._true_features):
            return given
        ends = given[bag_count::bag_count]
        offsets = given.new_empty(len(self._original) * bag_count + 1)
        offsets[-1] = ends[-1]
        grid = offsets[:-1].view(-1, bag_count).copy_(ends[self._original, None])
        grid.index_copy_(0, self._true_features, given[:-1].view(-1, bag_count))
        return offsets

    def _per_feature(self, *arrays: Tensor) -> list[Tensor]:
        return [array[self._original] for array in arrays]
