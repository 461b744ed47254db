"""Finds the distinct rows that a batch needs of the tables whose holders send rows."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from optplan.models.common.arrays import Ints
from optplan.runtime.comm.deduplicate import Deduplicator
from optplan.runtime.comm.tensors import gather_segments, offsets_of, reduce_segments, remembering_upload, starts_of
from optplan.runtime.inputs.batch_checks import CheckedBatch
from optplan.runtime.inputs.bucketize import Buckets
from optplan.runtime.lookups.base import Bags
from optplan.runtime.routing.routing import Routing


class Requested(NamedTuple):
    """What a rank asked for.

    Attributes:
        rows: The height of each stack.
        first_rows: For each table and holder, where its rows will arrive in their stack.
        bags: For each stack, the bags of its outputs in turn, whose ids are rows of that stack.
    """

    rows: Ints
    first_rows: Ints
    bags: list[Bags]


NOTHING = Requested(np.empty(0, np.int64), np.empty(0, np.int64), [])


class RowRequests:
    """Each holder of a table is asked once for each distinct id, whichever of the table's features have it."""

    def __init__(self, routing: Routing, device: torch.device) -> None:
        self._stacks = routing.stacks
        self._outputs = [np.array(stack.outputs) for stack in self._stacks]
        tables = [name for stack in self._stacks for name in stack.row_bounds]
        self._features_per_table = np.array([len(routing.plan.job.table(name).feature_names) for name in tables])
        self._holders = np.array([sum(len(each) - 1 for each in stack.row_bounds.values()) for stack in self._stacks])
        ranges = [routing.id_ranges(*table) for stack in self._stacks for table in stack.row_bounds.items()]
        self._deduplicator = Deduplicator(ranges, device)
        self._upload = remembering_upload(device)

    def split(self, batch: CheckedBatch) -> tuple[Buckets, Tensor]:
        """The ids for each table and holder, and the place of each given id among them.

        On a GPU, more ids follow than are counted.
        """
        order = batch.positions[np.concatenate(self._outputs)]
        sizes = reduce_segments(np.add, batch.counts[order], self._features_per_table)
        ids, counts, places = self._deduplicator.run(
            gather_segments(batch.ids, batch.counts, order, self._upload), sizes
        )
        return Buckets(ids[:0], ids, None, np.zeros(len(counts), np.int64), counts, None), places

    def requested(self, batch: CheckedBatch, places: Tensor, counts: Ints) -> Requested:
        """`places` are those that `split` gave, and `counts` are its counts on the host."""
        firsts = starts_of(counts)
        starts, bags, done = firsts[starts_of(self._holders)], [], 0
        for stack, outputs, start in zip(self._stacks, self._outputs, starts.tolist(), strict=False):
            order = batch.positions[outputs]
            ids = places.narrow(0, done, int(batch.counts[order].sum())).sub_(start)
            if stack.is_sequence:
                offsets = torch.arange(len(ids) + 1, device=ids.device)
            else:
                offsets = offsets_of(gather_segments(batch.lengths, batch.bags, order, self._upload))
            weights = None
            if stack.weighted and batch.weights is not None:
                weights = gather_segments(
                    batch.weights, batch.counts, order, self._upload
                ).clone()  # the caller's may change
            bags.append(Bags(ids, offsets, batch.counts[order], weights))
            done += len(ids)
        return Requested(np.diff(starts), firsts[:-1] - starts[:-1].repeat(self._holders), bags)
