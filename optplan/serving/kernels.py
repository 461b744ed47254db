"""Some whole tables behind one inference kernel."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from optplan.models.common.arrays import Flags, Ints
from optplan.models.common.enums import ComputeKernel, Pooling
from optplan.models.inputs.table import Table
from optplan.runtime.comm.compiled import compiled
from optplan.runtime.comm.tensors import gather_segments, offsets_of, starts_of, to_device
from optplan.runtime.inputs.batch_checks import CheckedBatch
from optplan.runtime.inputs.lookup_bags import padding_index
from optplan.runtime.lookups.base import Bags, Context, LocalShard, padded
from optplan.runtime.lookups.kernels import make_lookup
from optplan.runtime.lookups.raw.lookup import RawLookup
from optplan.runtime.routing.named_outputs import NamedOutputs


class Kernel:
    """Its tables agree in their module, and in all that one TBE needs.

    Attributes:
        outputs: Those of each table in turn, as indices into `NamedOutputs.outputs`.
        is_dense: Whether its output is just those side by side.
    """

    def __init__(self, named: NamedOutputs, outputs: Sequence[int], device: torch.device) -> None:
        tables = [named.outputs[index].table for index in outputs]
        self.tables, self.outputs, self._order = list(dict.fromkeys(tables)), list(outputs), np.array(outputs)
        self.names = frozenset(table.name for table in tables)
        shards = [LocalShard(table, 0, 0, table.rows, table.dim) for table in self.tables]
        self.lookup = make_lookup(ComputeKernel.QUANT, shards, Context(device))
        self._dims, self._widths = [t.dim for t in tables], [padded(t.dim, t.dtype) for t in tables]
        self._is_sequence, self._is_weighted, self._device = tables[0].is_sequence, tables[0].weighted, device
        self._is_mean = np.array([table.pooling is Pooling.MEAN for table in tables])
        self._has_means, self._columns = bool(self._is_mean.any()), starts_of(np.array(self._widths))
        self._locate = self.lookup.locate if isinstance(self.lookup, RawLookup) else None
        self._is_on_cpu = device.type == "cpu"
        self.is_dense = self._dims == self._widths and not self._is_sequence

    def run(self, batch: CheckedBatch) -> tuple[Tensor, list[int] | None]:
        """The kernel's output, and how many rows of it each feature has, unless each has all."""
        bags, heights = self._bags_on_cpu(batch) if self._is_on_cpu else self._bags(batch)
        output = self.lookup.forward(self._locate(bags, {}, ()) if self._locate else bags)
        if self._has_means:
            self._divide(output, bags.offsets)
        return output, heights

    def split(self, output: Tensor, heights: list[int] | None) -> Sequence[Tensor]:
        """A view for each of `outputs`."""
        if self._is_sequence:
            return [own[:, :dim] for own, dim in zip(output.split_with_sizes(heights or []), self._dims, strict=True)]
        views = output.split_with_sizes(self._widths, 1)
        if self.is_dense and heights is None:
            return views
        shapes = zip(views, heights or [len(output)] * len(views), self._dims, strict=True)
        return [view[:height, :dim] for view, height, dim in shapes]

    def _bags(self, batch: CheckedBatch) -> tuple[Bags, list[int] | None]:
        """Every feature gets as many bags as the fullest, and at least one."""
        order = batch.positions[self._order]
        ids, counts = gather_segments(batch.ids, batch.counts, order), batch.counts[order]
        if self._is_sequence:
            return Bags(ids, to_device(starts_of(counts), self._device), counts), counts.tolist()
        offsets, bags = offsets_of(gather_segments(batch.lengths, batch.bags, order)), batch.bags[order]
        if bags.min() == bags.max() > 0:
            return Bags(ids, offsets, counts, self._weights(batch)), None
        offsets = offsets.index_select(0, padding_index(bags, self._device))
        return Bags(ids, offsets, counts, self._weights(batch)), bags.tolist()

    def _bags_on_cpu(self, batch: CheckedBatch) -> tuple[Bags, list[int] | None]:
        """The same in one call, since for a small batch each call takes about as long as the kernel."""
        if self._is_sequence:
            return self._bags(batch)
        ids, offsets, counts, is_even = _gather(
            batch.ids.numpy(), batch.lengths.numpy(), batch.counts, batch.bags, batch.positions, self._order
        )
        heights = None if is_even else batch.bags[batch.positions[self._order]].tolist()
        return Bags(torch.from_numpy(ids), torch.from_numpy(offsets), counts, self._weights(batch)), heights

    def _weights(self, batch: CheckedBatch) -> Tensor | None:
        if not self._is_weighted or batch.weights is None:
            return None
        return gather_segments(batch.weights, batch.counts, batch.positions[self._order])

    def _divide(self, sums: Tensor, offsets: Tensor) -> None:
        """The kernel's own mean multiplies by a reciprocal, and so would differ from the trainer's in the last bit."""
        if sums.is_cpu:
            _divide(sums.numpy(), offsets.numpy(), self._columns, self._is_mean)
            return
        lengths = offsets.diff().view(len(self._widths), -1, 1).clamp_(min=1)
        for view, own, is_mean in zip(sums.split_with_sizes(self._widths, 1), lengths, self._is_mean, strict=True):
            if is_mean:
                view.div_(own)


def kernels_of(named: NamedOutputs, wanted: Iterable[int], device: torch.device) -> list[Kernel]:
    """Tables come in the order of the outputs that are `wanted` side by side."""
    by_table: dict[Table, list[int]] = {named.outputs[index].table: [] for index in wanted}
    for index, output in enumerate(named.outputs):
        by_table.setdefault(output.table, []).append(index)
    groups: dict[object, list[int]] = defaultdict(list)
    for table, outputs in by_table.items():
        groups[_kind_of(table)] += outputs
    return [Kernel(named, outputs, device) for outputs in groups.values()]


def _kind_of(table: Table) -> tuple[object, ...]:
    return table.module, table.dtype, table.weighted, table.ids, table.is_sequence and padded(table.dim, table.dtype)


@compiled
def _gather(
    ids: Ints, lengths: Ints, counts: Ints, bags: Ints, positions: Ints, outputs: Ints
) -> tuple[Ints, Ints, Ints, bool]:
    """The ids, offsets and counts of these outputs' features, and whether none needed empty bags."""
    order, id_ends, bag_ends = positions[outputs], np.cumsum(counts), np.cumsum(bags)
    height, own_counts = max(bags[order].max(), 1), counts[order]
    gathered, offsets, done = np.empty(own_counts.sum(), np.int64), np.empty(len(order) * height + 1, np.int64), 0
    offsets[0] = 0
    for place, feature in enumerate(order):
        source, target = ids[id_ends[feature] - counts[feature] : id_ends[feature]], gathered[done:]
        for index in range(len(source)):
            target[index] = source[index]
        own, ends = lengths[bag_ends[feature] - bags[feature] : bag_ends[feature]], offsets[place * height + 1 :]
        for bag in range(len(own)):
            done += own[bag]
            ends[bag] = done
        ends[len(own) : height] = done
    return gathered, offsets, own_counts, bags[order].min() == height


@compiled
def _divide(sums: np.ndarray, offsets: Ints, columns: Ints, is_mean: Flags) -> None:
    for bag in range(len(sums)):
        for feature in range(len(is_mean)):
            length = offsets[feature * len(sums) + bag + 1] - offsets[feature * len(sums) + bag]
            if is_mean[feature] and length > 1:
                own = sums[bag, columns[feature] : columns[feature + 1]]
                for index in range(len(own)):
                    own[index] /= np.float32(length)
