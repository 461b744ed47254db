"""Default weights. Each is a hash of its table, row and column, so it is the same under every plan."""

import hashlib

import torch
from torch import Tensor

from optplan.models.inputs.table import Table
from optplan.runtime.comm.hashing import MULTIPLIERS_64

# The odd multipliers of MurmurHash3's 32-bit finaliser, as signed numbers.
MULTIPLIERS_32 = (0x85EBCA6B - 2**32, 0xC2B2AE35 - 2**32)


def initial_rows(table: Table, rows: Tensor, columns: range, seed: int) -> Tensor:
    """FP32 weights for any ids of a table, uniform within `sqrt(1 / table.rows)` of zero, as TorchRec's are."""
    return hashed_bits(seed_key(table, seed), rows, columns).float().mul_(spread_of(table) / 2**31)


def spread_of(table: Table) -> float:
    return table.rows**-0.5


def seed_key(table: Table, seed: int) -> int:
    return key_of(f"{seed}:{table.name}")


def key_of(text: str) -> int:
    """A signed 64-bit hash, which is the same in every process."""
    digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def hashed_bits(key: int, rows: Tensor, columns: range) -> Tensor:
    """A uniform int32 for each of these rows and columns."""
    row_keys = _mix(rows.long() + key, MULTIPLIERS_64, 32)
    column_keys = _mix(torch.arange(columns.start, columns.stop, device=rows.device) + ~key, MULTIPLIERS_64, 32)
    # Both halves of a row's key take part: among a million rows, a hundred pairs would share 32 bits.
    bits = (row_keys.int()[:, None] ^ column_keys.int()).mul_(MULTIPLIERS_32[1]).add_((row_keys >> 32).int()[:, None])
    return _mix(bits, MULTIPLIERS_32, 16)


def _mix(bits: Tensor, multipliers: tuple[int, int], shift: int) -> Tensor:
    for multiplier in multipliers:
        bits.mul_(multiplier).bitwise_xor_((bits >> shift).bitwise_and_(2**shift - 1))
    return bits
