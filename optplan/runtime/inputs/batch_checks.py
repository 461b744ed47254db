"""Checks a batch before any of it is sent. FBGEMM would silently turn a bad id into another row."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from optplan.models.common.arrays import Ints
from optplan.models.common.errors import InvalidInput
from optplan.models.common.validation import whole_number
from optplan.models.inputs.table import Table
from optplan.runtime.comm.tensors import reduce_segments, segment_sums
from optplan.runtime.inputs.batch import Batch, as_batch

_MAX_IDS = 2**31 - 1  # FBGEMM counts the ids of a batch in 32 bits
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint64, torch.uint32, torch.uint16, torch.uint8)


class CheckedBatch(NamedTuple):
    """A sound batch on the runtime's device. It may hold features that no table reads.

    `bags` and `counts` (of ids) are in the batch's order, and `positions` has each planned feature's place in that.
    """

    ids: Tensor
    lengths: Tensor
    weights: Tensor | None
    bags: Ints
    counts: Ints
    positions: Ints
    inverse_indices: dict[str, Tensor]


class BatchChecker:
    def __init__(self, tables: Sequence[Table], features: Sequence[str], device: torch.device) -> None:
        self._features, self._device = features, device
        by_falling_rows = sorted(tables, key=lambda table: -table.rows)
        self._smallest_table = {name: table for table in by_falling_rows for name in table.feature_names}
        self._rows = np.array([self._smallest_table[name].rows for name in features], np.uint64)
        self._weighted_feature = next((table.feature_names[0] for table in tables if table.weighted), None)
        self._last_names: tuple[str, ...] | None = None
        self._last_positions = np.empty(0, np.int64)

    def check(self, given: Any) -> CheckedBatch:
        batch = as_batch(given)
        positions = self._positions(tuple(batch.features))
        ids, lengths = self._integers("ids", batch.ids), self._integers("lengths", batch.lengths)
        whole_number("the number of ids", len(ids), 0, _MAX_IDS)
        bags = _bags_per_feature(batch, len(lengths))
        counts = _ids_per_feature(batch.features, lengths, bags, len(ids))
        largest = largest_per_segment(ids, counts)[positions]
        for index in np.flatnonzero(largest >= self._rows).tolist():
            name, table = self._features[index], self._smallest_table[self._features[index]]
            raise InvalidInput(
                f"feature {name!r}: id {largest.view(np.int64)[index]} is outside table {table.name!r}, "
                f"whose rows are 0 to {table.rows - 1}"
            )
        return CheckedBatch(ids, lengths, self._weights(batch), bags, counts, positions, self._inverse(batch, bags))

    def _positions(self, names: tuple[str, ...]) -> Ints:
        if names != self._last_names:
            position, times = {name: index for index, name in enumerate(names)}, Counter(names)
            for name in self._features:
                if times[name] != 1:
                    raise InvalidInput(f"feature {name!r} must be in the batch once, but is there {times[name]} times")
            self._last_names, self._last_positions = names, np.array([position[name] for name in self._features])
        return self._last_positions

    def _integers(self, field: str, values: object) -> Tensor:
        if not isinstance(values, Tensor) or values.dim() != 1 or (values.dtype not in _INTEGERS and len(values)):
            found = f"{values.dtype} of shape {list(values.shape)}" if isinstance(values, Tensor) else type(values)
            raise InvalidInput(f"{field} must be a one-dimensional tensor of integers, not {found}")
        return values.to(self._device, torch.int64).contiguous()

    def _weights(self, batch: Batch) -> Tensor | None:
        if self._weighted_feature is None:
            return None
        if not isinstance(batch.weights, Tensor) or batch.weights.shape != batch.ids.shape:
            raise InvalidInput(
                f"feature {self._weighted_feature!r} is weighted, so the batch needs a weight for each id"
            )
        if batch.weights.requires_grad:
            raise InvalidInput("the weights of ids get no gradient; detach them")
        return batch.weights.to(self._device, torch.float32).contiguous()

    def _inverse(self, batch: Batch, bags: Ints) -> dict[str, Tensor]:
        if not batch.inverse_indices:
            return {}
        bags_of = dict(zip(batch.features, bags.tolist(), strict=True))
        checked = {}
        for name, given in batch.inverse_indices.items():
            if name not in bags_of:
                raise InvalidInput(f"feature {name!r} has inverse_indices, but is not in the batch")
            checked[name] = self._integers(f"feature {name!r}: inverse_indices", given).clone()
        largest = largest_per_segment(torch.cat(list(checked.values())), np.array(list(map(len, checked.values()))))
        for (name, indices), index in zip(checked.items(), largest.tolist(), strict=True):
            if len(indices) and index >= bags_of[name]:
                raise InvalidInput(f"feature {name!r}: inverse_indices points outside its {bags_of[name]} bags")
        return checked


def largest_per_segment(values: Tensor, sizes: Ints) -> np.ndarray:
    """Each segment's maximum, or 0. Values are read as unsigned, so that one comparison also finds negative ones."""
    if values.is_cpu:
        return reduce_segments(np.maximum, values.numpy().view(np.uint64), sizes)
    return largest_on_device(values, sizes)


def largest_on_device(values: Tensor, sizes: Ints) -> np.ndarray:
    largest, filled = np.zeros(len(sizes), np.int64), sizes > 0
    if filled.any():
        flipped = values ^ -(2**63)  # orders signed numbers as their bits would be ordered unsigned
        maxima = torch._foreach_max(flipped.split_with_sizes(sizes[filled].tolist()))
        largest[filled] = (torch.stack(maxima) ^ -(2**63)).cpu().numpy()
    return largest.view(np.uint64)


def _bags_per_feature(batch: Batch, total: int) -> Ints:
    features = len(batch.features)
    if batch.batch_sizes is None:
        if total % features:
            raise InvalidInput(f"{total} lengths do not divide among the features {_some(batch.features)}")
        return np.full(features, total // features)
    if len(batch.batch_sizes) != features:
        raise InvalidInput(f"there are {len(batch.batch_sizes)} batch sizes for the features {_some(batch.features)}")
    bags = np.asarray(batch.batch_sizes)
    if bags.dtype != np.int64 or bags.min() < 0 or bags.max() > total:
        sizes = zip(batch.features, bags.tolist(), strict=True)
        bags = np.array([whole_number(f"feature {name!r}: its batch size", size, 0, total) for name, size in sizes])
    if bags.sum() != total:
        raise InvalidInput(f"the features {_some(batch.features)} have {bags.sum()} bags in all, but {total} lengths")
    return bags


def _ids_per_feature(features: Sequence[str], lengths: Tensor, bags: Ints, total: int) -> Ints:
    longest = largest_per_segment(lengths, bags)
    for index in np.flatnonzero(longest > total).tolist():
        length = longest.view(np.int64)[index]
        raise InvalidInput(f"feature {features[index]!r}: a bag has length {length}, in a batch of {total} ids")
    counts = segment_sums(lengths, bags)
    if counts.sum() != total:
        last = features[min(int(counts.cumsum().searchsorted(total, side="right")), len(features) - 1)]
        raise InvalidInput(
            f"the lengths of the features {_some(features)} add up to {counts.sum()}, but there are {total} ids; "
            f"they part at feature {last!r} or before"
        )
    return counts


def _some(features: Sequence[str]) -> str:
    return ", ".join(map(repr, features[:8])) + (", ..." if len(features) > 8 else "")
