"""Finds the distinct ids of many tables at once: by hashing on the CPU, and by one sort and no stall on a GPU."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from optplan.models.common.arrays import Flags, Ints
from optplan.runtime.comm.compiled import compiled, distinct
from optplan.runtime.comm.hashing import key_of_id, keys_of_ids
from optplan.runtime.comm.id_ranges import IdRanges
from optplan.runtime.comm.tensors import offsets_of, segment_numbers, starts_of, to_device


class Distinct(NamedTuple):
    """The distinct ids in each range in turn, as its holder gets them. Equal input gives equal order.

    Attributes:
        ids: On a GPU, meaningless ones follow, since the host does not know how many there are.
        counts: How many each range has. They are still on the device.
        places: Where each of the given ids is among `ids`.
    """

    ids: Tensor
    counts: Tensor
    places: Tensor


class Deduplicator:
    """`tables` has the ranges that each table's ids are cut into."""

    def __init__(self, tables: Sequence[IdRanges], device: torch.device) -> None:
        bounds, self._is_hashed = [each.bounds for each in tables], np.array([each.is_hashed for each in tables], bool)
        ranges = np.array([len(edges) - 1 for edges in bounds], np.int64)
        self._first_ranges = starts_of(ranges)
        self._first_rows = np.array([row for edges in bounds for row in edges[:-1]], np.int64)
        if self._is_hashed.any():
            self._cuts = [to_device(np.array(edges[1:-1], np.int64), device) for edges in bounds]
            self._shifts = to_device(self._first_rows * ~self._is_hashed.repeat(ranges), device)
            return
        # A key is the number that a row would have if all the tables were stacked.
        table_keys = starts_of(np.array([edges[-1] for edges in bounds], np.int64))
        self._table_keys = to_device(table_keys[:-1], device)
        self._range_keys = to_device(
            np.append(table_keys[:-1].repeat(ranges) + self._first_rows, table_keys[-1]), device
        )

    def run(self, ids: Tensor, sizes: Ints) -> Distinct:
        """`ids` has this many of each table in turn."""
        if not ids.is_cpu:
            return self._by_sorting_twice(ids, sizes) if self._is_hashed.any() else self._by_sorting(ids, sizes)
        found = _by_hashing(ids.numpy(), starts_of(sizes), self._first_rows, self._first_ranges, self._is_hashed)
        return Distinct(*map(torch.from_numpy, found))

    def _by_sorting(self, ids: Tensor, sizes: Ints) -> Distinct:
        shifts = self._table_keys.index_select(0, segment_numbers(to_device(sizes.cumsum(), ids.device), len(ids)))
        keys, order = shifts.add_(ids).sort()
        seen = offsets_of((keys.diff(prepend=keys.new_full([1], -1)) > 0).long())
        counts, places = seen.index_select(0, torch.searchsorted(keys, self._range_keys)).diff(), seen[1:] - 1
        rows = keys - self._range_keys.index_select(0, torch.searchsorted(self._range_keys, keys, right=True) - 1)
        found = torch.zeros_like(keys).index_copy_(0, places, rows)
        return Distinct(found, counts, torch.empty_like(keys).index_copy_(0, order, places))

    def _by_sorting_twice(self, ids: Tensor, sizes: Ints) -> Distinct:
        """A raw id leaves no room in its 64 bits for its range, so this sorts by the one and then by the other."""
        tables = zip(ids.split_with_sizes(sizes.tolist()), self._cuts, self._is_hashed, strict=True)
        found = [torch.searchsorted(cuts, keys_of_ids(own) if flag else own, right=True) for own, cuts, flag in tables]
        ranges = torch.cat([own + first for own, first in zip(found, self._first_ranges.tolist(), strict=False)])
        order = ids.argsort()
        ranges, by_range = ranges.index_select(0, order).sort(stable=True)
        order = order.index_select(0, by_range)
        ids = ids.index_select(0, order) - self._shifts.index_select(0, ranges)
        seen = offsets_of(((ranges.diff(prepend=ranges.new_full([1], -1)) > 0) | (ids != ids.roll(1))).long())
        firsts = torch.searchsorted(ranges, torch.arange(len(self._shifts) + 1, device=ids.device))
        counts, places = seen.index_select(0, firsts).diff(), seen[1:] - 1
        distinct_ids = torch.zeros_like(ids).index_copy_(0, places, ids)
        return Distinct(distinct_ids, counts, torch.empty_like(ids).index_copy_(0, order, places))


@compiled
def _by_hashing(
    ids: np.ndarray, starts: Ints, first_rows: Ints, first_ranges: Ints, is_hashed: Flags
) -> tuple[Ints, Ints, Ints]:
    """Takes one table at a time, so that its hash table stays in the processor's cache."""
    found, places = np.empty(len(ids), np.int64), np.empty(len(ids), np.int64)
    counts, total = np.zeros(len(first_rows), np.int64), 0
    for table in range(len(starts) - 1):
        rows, own_places = distinct(ids[starts[table] : starts[table + 1]])
        first, last = first_ranges[table], first_ranges[table + 1]
        moved = total + _sort_into_ranges(
            rows, first_rows[first:last], is_hashed[table], found[total:], counts[first:last]
        )
        target = places[starts[table] : starts[table + 1]]
        for index in range(len(target)):
            target[index] = moved[np.uint32(own_places[index])]
        total += len(rows)
    return found[:total], counts, places


@compiled
def _sort_into_ranges(rows: Ints, first_rows: Ints, is_hashed: bool, found: Ints, counts: Ints) -> Ints:
    """A counting sort, which fills `found` and `counts`, and returns where each row went."""
    if len(first_rows) == 1:
        found[: len(rows)], counts[0] = rows, len(rows)
        return np.arange(len(rows))
    ranges, places, span = np.zeros(len(rows), np.uint64), np.empty(len(rows), np.int64), len(first_rows)
    keys = rows.copy() if is_hashed else rows
    for index in range(len(rows) * is_hashed):
        keys[index] = key_of_id(rows[index])
    while span > 1:  # all binary searches take each step together, so that none waits for its last one
        half = np.uint64(span >> 1)
        for index in range(len(rows)):
            is_beyond = np.uint64(first_rows[ranges[index] + half] - 1 - keys[index]) >> np.uint64(63)
            ranges[index] += half * is_beyond
        span -= span >> 1
    for index in range(len(rows)):
        places[index] = counts[ranges[index]]
        counts[ranges[index]] += 1
    starts = np.cumsum(counts) - counts
    for index in range(len(rows)):
        places[index] += starts[ranges[index]]
        found[np.uint64(places[index])] = rows[index] if is_hashed else rows[index] - first_rows[ranges[index]]
    return places
