"""The `quant` kernel, for inference: FBGEMM's TBE over FP32, FP16, INT8 and INT4 rows."""

from collections.abc import Sequence

import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode, EmbeddingLocation, PoolingMode
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import IntNBitTableBatchedEmbeddingBagsCodegen
from torch import Tensor

from optplan.runtime.comm.tensors import empty
from optplan.runtime.lookups.base import Bags, Context, LocalShard
from optplan.runtime.lookups.optimizers import OptimizerSettings
from optplan.runtime.lookups.packing import pack, packed_bytes, unpack
from optplan.runtime.lookups.tbe import TbeLookup, sparse_type

_KERNEL = torch.ops.fbgemm.int_nbit_split_embedding_codegen_lookup_function.default
_ARGUMENTS = ["weights_host", "weights_uvm", "weights_placements", "weights_offsets", "weights_tys", "D_offsets"]
_ARGUMENTS += ["total_D", "max_int2_D", "max_int4_D", "max_int8_D", "max_float16_D", "max_float32_D"]
_SUM, _FP32 = int(PoolingMode.SUM), SparseType.FP32.as_int()


class QuantLookup(TbeLookup):
    """`write` quantises each row of a shard over its own range, and `read` gives the values that lookups see."""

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
        if context.device.type == "cpu":
            size, self.tbe.weights_host = self.tbe.host_size, None  # so that both are not held at once
            self.tbe.weights_host = empty([size], context.device, torch.uint8).zero_()  # on huge pages
        self._arguments = [getattr(self.tbe, name) for name in _ARGUMENTS] if context.device.type == "cpu" else []
        self.adopt([[rows] for rows, _ in self.tbe.split_embedding_weights(split_scale_shifts=False)])

    def forward(self, bags: Bags, expected: OptimizerSettings | None = None) -> Tensor:
        ids, offsets, _, weights = self.kernel_input(bags)
        if not self._arguments:
            return self.tbe(ids, offsets, weights)
        # The module's own forward would take three times as long as its kernel does for a small batch.
        return _KERNEL(*self._arguments, ids, offsets, _SUM, weights, _FP32, None, None, self.tbe.row_alignment)

    def read(self, shard: int, start: int, stop: int) -> list[Tensor]:
        local = self.shards[shard]
        return [unpack(self._packed(shard)[start:stop], local.width, local.table.dtype)]

    def gather(self, shard: int, rows: Tensor) -> list[Tensor]:
        local = self.shards[shard]
        return [unpack(self._packed(shard).index_select(0, rows), local.width, local.table.dtype)]

    def write(self, shard: int, start: int, values: Sequence[Tensor]) -> None:
        self.write_packed(shard, slice(start, start + len(values[0])), self._pack(shard, values[0]))

    def scatter(self, shard: int, rows: Tensor, values: Sequence[Tensor]) -> None:
        self.write_packed(shard, rows, self._pack(shard, values[0]))

    def write_packed(self, shard: int, rows: slice | Tensor, packed: Tensor) -> None:
        """Stores rows that are packed already, from any device."""
        if isinstance(rows, slice):
            self._packed(shard)[rows].copy_(packed)
        else:
            super().scatter(shard, rows.to(self.context.device), [packed.to(self.context.device)])

    def _pack(self, shard: int, rows: Tensor) -> Tensor:
        return pack(rows.to(self.context.device), self.shards[shard].table.dtype)

    def _packed(self, shard: int) -> Tensor:
        """The bytes of each row, without those that pad it. No output has the columns of those."""
        local = self.shards[shard]
        return self.tensors(shard)[0][:, : packed_bytes(local.width, local.table.dtype)]
