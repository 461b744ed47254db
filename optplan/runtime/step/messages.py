"""The messages of vectors and gradients, and the types in which they travel."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from optplan.models.common.arrays import Ints
from optplan.models.common.enums import Wire
from optplan.runtime.comm.buffers import Buffers, release
from optplan.runtime.comm.ranks import Ranks
from optplan.runtime.comm.runs import Places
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

    @property
    def is_narrow(self) -> bool:
        return self.wire in (Wire.BF16, Wire.FP16)

    @cached_property
    def halves(self) -> ScaledHalves:
        return ScaledHalves(self.places, self.rows, self.widths, self._first_routes)


def exchange(
    outgoing: Tensor,
    sent: Messages,
    received: Messages,
    ranks: Ranks,
    buffers: Buffers,
    destination: Callable[[], Tensor] | None = None,
) -> Tensor:
    """An all-to-all, by which every vector and gradient leaves a rank. It returns what came in.

    It releases `outgoing` as soon as it can, and takes each buffer, also the `destination`, as late as it can.
    """
    take = destination or (lambda: buffers.take([received.total]))
    if not sent.is_narrow:
        ranks.all_to_all(incoming := take(), outgoing, received.sizes, sent.sizes)
        release(outgoing)
        return incoming
    is_scaled = sent.wire is Wire.FP16
    to_send, to_receive = (each.halves if is_scaled else each for each in (sent, received))
    leaving = buffers.take([to_send.total], torch.float16 if is_scaled else torch.bfloat16)
    if is_scaled:
        sent.halves.encode(outgoing, leaving)
    else:
        leaving.copy_(outgoing)
    release(outgoing)
    arriving = buffers.take([to_receive.total], leaving.dtype)
    ranks.all_to_all(arriving, leaving, to_receive.sizes, to_send.sizes)
    release(leaving)
    if is_scaled:
        received.halves.decode(arriving, incoming := take())
    else:
        incoming = take().copy_(arriving)
    release(arriving)
    return incoming
