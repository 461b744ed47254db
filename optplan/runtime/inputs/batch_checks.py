"""Checks a batch before any of it is sent. FBGEMM would silently turn a bad id into another row."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from optplan.models.common.arrays import Ints
from optplan.models.common.errors import InvalidInput
from optplan.models.common.validation import whole_number
from optplan.runtime.comm.tensors import reduce_segments, segment_sums, to_device
from optplan.runtime.inputs.batch import Batch, as_batch
from optplan.runtime.routing.routing import Routing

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
    """Checks a batch where it is: on a GPU with one stall, and on the CPU to name any fault.

    Args:
        concatenated: For each tensor that joins several outputs, the features that these come from.
    """

    def __init__(self, routing: Routing, concatenated: Mapping[str, Sequence[str]], device: torch.device) -> None:
        self._features, self._concatenated, self._device = routing.features, concatenated, device
        tables = routing.plan.job.tables
        by_falling_rows = sorted(tables, key=lambda table: -table.rows)
        self._smallest_table = {name: table for table in by_falling_rows for name in table.feature_names}
        self._rows = np.array([self._smallest_table[name].rows for name in self._features], np.uint64)
        self._largest_batches = routing.largest_batches if device.type == "cuda" else None
        self._weighted_feature = next((table.feature_names[0] for table in tables if table.weighted), None)
        self._last_names: tuple[str, ...] | None = None
        self._last_positions = np.empty(0, np.int64)

    def check(self, given: Any) -> CheckedBatch:
        batch = as_batch(given)
        positions = self._positions(tuple(batch.features))
        ids, lengths = _integers("ids", batch.ids), _integers("lengths", batch.lengths)
        whole_number("the number of ids", len(ids), 0, _MAX_IDS)
        whole_number("the number of bags", len(lengths), 0, _MAX_IDS)
        bags = _bags_per_feature(batch, len(lengths))
        inverse = _inverse_indices(batch)
        self._check_batch_sizes(bags[positions], inverse)
        counts = None if ids.is_cpu else self._count_on_device(batch, ids, lengths, bags, positions, inverse)
        if counts is None:
            counts = _ids_per_feature(batch.features, lengths.cpu(), bags, len(ids))
            self._check_ids(largest_per_segment(ids.cpu(), counts)[positions])
            _check_inverse_indices(inverse, batch.features, bags)
        inverse = {name: self._moved(indices).clone() for name, indices in inverse.items()}
        weights = self._weights(batch)
        return CheckedBatch(self._moved(ids), self._moved(lengths), weights, bags, counts, positions, inverse)

    def _count_on_device(
        self, batch: Batch, ids: Tensor, lengths: Tensor, bags: Ints, positions: Ints, inverse: Mapping[str, Tensor]
    ) -> Ints | None:
        """Counts each feature's ids, or returns `None` if anything is out of bounds."""
        ids, lengths = self._moved(ids), self._moved(lengths)
        counts, rows = segment_sums(lengths, bags), np.full(len(bags) + 1, -1)  # -1 for a feature that no table reads
        rows[positions] = self._rows
        feature_of_id = torch.searchsorted(counts.cumsum(0), torch.arange(len(ids), device=ids.device), right=True)
        limits = to_device(rows, ids.device).index_select(0, feature_of_id)
        faults = [(lengths < 0) | (lengths > len(ids)), (limits >= 0) & ((ids < 0) | (ids >= limits))]
        if inverse:
            bags_of = dict(zip(batch.features, bags.tolist(), strict=True))
            sizes = to_device(np.array([(bags_of[name], len(each)) for name, each in inverse.items()]), ids.device)
            indices = torch.cat([self._moved(each) for each in inverse.values()])
            limits = sizes[:, 0].repeat_interleave(sizes[:, 1], output_size=len(indices))
            faults.append((indices < 0) | (indices >= limits))
        found = torch.cat([counts, torch.cat(faults).any().long()[None]]).cpu().numpy()
        return None if found[-1] or found[:-1].sum() != len(ids) else found[:-1]

    def _check_ids(self, largest: np.ndarray) -> None:
        for index in np.flatnonzero(largest >= self._rows).tolist():
            name, table = self._features[index], self._smallest_table[self._features[index]]
            raise InvalidInput(
                f"feature {name!r}: id {largest.view(np.int64)[index]} is outside table {table.name!r}, "
                f"whose rows are 0 to {table.rows - 1}"
            )

    def _check_batch_sizes(self, bags: Ints, inverse: Mapping[str, Tensor]) -> None:
        if self._largest_batches is not None:
            for index in np.flatnonzero(bags > self._largest_batches).tolist():
                raise InvalidInput(
                    f"feature {self._features[index]!r} has {bags[index]:,} bags, and its TBE takes "
                    f"{self._largest_batches[index]:,} from a rank; plan with the true batch size"
                )
        if self._concatenated and (inverse or bags.min() != bags.max()):
            samples = dict(zip(self._features, bags.tolist(), strict=True)) | {k: len(v) for k, v in inverse.items()}
            for name, (first, *others) in self._concatenated.items():
                for other in (other for other in others if samples[other] != samples[first]):
                    raise InvalidInput(
                        f"the features of {name!r} need one batch size, but {first!r} has {samples[first]} "
                        f"and {other!r} has {samples[other]}"
                    )

    def _moved(self, values: Tensor) -> Tensor:
        """Pinned memory is copied first, since the caller may reuse it before an upload has run."""
        if self._device.type == "cpu":
            return values.cpu()
        return (values.clone() if values.is_cpu else values).to(self._device, non_blocking=True)

    def _positions(self, names: tuple[str, ...]) -> Ints:
        if names != self._last_names:
            position, times = {name: index for index, name in enumerate(names)}, Counter(names)
            for name in self._features:
                if times[name] != 1:
                    raise InvalidInput(f"feature {name!r} must be in the batch once, but is there {times[name]} times")
            self._last_names, self._last_positions = names, np.array([position[name] for name in self._features])
        return self._last_positions

    def _weights(self, batch: Batch) -> Tensor | None:
        if self._weighted_feature is None:
            return None
        if not isinstance(batch.weights, Tensor) or batch.weights.shape != batch.ids.shape:
            raise InvalidInput(
                f"feature {self._weighted_feature!r} is weighted, so the batch needs a weight for each id"
            )
        if batch.weights.requires_grad:
            raise InvalidInput("the weights of ids get no gradient; detach them")
        return self._moved(batch.weights).float().contiguous()


def largest_per_segment(values: Tensor, sizes: Ints) -> np.ndarray:
    """Each segment's maximum, or 0. Values are read as unsigned, so that one comparison also finds negative ones."""
    return reduce_segments(np.maximum, values.numpy().view(np.uint64), sizes)


def _integers(field: str, values: object) -> Tensor:
    if not isinstance(values, Tensor) or values.dim() != 1 or (values.dtype not in _INTEGERS and len(values)):
        found = f"{values.dtype} of shape {list(values.shape)}" if isinstance(values, Tensor) else type(values)
        raise InvalidInput(f"{field} must be a one-dimensional tensor of integers, not {found}")
    return values.long().contiguous()


def _inverse_indices(batch: Batch) -> dict[str, Tensor]:
    given = batch.inverse_indices or {}
    for name in given.keys() - set(batch.features) if given else ():
        raise InvalidInput(f"feature {name!r} has inverse_indices, but is not in the batch")
    return {name: _integers(f"feature {name!r}: inverse_indices", indices) for name, indices in given.items()}


def _check_inverse_indices(inverse: Mapping[str, Tensor], features: Sequence[str], bags: Ints) -> None:
    bags_of = dict(zip(features, bags.tolist(), strict=True)) if inverse else {}
    for name, indices in inverse.items():
        if len(indices) and indices.cpu().numpy().view(np.uint64).max() >= bags_of[name]:
            raise InvalidInput(f"feature {name!r}: inverse_indices points outside its {bags_of[name]} bags")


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
