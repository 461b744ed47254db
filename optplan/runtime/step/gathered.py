"""Gives every rank all ranks' batches of its data-parallel tables, where those are far smaller than the gradients.

Each rank then adds up the same gradient by itself, and needs no all-reduce. A planner's own replicas are too small for
that, but those that a constraint or a kept layout asks for often are not.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from optplan.models.costs.dense_gradients import GATHERED_COPIES, batch_values
from optplan.models.inputs.job import Job
from optplan.runtime.comm.ranks import Ranks
from optplan.runtime.lookups.base import Bags
from optplan.runtime.lookups.dense import DenseLookup
from optplan.runtime.lookups.gradients import BagGradients

_FIELDS = 4


def room_to_gather(own: Sequence[BagGradients], job: Job, share: float) -> float:
    """The values that all ranks' batches may have, or zero if the declared ones have more. So all ranks agree.

    `share` is the job's `gathering_share`.
    """
    if not share or not all(isinstance(each.lookup, DenseLookup) and each.values.is_cpu for each in own):
        return 0.0
    tables = [shard.table for each in own for shard in each.lookup.shards]
    room = share * sum(table.rows * table.dim for table in tables) / GATHERED_COPIES
    return room * (job.replica.world_size * sum(batch_values(table, job.batch_size) for table in tables) <= room)


def gather_batches(own: Sequence[BagGradients], ranks: Ranks, room: float) -> list[BagGradients] | None:
    """All ranks' batches of each lookup as one, in the order of the ranks, or `None` if they prove too large."""
    fields = [field for each in own for field in _fields(each)]
    header = torch.tensor([*map(len, fields), *(count for each in own for count in each.bags.counts.tolist())])
    headers = ranks.joined(header, [len(header)] * ranks.size).view(ranks.size, -1)
    sizes, counts = headers[:, : len(fields)], headers[:, len(fields) :]
    if int(sizes.sum()) > room:
        return None
    arrived = ranks.joined(torch.cat(fields), sizes.sum(1).tolist()).split_with_sizes(sizes.flatten().tolist())
    by_lookup = counts.split_with_sizes([len(each.bags.counts) for each in own], 1)
    return [
        BagGradients.joined(
            [
                _from_fields(each, arrived[rank * len(fields) + place * _FIELDS :][:_FIELDS], by_lookup[place][rank])
                for rank in range(ranks.size)
            ]
        )
        for place, each in enumerate(own)
    ]


def _fields(gradients: BagGradients) -> list[Tensor]:
    ids, offsets, _, weights = gradients.bags
    floats = torch.empty(0, dtype=torch.float32) if weights is None else weights, gradients.values.flatten()
    return [ids.int(), offsets.int(), *(each.view(torch.int32) for each in floats)]


def _from_fields(own: BagGradients, fields: Sequence[Tensor], counts: Tensor) -> BagGradients:
    ids, offsets, weights, values = fields
    bags = Bags(ids, offsets, counts.numpy(), None if own.bags.weights is None else weights.view(torch.float32))
    return replace(own, bags=bags, values=values.view(torch.float32).view(-1, own.values.shape[1]))
