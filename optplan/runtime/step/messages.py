"""The messages of vectors and gradients, and the types in which they travel."""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from optplan.models.common.arrays import Ints
from optplan.models.common.enums import Wire
from optplan.runtime.comm.buffers import Buffers
from optplan.runtime.comm.matrix_copy import Places
from optplan.runtime.comm.ranks import Ranks
from optplan.runtime.comm.scaled_halves import ScaledHalves
from optplan.runtime.comm.tensors import starts_of
from optplan.runtime.routing.routing import Routing
from optplan.runtime.routing.vector_routes import Routes


class Messages:
    """An FP32 buffer with one message for each rank in turn, of these `sizes`. It has a matrix for each route.

    Neighbours of one height lie side by side, as a TBE makes them.
    """

    def __init__(self, routes: Routes, peers: Ints, rows: Ints, routing: Routing) -> None:
        widths, is_first = routing.tbe_features.padded_width[routes.feature], np.ones(len(rows), bool)
        is_first[1:] = (np.diff([peers, routes.consumer, rows]) != 0).any(0)
        firsts, run = np.append(np.flatnonzero(is_first), len(rows)), is_first.cumsum() - 1
        columns, starts = starts_of(widths), starts_of(rows * widths)
        self.places = Places((starts - columns)[firsts][run] + columns[:-1], np.diff(columns[firsts])[run])
        self.rows, self.widths, self.total, self.wire = rows, widths, int(starts[-1]), routing.plan.job.wire
        self._first_routes = peers.searchsorted(np.arange(routing.world_size + 1))
        self.sizes: list[int] = np.diff(starts[self._first_routes]).tolist()

    @cached_property
    def halves(self) -> ScaledHalves:
        return ScaledHalves(self.places, self.rows, self.widths, self._first_routes)


def exchange(
    incoming: Tensor, received: Messages, outgoing: Tensor, sent: Messages, ranks: Ranks, buffers: Buffers
) -> Callable[[], object]:
    """Starts an all-to-all, and returns a function that finishes it. Every vector and gradient leaves a rank here."""
    if sent.wire is Wire.BF16:
        arriving, leaving = (buffers.take([each.total], torch.bfloat16) for each in (received, sent))
        work = ranks.all_to_all(arriving, leaving.copy_(outgoing), received.sizes, sent.sizes)
        return partial(_after, work, incoming.copy_, arriving)
    if sent.wire is Wire.FP16:
        arriving, leaving = (buffers.take([each.halves.total], torch.float16) for each in (received, sent))
        sent.halves.encode(outgoing, leaving)
        work = ranks.all_to_all(arriving, leaving, received.halves.sizes, sent.halves.sizes)
        return partial(_after, work, received.halves.decode, arriving, incoming)
    return ranks.all_to_all(incoming, outgoing, received.sizes, sent.sizes).wait


def _after(work: dist.Work, widen: Callable[..., object], *tensors: Tensor) -> None:
    work.wait()
    widen(*tensors)
