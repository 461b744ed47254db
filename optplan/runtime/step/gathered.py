"""Gives every rank all ranks' batches of its data-parallel tables, where those are far smaller than the gradients.

Each rank then adds up the same gradient by itself, and needs no all-reduce. A planner's own replicas are too small for
that, but those that a constraint or a kept layout asks for often are not.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from optplan.models.inputs.job import Job, table_bags, table_ids
from optplan.runtime.comm.ranks import Ranks
from optplan.runtime.lookups.base import Bags
from optplan.runtime.lookups.dense import DenseLookup
from optplan.runtime.lookups.gradients import BagGradients

_COPIES = 3  # of all batches are held at once, in the memory that a plan keeps for what an all-reduce receives
_FIELDS = 4


def is_worth_gathering(own: Sequence[BagGradients], job: Job) -> bool:
    """It goes by the declared batch, so all ranks agree. A GPU would stall for the sizes, and a network is modelled."""
    topology = job.replica
    if not 1 < topology.world_size == topology.ranks_per_pod:
        return False
    if not own or not all(isinstance(each.lookup, DenseLookup) and each.values.is_cpu for each in own):
        return False
    values = sum(
        shard.padded_width * (table_ids if shard.table.is_sequence else table_bags)(shard.table, job.batch_size)
        for each in own
        for shard in each.lookup.shards
    )
    return _fits(values * topology.world_size, own)


def gather_batches(own: Sequence[BagGradients], ranks: Ranks) -> list[BagGradients] | None:
    """All ranks' batches of each lookup as one, in the order of the ranks, or `None` if they prove too large."""
    fields = [field for each in own for field in _fields(each)]
    header = torch.tensor([*map(len, fields), *(count for each in own for count in each.bags.counts.tolist())])
    headers = ranks.joined(header, [len(header)] * ranks.size).view(ranks.size, -1)
    sizes, counts = headers[:, : len(fields)], headers[:, len(fields) :]
    if not _fits(int(sizes.sum()), own):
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


def _fits(values: float, own: Sequence[BagGradients]) -> bool:
    return _COPIES * values <= sum(shard.rows * shard.padded_width for each in own for shard in each.lookup.shards)


def _fields(gradients: BagGradients) -> list[Tensor]:
    ids, offsets, _, weights = gradients.bags
    floats = torch.empty(0, dtype=torch.float32) if weights is None else weights, gradients.values.flatten()
    return [ids.int(), offsets.int(), *(each.view(torch.int32) for each in floats)]


def _from_fields(own: BagGradients, fields: Sequence[Tensor], counts: Tensor) -> BagGradients:
    ids, offsets, weights, values = fields
    bags = Bags(ids, offsets, counts.numpy(), None if own.bags.weights is None else weights.view(torch.float32))
    return replace(own, bags=bags, values=values.view(torch.float32).view(-1, own.values.shape[1]))
