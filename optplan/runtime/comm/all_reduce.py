"""Sums a tensor over the ranks, in a way that loads every link between hosts alike."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from optplan.models.common.arrays import Ints
from optplan.models.common.enums import Device
from optplan.models.costs.memory import BLOCK_BYTES
from optplan.models.costs.wire import FP32_BYTES
from optplan.runtime.comm.buffers import Buffers
from optplan.runtime.comm.ranks import Ranks
from optplan.runtime.comm.timer import Task
from optplan.runtime.comm.waiting import finish

_BLOCK_VALUES = BLOCK_BYTES[Device.CPU] // FP32_BYTES
_LARGEST_SWAP = 2**17  # values; between two ranks gloo's ring takes more rounds, but adds pieces while they are cached


def all_reduce(tensor: Tensor, ranks: Ranks, ranks_per_pod: int, buffers: Buffers) -> Task:
    """Sums a flat tensor in place. NCCL knows the hosts, but gloo's ring would send all through one rank of each."""
    first = ranks.rank - ranks.rank % ranks_per_pod
    pod, across = range(first, first + ranks_per_pod), range(ranks.rank - first, ranks.size, ranks_per_pod)
    levels = [peers for peers in (pod, across) if len(peers) > 1]
    if tensor.is_cpu and (len(levels) == 2 or (ranks.size == 2 and len(tensor) <= _LARGEST_SWAP)):
        scratch = buffers.take([min(len(tensor), _BLOCK_VALUES) + ranks.size])
        for block in tensor.split(_BLOCK_VALUES):
            yield from _sum_among(levels, block, ranks, scratch)
    elif levels:
        work = dist.all_reduce(tensor, group=ranks.group, async_op=True)
        yield
        finish(work, tensor)


def _sum_among(levels: Sequence[range], tensor: Tensor, ranks: Ranks, scratch: Tensor) -> Task:
    """Each peer of the first level sums a slice, has it summed over the other levels, and gives it to the others.

    All levels receive into `scratch`, which is longer than the tensor by a value for each rank.
    """
    peers, *others = levels

    def exchange(incoming: Tensor, outgoing: Tensor, received: Ints, sent: Ints) -> Task:
        sizes = np.zeros((2, ranks.size), np.int64)
        sizes[:, peers] = received, sent
        work = ranks.start_all_to_all(incoming.view(-1), outgoing.view(-1), *sizes.tolist())
        yield
        finish(work, incoming)

    if len(peers) == 2 and not others:  # one swap moves as many bytes, in half the rounds
        theirs, whole = scratch[: len(tensor)], len(tensor) * (np.array(peers) != ranks.rank)
        yield from exchange(theirs, tensor, whole, whole)
        tensor.add_(theirs)
        return
    slices = np.diff(np.arange(len(peers) + 1) * len(tensor) // len(peers))
    total = tensor.split_with_sizes(slices.tolist())[peers.index(ranks.rank)]
    own, copies = np.full(len(peers), len(total)), scratch[: len(peers) * len(total)].view(len(peers), len(total))
    yield from exchange(copies, tensor, own, slices)
    torch.sum(copies, 0, out=total)
    if others:
        yield from _sum_among(others, total, ranks, scratch)
    yield from exchange(tensor, copies.copy_(total), slices, own)
