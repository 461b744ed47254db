"""Rows as the bytes that FBGEMM's inference kernel reads, without padding.

An integer row is an FP16 scale and bias, and then its codes, of which the first of a byte has the low bits.
"""

import fbgemm_gpu  # noqa: F401  (registers torch.ops.fbgemm)
import torch
from torch import Tensor

from optplan.models.common.enums import DataType
from optplan.models.costs.memory import SCALE_AND_BIAS_BYTES
from optplan.runtime.lookups.base import padded
from optplan.runtime.lookups.tbe import TORCH_TYPES


def packed_bytes(width: int, dtype: DataType) -> int:
    return -(-width * dtype.bits // 8) + SCALE_AND_BIAS_BYTES * dtype.is_integer


def pack(rows: Tensor, dtype: DataType) -> Tensor:
    """FBGEMM's quantiser puts the scale and bias after a row, and its TBE wants them before."""
    if not dtype.is_integer:
        return (
            rows.to(TORCH_TYPES[dtype])
            .contiguous()
            .view(-1)
            .view(torch.uint8)
            .view(len(rows), packed_bytes(rows.shape[1], dtype))
        )
    width, rows = rows.shape[1], rows.float()
    if padding := padded(width, dtype) - width:
        rows = torch.cat([rows, rows[:, :1].expand(-1, padding)], 1)  # zeros could widen a row's range
    fused = torch.ops.fbgemm.FloatToFusedNBitRowwiseQuantizedSBHalf(rows.contiguous(), dtype.bits)
    codes = fused[:, : packed_bytes(width, dtype) - SCALE_AND_BIAS_BYTES]
    return torch.cat([fused[:, -SCALE_AND_BIAS_BYTES:], codes], 1)


def unpack(packed: Tensor, width: int, dtype: DataType) -> Tensor:
    """The values that lookups see. Those of FP32 and FP16 rows are a view."""
    if not dtype.is_integer:
        return packed.view(TORCH_TYPES[dtype])
    padding = packed.new_zeros(len(packed), packed_bytes(padded(width, dtype), dtype) - packed.shape[1])
    fused = torch.cat([packed[:, SCALE_AND_BIAS_BYTES:], padding, packed[:, :SCALE_AND_BIAS_BYTES]], 1)
    return torch.ops.fbgemm.FusedNBitRowwiseQuantizedSBHalfToFloat(fused, dtype.bits)[:, :width]


def packed_columns(packed: Tensor, columns: range, dtype: DataType) -> Tensor:
    """Some columns, from one that starts a byte. They keep the whole row's scale and bias, and so their values."""
    head, first = packed_bytes(0, dtype), packed_bytes(columns.start, dtype)
    if not columns.start:
        return packed[:, : packed_bytes(columns.stop, dtype)]
    return torch.cat([packed[:, :head], packed[:, first : packed_bytes(columns.stop, dtype)]], 1)
