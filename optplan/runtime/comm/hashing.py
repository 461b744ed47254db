"""One hash of 64-bit ids, compiled and in torch. Its high bits choose a holder, and its low bits a bucket.

It is SplitMix64's finaliser, in which each bit depends on all of the id's, so that no stride of the ids shows in it.
Checkpoints say which holder had which keys, so it must not change.
"""

import numpy as np
from torch import Tensor

from optplan.models.common.compiling import cached_njit

MULTIPLIERS_64 = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)  # as signed numbers
KEYS = 2**62
"""The number of keys. A key is the high part of a raw id's hash, and each holder has a range of them."""


@cached_njit(nogil=True)
def mixed(value: int) -> np.uint64:
    bits = np.uint64(value)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(MULTIPLIERS_64[0])
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(MULTIPLIERS_64[1])
    return bits ^ (bits >> np.uint64(31))


@cached_njit(nogil=True)
def key_of_id(value: int) -> np.int64:
    return np.int64(mixed(value) >> np.uint64(2))


def keys_of_ids(ids: Tensor) -> Tensor:
    bits = _shifted(ids, 30).bitwise_xor_(ids).mul_(MULTIPLIERS_64[0])
    bits.bitwise_xor_(_shifted(bits, 27)).mul_(MULTIPLIERS_64[1])
    return _shifted(bits.bitwise_xor_(_shifted(bits, 31)), 2)


def _shifted(bits: Tensor, count: int) -> Tensor:
    """torch's own shift keeps the sign."""
    return (bits >> count).bitwise_and_(2 ** (64 - count) - 1)
