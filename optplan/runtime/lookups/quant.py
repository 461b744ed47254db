"""The `quant` kernel, for inference: FBGEMM's TBE over FP32, FP16, INT8 and INT4 rows."""

from collections.abc import Sequence

import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode, EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import IntNBitTableBatchedEmbeddingBagsCodegen
from torch import Tensor

from optplan.models.costs.memory import SCALE_AND_BIAS_BYTES
from optplan.runtime.lookups.base import Bags, Context, LocalShard
from optplan.runtime.lookups.optimizers import OptimizerSettings
from optplan.runtime.lookups.tbe import TORCH_TYPES, TbeLookup, sparse_type


class QuantLookup(TbeLookup):
    """`write` quantises each row of a shard over its own range, and `read` gives the values that lookups see.

    FBGEMM's quantiser puts the scale and bias after a row and its TBE wants them before, so both roll the bytes.
    """

    def __init__(self, shards: Sequence[LocalShard], context: Context) -> None:
        super().__init__(shards, context)
        location = EmbeddingLocation.HOST if context.device.type == "cpu" else EmbeddingLocation.DEVICE
        self.tbe = IntNBitTableBatchedEmbeddingBagsCodegen(
            [
                (shard.table.name, *shape, sparse_type(shard.table.dtype), location)
                for shard, shape in zip(shards, self.shapes, strict=False)
            ],
            self.feature_table_map,
            device=context.device,
            bounds_check_mode=BoundsCheckMode.NONE,
            output_dtype=SparseType.FP32,
            indices_dtype=torch.int64,
        )
        self.tbe.initialize_weights()
        self.adopt([[rows] for rows, _ in self.tbe.split_embedding_weights(split_scale_shifts=False)])

    def forward(self, bags: Bags, expected: OptimizerSettings | None = None) -> Tensor:
        bags = self.kernel_input(bags)
        return self.tbe(bags.ids, bags.offsets, bags.weights)

    def read(self, shard: int, start: int, stop: int) -> list[Tensor]:
        return [self._unpacked(shard, self._packed(shard)[start:stop])]

    def gather(self, shard: int, rows: Tensor) -> list[Tensor]:
        return [self._unpacked(shard, self._packed(shard).index_select(0, rows))]

    def write(self, shard: int, start: int, values: Sequence[Tensor]) -> None:
        local = self.shards[shard]
        dtype, rows = local.table.dtype, values[0].to(self.context.device, torch.float32)
        padding = rows[:, :1].expand(-1, local.padded_width - local.width)  # zeros could widen a row's range
        rows = torch.cat([rows, padding], 1).contiguous()
        if dtype.is_integer:
            packed = torch.ops.fbgemm.FloatToFusedNBitRowwiseQuantizedSBHalf(rows, dtype.bits)
            packed = packed.roll(SCALE_AND_BIAS_BYTES, 1)
        else:
            packed = rows.to(TORCH_TYPES[dtype]).view(torch.uint8)
        self._packed(shard)[start : start + len(rows)].copy_(packed)

    def _packed(self, shard: int) -> Tensor:
        """The bytes of each row, without those that align it on CUDA."""
        local = self.shards[shard]
        size = local.padded_width * local.table.dtype.bits // 8 + SCALE_AND_BIAS_BYTES * local.table.dtype.is_integer
        return self.tensors(shard)[0][:, :size]

    def _unpacked(self, shard: int, packed: Tensor) -> Tensor:
        local = self.shards[shard]
        if not (dtype := local.table.dtype).is_integer:
            return packed.view(TORCH_TYPES[dtype])[:, : local.width]
        packed = packed.roll(-SCALE_AND_BIAS_BYTES, 1)
        return torch.ops.fbgemm.FusedNBitRowwiseQuantizedSBHalfToFloat(packed, dtype.bits)[:, : local.width]
