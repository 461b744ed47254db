"""Replaces the ids of compact outputs by their distinct ones, which are then looked up like any sequence."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from optplan.runtime.comm.deduplicate import Deduplicator
from optplan.runtime.comm.id_ranges import IdRanges
from optplan.runtime.comm.tensors import gather_segments, offsets_of, ranges, starts_of, to_device
from optplan.runtime.inputs.batch_checks import CheckedBatch
from optplan.runtime.routing.named_outputs import NamedOutputs

_BAG = 32  # the distinct ids are cut into bags of this length, since a GPU splits ids among holders bag by bag


class Compactor:
    """`outputs` are indices into `Routing.outputs`. Any sharding type and exchange serves them."""

    def __init__(self, routing: NamedOutputs, outputs: Sequence[int], device: torch.device) -> None:
        self._outputs = list(outputs)
        tables = [routing.outputs[index].table for index in outputs]
        self._deduplicator = Deduplicator([IdRanges.of((0, table.rows), table.is_raw) for table in tables], device)

    def run(self, batch: CheckedBatch) -> tuple[CheckedBatch, dict[int, Tensor]]:
        """A batch in which each of the outputs reads a new feature, and the place in that of each id that it had."""
        order = batch.positions[self._outputs]
        sizes = batch.counts[order]
        found, on_device, places = self._deduplicator.run(gather_segments(batch.ids, batch.counts, order), sizes)
        counts = on_device.cpu().numpy()
        starts, bags = starts_of(counts), counts // _BAG + 1
        inverses = [own.sub_(start) for own, start in zip(places.split(sizes.tolist()), starts.tolist(), strict=False)]
        lengths, positions = np.full(bags.sum(), _BAG), batch.positions.copy()
        lengths[bags.cumsum() - 1] = counts % _BAG
        positions[self._outputs] = len(batch.bags) + np.arange(len(order))
        compacted = batch._replace(
            ids=torch.cat([batch.ids, found[: starts[-1]]]),
            lengths=torch.cat([batch.lengths, to_device(lengths, found.device)]),
            weights=None if batch.weights is None else torch.nn.functional.pad(batch.weights, (0, int(starts[-1]))),
            bags=np.append(batch.bags, bags),
            counts=np.append(batch.counts, counts),
            positions=positions,
        )
        # Autograd counts the changes to views of one tensor together, and callers may change theirs.
        return compacted, {index: inverse.data for index, inverse in zip(self._outputs, inverses, strict=True)}


def expansions_of(batch: CheckedBatch, routing: NamedOutputs) -> dict[int, Tensor]:
    """For each output whose bags came de-duplicated, the row of it that each sample or id gets."""
    expansions = dict(batch.inverse_indices)
    for index, bags in batch.inverse_indices.items():
        if routing.outputs[index].table.is_sequence:
            lengths = gather_segments(batch.lengths, batch.bags, batch.positions[[index]])
            chosen = lengths.index_select(0, bags)
            expansions[index] = ranges(offsets_of(lengths).index_select(0, bags), chosen, int(chosen.sum()))
    return expansions
