"""What the lookups that keep their rows in one of FBGEMM's TBEs have in common."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from torch import Tensor

from optplan.models.common.enums import DataType
from optplan.models.common.errors import InvalidInput
from optplan.runtime.comm.tensors import segment_numbers, to_device
from optplan.runtime.lookups.base import Bags, Context, LocalShard, Lookup

TORCH_TYPES = {DataType.FP32: torch.float32, DataType.FP16: torch.float16}
WIDEST_ON_CUDA = 2048
PACKED_BITS = 32  # CUDA's backward packs the numbers of a feature and of a bag into this many bits


def most_bags(features: int) -> int:
    """How many bags of each feature, from all ranks together, a TBE of this many features takes on CUDA."""
    return 2 ** (PACKED_BITS - features.bit_length()) - 1


def most_features(bags: int) -> int:
    """How many features a TBE may have on CUDA if each has this many bags. It is at least one."""
    return 2 ** max(PACKED_BITS - bags.bit_length(), 1) - 1


def sparse_type(dtype: DataType) -> SparseType:
    return SparseType(dtype.value)


def split_rows(values: Sequence[Tensor], rows: Sequence[int]) -> list[list[Tensor]]:
    """The weights and states of each shard, from those of several that are stacked."""
    return [list(parts) for parts in zip(*(tensor.split_with_sizes(rows) for tensor in values), strict=True)]


class TbeLookup(Lookup):
    """Every TBE pools by sum, the one mode that is right in all of FBGEMM's kernels.

    Sequence shards are stacked into one table, in which each id is a bag of its own.

    Attributes:
        shapes: The rows and padded width of each of the TBE's tables.
        feature_table_map: The table of each of the TBE's features.
    """

    tbe: Any

    def __init__(self, shards: Sequence[LocalShard], context: Context) -> None:
        super().__init__(shards, context)
        widest = max(shards, key=lambda shard: shard.padded_width)
        if context.device.type == "cuda" and widest.padded_width > WIDEST_ON_CUDA:
            raise InvalidInput(
                f"table {widest.table.name!r} has a shard of {widest.width:,} columns, and FBGEMM takes at most "
                f"{WIDEST_ON_CUDA:,} on CUDA; plan it again, column-wise with max_partition={WIDEST_ON_CUDA}"
            )
        self.is_sequence = shards[0].table.is_sequence
        self.first_rows = [0, *accumulate(shard.rows for shard in shards)]
        self.shard_of_feature = [index for index, shard in enumerate(shards) for _ in shard.table.feature_names]
        self.shapes = [(shard.rows, shard.padded_width) for shard in shards]
        self.feature_table_map = self.shard_of_feature
        if self.is_sequence:
            self.shapes, self.feature_table_map = [(self.first_rows[-1], shards[0].padded_width)], [0]
        # Without this as its `feature_requires_grad`, FBGEMM would differentiate by the ids' weights too.
        self._no_gradients = torch.zeros(len(self.feature_table_map), dtype=torch.int32, device=context.device)
        self._row_offsets = torch.tensor([self.first_rows[i] for i in self.shard_of_feature], device=context.device)
        self.tables: list[list[Tensor]] = []
        self._tensors: list[list[Tensor]] = []

    def tensors(self, shard: int) -> list[Tensor]:
        """A shard's weights and then each optimizer state, as writable `[rows, columns]` views with their padding."""
        return self._tensors[shard]

    def read(self, shard: int, start: int, stop: int) -> list[Tensor]:
        return [tensor[start:stop, : self.shards[shard].width] for tensor in self.tensors(shard)]

    def write(self, shard: int, start: int, values: Sequence[Tensor]) -> None:
        for tensor, value in zip(self.tensors(shard), values, strict=False):
            tensor[start : start + len(value), : value.shape[1]].copy_(value)

    def gather(self, shard: int, rows: Tensor) -> list[Tensor]:
        return [tensor.index_select(0, rows)[:, : self.shards[shard].width] for tensor in self.tensors(shard)]

    def scatter(self, shard: int, rows: Tensor, values: Sequence[Tensor]) -> None:
        for tensor, value in zip(self.tensors(shard), values, strict=True):
            if tensor.is_cpu:  # where torch would copy one value at a time
                tensor.numpy()[rows.numpy(), : value.shape[1]] = value.numpy()
            else:
                tensor[:, : value.shape[1]].index_copy_(0, rows, value)

    def adopt(self, tables: Sequence[Sequence[Tensor]]) -> None:
        """Sets `tables` and `tensors` from the weights and states of each of the TBE's tables."""
        # Through `.data`, a write between a forward and its backward does not make autograd raise on some ranks only.
        self._tensors = self.tables = [[tensor.data.view(len(tensor), -1) for tensor in table] for table in tables]
        if self.is_sequence:
            rows = [shard.rows for shard in self.shards]
            self._tensors = split_rows(self.tables[0], rows)

    def call_tbe(self, bags: Bags) -> Tensor:
        """Runs a TBE for training on what `kernel_input` gave."""
        return self.tbe(bags.ids, bags.offsets, bags.weights, None if bags.weights is None else self._no_gradients)

    def kernel_input(self, bags: Bags) -> Bags:
        if self.is_sequence:
            ids = self.stacked_ids(bags)
            return Bags(ids, torch.arange(len(ids) + 1, device=ids.device), bags.counts.sum(keepdims=True))
        if bags.ids.is_cpu:
            return bags
        return bags._replace(ids=bags.ids.long(), offsets=bags.offsets.long())  # CUDA numbers all tables' rows as one

    def stacked_ids(self, bags: Bags) -> Tensor:
        """Renumbers the ids as if the shards were stacked into one table."""
        if len(self.shards) == 1 or not len(bags.ids):
            return bags.ids.long()
        if bags.ids.is_cpu:
            return torch.from_numpy(self._row_offsets.numpy().repeat(bags.counts)).add_(bags.ids)
        features = segment_numbers(to_device(bags.counts.cumsum(), bags.ids.device), len(bags.ids))
        return self._row_offsets.index_select(0, features).add_(bags.ids)
