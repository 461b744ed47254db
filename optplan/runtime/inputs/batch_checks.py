"""Checks a batch before any of it is sent. FBGEMM would silently turn a bad id into another row."""

import reprlib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from optplan.models.common.arrays import Ints
from optplan.models.common.errors import InvalidInput
from optplan.models.common.validation import whole_number
from optplan.runtime.comm.compiled import compiled
from optplan.runtime.comm.tensors import (
    offsets_of,
    reduce_segments,
    remembering_upload,
    segment_numbers,
    starts_of,
    to_device,
)
from optplan.runtime.inputs.batch import Batch, KeyedBatch, as_batch
from optplan.runtime.routing.named_outputs import NamedOutputs

_MAX_IDS = 2**31 - 1  # FBGEMM counts the ids of a batch in 32 bits
_READINGS = 16  # the orders of features, and sets of tables, that are remembered
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint64, torch.uint32, torch.uint16, torch.uint8)


class CheckedBatch(NamedTuple):
    """A sound batch on the runtime's device. It may hold features that no table reads.

    `bags` and `counts` (of ids) are in the batch's order, and end with an empty feature for the outputs that are not
    wanted. `positions` has the place of each output's feature in that order, and `inverse_indices` are by output too.
    `learned_weights` is the caller's own tensor of weights, if it requires a gradient.
    """

    ids: Tensor
    lengths: Tensor
    weights: Tensor | None
    bags: Ints
    counts: Ints
    positions: Ints
    inverse_indices: dict[int, Tensor]
    learned_weights: Tensor | None


class _Reading(NamedTuple):
    """How some tables read the batches that have these features.

    Attributes:
        positions: As in `CheckedBatch`.
        rows: For each of the batch's features, those of the smallest table that reads it, or -1 if any id will do.
        weighted_feature: One that needs weights, if there is any.
    """

    positions: Ints
    rows: Ints
    weighted_feature: str | None


class BatchChecker:
    """Checks a batch where it is: on a GPU with one stall, and on the CPU to name any fault.

    Args:
        concatenated: For each tensor that joins several outputs, their indices in `Routing.outputs`.
    """

    def __init__(self, routing: NamedOutputs, concatenated: Mapping[str, Sequence[int]], device: torch.device) -> None:
        self._concatenated, self._device = concatenated, device
        self._reads = [(routing.features[output.feature], output.table) for output in routing.outputs]
        self._largest_batches = routing.largest_batches if device.type == "cuda" else None
        self._is_on_cpu = device.type == "cpu"
        self._upload = remembering_upload(device)
        self._readings: dict[object, _Reading] = {}

    def check(self, given: Any, tables: Collection[str] | None = None) -> CheckedBatch:
        """If `tables` names some, only their features are read."""
        batch = as_batch(given)
        reading = self._reading(tuple(batch.features), None if tables is None else frozenset(tables))
        ids, lengths = _integers("ids", batch.ids), _integers("lengths", batch.lengths)
        if self._is_on_cpu and (plain := self._check_plain(batch, ids, lengths, reading)):
            return plain
        whole_number("the number of ids", len(ids), 0, _MAX_IDS)
        whole_number("the number of bags", len(lengths), 0, _MAX_IDS)
        bags, positions = np.append(_bags_per_feature(batch, len(lengths)), 0), reading.positions
        inverse, offsets = _inverse_indices(batch), _stated_offsets(batch, len(lengths))
        if ids.is_cpu:
            counts = _count(ids.numpy(), lengths.cpu().numpy(), bags, reading.rows)
        else:
            counts = self._count_on_device(batch, ids, lengths, offsets, bags, reading, inverse)
        if counts is None:
            counts = _ids_per_feature(batch.features, lengths.cpu(), bags, len(ids))
            self._check_ids(largest_per_segment(ids.cpu(), counts)[positions], reading)
            _check_indices(batch, lengths, offsets, bags, inverse)
        elif ids.is_cpu:
            _check_indices(batch, lengths, offsets, bags, inverse)
        if isinstance(batch, KeyedBatch):
            _check_stated_counts(batch, counts[:-1])
        moved = {batch.features.index(name): self._moved(indices).clone() for name, indices in inverse.items()}
        by_output = {i: moved[place] for i, place in enumerate(positions.tolist()) if place in moved} if moved else {}
        self._check_batch_sizes(bags[positions], by_output)
        weights = self._weights(batch, reading.weighted_feature)
        learned = _learned(batch, weights)
        return CheckedBatch(
            self._moved(ids), self._moved(lengths), weights, bags, counts, positions, by_output, learned
        )

    def _check_plain(self, batch: Batch, ids: Tensor, lengths: Tensor, reading: _Reading) -> CheckedBatch | None:
        """Passes the usual batch in a few calls: a sound one on the CPU, with equally many bags for all features."""
        features, sizes, total = len(batch.features), batch.batch_sizes, lengths.numel()
        size = total // max(features, 1)
        is_even = size * features == total > 0 and (
            sizes is None or (type(sizes) is list and sizes == [size] * features)
        )
        if (
            not (is_even and ids.is_cpu and lengths.is_cpu)
            or batch.inverse_indices
            or max(total, ids.numel()) > _MAX_IDS
        ):
            return None
        bags = np.empty(features + 1, np.int64)
        bags[:-1], bags[-1] = size, 0
        if (counts := _count(ids.numpy(), lengths.numpy(), bags, reading.rows)) is None:
            return None
        if isinstance(batch, KeyedBatch):
            _check_indices(batch, lengths, _stated_offsets(batch, total), bags, {})
            _check_stated_counts(batch, counts[:-1])
        weights = self._weights(batch, reading.weighted_feature)
        return CheckedBatch(ids, lengths, weights, bags, counts, reading.positions, {}, _learned(batch, weights))

    def _count_on_device(
        self,
        batch: Batch,
        ids: Tensor,
        lengths: Tensor,
        offsets: Tensor | None,
        bags: Ints,
        reading: _Reading,
        inverse: Mapping[str, Tensor],
    ) -> Ints | None:
        """Counts each feature's ids, or returns `None` if anything is out of bounds."""
        sums = offsets_of(lengths := self._moved(lengths))
        ids, ends = self._moved(ids), sums.index_select(0, self._upload(bags.cumsum()))
        is_read, limits = reading.rows >= 0, np.iinfo(np.int64)
        ranges = np.stack([np.where(is_read, 0, limits.min), np.where(is_read, reading.rows - 1, limits.max)])
        faults = [self._any_outside(ids, ranges, ends[:-1])]
        if offsets is not None:
            faults.append((self._moved(offsets) != sums).any())
        if inverse:
            bags_of = dict(zip(batch.features, bags.tolist(), strict=False))
            sizes, ranges = (
                np.array([len(each) for each in inverse.values()]),
                np.array([(0, bags_of[n] - 1) for n in inverse]),
            )
            indices = torch.cat([self._moved(each) for each in inverse.values()])
            faults.append(self._any_outside(indices, ranges.T, self._upload(sizes.cumsum())))
            if sizes[ranges[:, 1] < 0].any():
                return None
        extremes = lengths.aminmax() if len(lengths) else sums.aminmax()
        found = torch.hstack([ends, *extremes, *faults]).cpu().numpy()
        counts, (shortest, longest, *is_wrong) = np.diff(found[: len(bags)], prepend=0), found[len(bags) :].tolist()
        return None if shortest < 0 or longest > len(ids) or counts.sum() != len(ids) or any(is_wrong) else counts

    def _any_outside(self, values: Tensor, ranges: Ints, ends: Tensor) -> Tensor:
        """`ranges` has the least and the greatest value for each segment."""
        least, greatest = self._upload(ranges).index_select(1, segment_numbers(ends, len(values)))
        return (values.clamp(least, greatest) != values).any()

    def _check_ids(self, largest: np.ndarray, reading: _Reading) -> None:
        """`largest` has the largest id for each output."""
        rows = reading.rows[reading.positions]
        for index in np.flatnonzero(largest >= rows.view(np.uint64)).tolist():
            name, table = self._reads[index]
            if table.rows == rows[index] and not table.is_raw:
                raise InvalidInput(
                    f"feature {name!r}: id {largest.view(np.int64)[index]} is outside table {table.name!r}, "
                    f"whose rows are 0 to {table.rows - 1}"
                )

    def _check_batch_sizes(self, bags: Ints, inverse: Mapping[int, Tensor]) -> None:
        if self._largest_batches is not None:
            for index in np.flatnonzero(bags > self._largest_batches).tolist():
                raise InvalidInput(
                    f"feature {self._reads[index][0]!r} has {bags[index]:,} bags, and its TBE takes "
                    f"{self._largest_batches[index]:,} from a rank; plan with the true batch size"
                )
        if self._concatenated and (inverse or bags.min() != bags.max()):
            samples = bags.tolist()
            for index, indices in inverse.items():
                samples[index] = len(indices)
            for name, (first, *others) in self._concatenated.items():
                for other in (other for other in others if samples[other] != samples[first]):
                    raise InvalidInput(
                        f"the features of {name!r} need one batch size, but {self._reads[first][0]!r} has "
                        f"{samples[first]} and {self._reads[other][0]!r} has {samples[other]}"
                    )

    def _moved(self, values: Tensor) -> Tensor:
        return to_device(values, self._device)

    def _reading(self, names: tuple[str, ...], tables: frozenset[str] | None) -> _Reading:
        if known := self._readings.get((names, tables)):
            return known
        position, times = {name: index for index, name in enumerate(names)}, Counter(names)
        positions, rows, weighted = np.full(len(self._reads), len(names)), np.full(len(names) + 1, -1), None
        for index, (name, table) in enumerate(self._reads):
            if tables is None or table.name in tables:
                if times[name] != 1:
                    raise InvalidInput(f"feature {name!r} must be in the batch once, but is there {times[name]} times")
                place = positions[index] = position[name]
                if not table.is_raw:
                    rows[place] = table.rows if rows[place] < 0 else min(rows[place], table.rows)
                weighted = weighted or (name if table.weighted else None)
        if len(self._readings) == _READINGS:
            self._readings.clear()
        return self._readings.setdefault((names, tables), _Reading(positions, rows, weighted))

    def _weights(self, batch: Batch, weighted_feature: str | None) -> Tensor | None:
        if weighted_feature is None:
            return None
        if not isinstance(batch.weights, Tensor) or batch.weights.shape != batch.ids.shape:
            raise InvalidInput(f"feature {weighted_feature!r} is weighted, so the batch needs a weight for each id")
        return self._moved(batch.weights.detach()).float().contiguous()


@compiled
def _count(ids: Ints, lengths: Ints, bags: Ints, rows: Ints) -> Ints | None:
    """Counts each feature's ids, or returns `None` if an id or a length is out of bounds."""
    counts, first_bag, first_id = np.zeros(len(bags), np.int64), 0, 0
    for feature in range(len(bags)):
        own, count, longest = lengths[first_bag : first_bag + bags[feature]], 0, np.uint64(0)
        for bag in range(len(own)):
            count, longest = count + own[bag], max(longest, np.uint64(own[bag]))
        if longest > len(ids) or first_id + count > len(ids):
            return None
        own, largest = ids[first_id : first_id + count], np.uint64(0)
        for index in range(len(own)):
            largest = max(largest, np.uint64(own[index]))
        if rows[feature] >= 0 and largest >= np.uint64(rows[feature]):
            return None
        counts[feature], first_bag, first_id = count, first_bag + bags[feature], first_id + count
    return counts if first_id == len(ids) else None


def largest_per_segment(values: Tensor, sizes: Ints) -> np.ndarray:
    """Each segment's maximum, or 0. Values are read as unsigned, so that one comparison also finds negative ones."""
    return reduce_segments(np.maximum, values.numpy().view(np.uint64), sizes)


def _integers(field: str, values: object) -> Tensor:
    if not isinstance(values, Tensor) or values.dim() != 1 or (values.dtype not in _INTEGERS and len(values)):
        found = f"{values.dtype} of shape {list(values.shape)}" if isinstance(values, Tensor) else type(values)
        raise InvalidInput(f"{field} must be a one-dimensional tensor of integers, not {found}")
    return values.long().contiguous()


def _learned(batch: Batch, weights: Tensor | None) -> Tensor | None:
    return batch.weights if weights is not None and getattr(batch.weights, "requires_grad", False) else None


def _inverse_indices(batch: Batch) -> dict[str, Tensor]:
    given = batch.inverse_indices or {}
    for name in given.keys() - set(batch.features) if given else ():
        raise InvalidInput(f"feature {name!r} has inverse_indices, but is not in the batch")
    return {name: _integers(f"feature {name!r}: inverse_indices", indices) for name, indices in given.items()}


def _stated_offsets(batch: Batch, bags: int) -> Tensor | None:
    if not isinstance(batch, KeyedBatch) or batch.offsets is None:
        return None
    if batch.offsets.numel() != bags + 1:
        raise InvalidInput(f"the batch has {bags} lengths, but {batch.offsets.numel()} offsets")
    return _integers("offsets", batch.offsets)


def _check_stated_counts(batch: KeyedBatch, counts: Ints) -> None:
    for field, stated in (("length_per_key", batch.length_per_key), ("offset_per_key", batch.offset_per_key)):
        if stated is not None:
            found = (counts if field == "length_per_key" else starts_of(counts)).tolist()
            if list(stated) != found:
                wrong = next((name for name, a, b in zip(batch.features, stated, found, strict=False) if a != b), None)
                raise InvalidInput(
                    f"feature {wrong or batch.features[-1]!r}: the batch's {field} is {reprlib.repr(list(stated))}, "
                    f"but its lengths give {reprlib.repr(found)}"
                )


def _check_indices(
    batch: Batch, lengths: Tensor, offsets: Tensor | None, bags: Ints, inverse: Mapping[str, Tensor]
) -> None:
    if offsets is not None and not torch.equal(offsets.cpu(), offsets_of(lengths.cpu())):
        raise InvalidInput("the batch's offsets are not the running sums of its lengths")
    bags_of = dict(zip(batch.features, bags.tolist(), strict=False)) if inverse else {}
    for name, indices in inverse.items():
        if len(indices) and indices.cpu().numpy().view(np.uint64).max() >= bags_of[name]:
            raise InvalidInput(f"feature {name!r}: inverse_indices points outside its {bags_of[name]} bags")


def _bags_per_feature(batch: Batch, total: int) -> Ints:
    features = len(batch.features)
    if batch.batch_sizes is None:
        if not features or total % features:
            raise InvalidInput(f"{total} lengths do not divide among the features {_some(batch.features)}")
        return np.full(features, total // features)
    if len(batch.batch_sizes) != features:
        raise InvalidInput(f"there are {len(batch.batch_sizes)} batch sizes for the features {_some(batch.features)}")
    bags = np.asarray(batch.batch_sizes)
    if bags.dtype != np.int64 or bags.min(initial=0) < 0 or bags.max(initial=0) > total:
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
    counts = reduce_segments(np.add, lengths.numpy(), bags)
    if counts.sum() != total:
        last = features[min(int(counts.cumsum().searchsorted(total, side="right")), len(features) - 1)]
        raise InvalidInput(
            f"the lengths of the features {_some(features)} add up to {counts.sum()}, but there are {total} ids; "
            f"they part at feature {last!r} or before"
        )
    return counts


def _some(features: Sequence[str]) -> str:
    return ", ".join(map(repr, features[:8])) + (", ..." if len(features) > 8 else "")
