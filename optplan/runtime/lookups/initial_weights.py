"""Default weights. Each is a hash of its table, row and column, so it is the same under every plan."""

import hashlib

import torch
from torch import Tensor

from optplan.models.inputs.table import Table

# The odd multipliers of SplitMix64 and of MurmurHash3's 32-bit finaliser, as signed numbers.
_MULTIPLIERS_64 = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)
_MULTIPLIERS_32 = (0x85EBCA6B - 2**32, 0xC2B2AE35 - 2**32)


def initial_rows(table: Table, rows: Tensor, columns: range, seed: int) -> Tensor:
    """FP32 weights for any rows of a table, uniform within `sqrt(1 / table.rows)` of zero, as TorchRec's are."""
    return hashed_bits(key_of(f"{seed}:{table.name}"), rows, columns).float().mul_(table.rows**-0.5 / 2**31)


def key_of(text: str) -> int:
    """A signed 64-bit hash, which is the same in every process."""
    digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def hashed_bits(key: int, rows: Tensor, columns: range) -> Tensor:
    """A uniform int32 for each of these rows and columns."""
    row_keys = _mix(rows.long() + key, _MULTIPLIERS_64, 32)
    column_keys = _mix(torch.arange(columns.start, columns.stop, device=rows.device) + ~key, _MULTIPLIERS_64, 32)
    # Both halves of a row's key take part: among a million rows, a hundred pairs would share 32 bits.
    bits = (row_keys.int()[:, None] ^ column_keys.int()).mul_(_MULTIPLIERS_32[1]).add_((row_keys >> 32).int()[:, None])
    return _mix(bits, _MULTIPLIERS_32, 16)


def _mix(bits: Tensor, multipliers: tuple[int, int], shift: int) -> Tensor:
    for multiplier in multipliers:
        bits.mul_(multiplier).bitwise_xor_((bits >> shift).bitwise_and_(2**shift - 1))
    return bits
