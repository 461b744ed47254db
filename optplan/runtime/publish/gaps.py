"""Ascending ids as the gaps between them, in LEB128. Most take a byte or two, where a row may have only twenty."""

import numpy as np

from optplan.models.common.arrays import Ints
from optplan.runtime.comm.compiled import compiled

_MOST_BYTES = 10
_BITS, _MORE, _LOW = np.uint64(7), np.uint64(128), np.uint64(127)


@compiled
def encode_gaps(ids: Ints) -> np.ndarray:
    """The first gap is from 0, and all are modulo 2**64."""
    data, size, last = np.empty(_MOST_BYTES * len(ids), np.uint8), 0, np.uint64(0)
    for index in range(len(ids)):
        gap, last = np.uint64(ids[index]) - last, np.uint64(ids[index])
        while gap >= _MORE:
            data[size], gap, size = gap & _LOW | _MORE, gap >> _BITS, size + 1
        data[size], size = gap, size + 1
    return data[:size].copy()


@compiled
def decode_gaps(data: np.ndarray) -> Ints:
    ids, count, value, shift = np.empty(len(data), np.int64), 0, np.uint64(0), np.uint64(0)
    for byte in data:
        value, shift = value + ((byte & _LOW) << (shift & np.uint64(63))), shift + _BITS
        if byte < _MORE:
            ids[count], count, shift = value, count + 1, np.uint64(0)
    return ids[:count].copy()
