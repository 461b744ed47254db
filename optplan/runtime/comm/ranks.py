"""Talking to the other ranks."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import IntEnum
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from optplan.models.common.errors import OptplanError
from optplan.runtime.comm.buffers import Buffers

T = TypeVar("T")


class Channel(IntEnum):
    """Tags that keep gloo's messages apart, since the prefetch thread sends ids while a step sends vectors."""

    IDS = 0x0B71
    VECTORS = 0x0B72
    STATE = 0x0B73
    VOTES = 0x0B74
    SUMS = 0x0B75


class Ranks:
    """A process group, the default one, or this process alone if there is neither."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self.group = group if group is not None or not dist.is_initialized() else dist.group.WORLD
        self.rank = 0 if self.group is None else dist.get_rank(self.group)
        self.size = 1 if self.group is None else dist.get_world_size(self.group)
        self._backends = "" if self.group is None else dist.get_backend_config(self.group)
        if self.size > 1 and "gloo" in self._backends:
            deprioritize_gloo_threads()

    def reaches(self, device_type: str) -> bool:
        """Whether the group can send this device's tensors from one rank to another."""
        return self.size == 1 or ("cuda:nccl" if device_type == "cuda" else f"{device_type}:") in self._backends

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def share(self, value: Any) -> Any:
        """Rank 0's value, on every rank."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, group=self.group, group_src=0)
        return values[0]

    def all(self, value: bool) -> bool:
        """Whether the value is true on every rank, in a single exchange."""
        if self.size == 1:
            return value
        device = "cpu" if self.reaches("cpu") else "cuda"
        values = torch.full([self.size, 1], value, dtype=torch.uint8, device=device)
        exchange = Exchange(self, Channel.VOTES)
        for peer in range(self.size):
            if peer != self.rank:
                exchange.receive(peer, values[peer])
                exchange.send(peer, values[self.rank])
        exchange.run()
        return bool(values.all())

    def broadcast(self, tensor: Tensor, source: int) -> None:
        if self.size > 1:
            dist.broadcast(tensor, group=self.group, group_src=source)

    def sum(self, tensor: Tensor, buffers: Buffers) -> Iterator[None]:
        """An all-reduce in place, which yields once it has started."""
        if self.size == 2 and tensor.is_cpu:  # one swap moves as many bytes as gloo's ring, in fewer rounds
            theirs, exchange = buffers.take(tensor.shape), Exchange(self, Channel.SUMS)
            exchange.receive(1 - self.rank, theirs)
            exchange.send(1 - self.rank, tensor)
            exchange.start()
            yield
            exchange.wait()
            tensor.add_(theirs)
        elif self.size > 1:
            work = dist.all_reduce(tensor, group=self.group, async_op=True)
            yield
            work.wait()

    def barrier(self) -> None:
        if self.size > 1:
            dist.barrier(self.group)

    def first_error(self, error: Exception | None) -> Exception | None:
        """This rank's error, or else one like that of the first rank that has any."""
        if self.all(error is None):
            return None
        kind = type(error) if isinstance(error, OptplanError) else OptplanError
        text = str(error) if isinstance(error, OptplanError) else f"{type(error).__name__}: {error}"
        reports = self.gather(None if error is None else (kind, text))
        others = (report[0](f"rank {rank}: {report[1]}") for rank, report in enumerate(reports) if report)
        return error or next(others, None)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Makes the local work within fail on every rank if it fails on one, so that none is left waiting."""
        try:
            yield
        except Exception as error:
            self.first_error(error)
            raise
        if elsewhere := self.first_error(None):
            raise elsewhere


class Exchange:
    """One all-to-all, as a batch of sends and receives. Messages between two ranks are matched in order.

    Unlike `all_to_all_single`, it needs no buffer that joins the messages, and copies nothing from a rank to itself.
    """

    def __init__(self, ranks: Ranks, channel: Channel) -> None:
        self._group, self._tag = ranks.group, int(channel)
        self._receives: list[dist.P2POp] = []
        self._sends: list[dist.P2POp] = []
        self._pending: list[dist.Work] = []

    def send(self, peer: int, message: Tensor) -> None:
        if message.numel():
            self._sends.append(dist.P2POp(dist.isend, message, group=self._group, tag=self._tag, group_peer=peer))

    def receive(self, peer: int, into: Tensor) -> None:
        if into.numel():
            self._receives.append(dist.P2POp(dist.irecv, into, group=self._group, tag=self._tag, group_peer=peer))

    def start(self) -> None:
        if self._receives or self._sends:
            self._pending = dist.batch_isend_irecv(self._receives + self._sends)

    def wait(self) -> None:
        for work in self._pending:
            work.wait()

    def run(self) -> None:
        self.start()
        self.wait()


def deprioritize_gloo_threads() -> None:
    """Stops gloo's socket threads from preempting others when they wake.

    Such a thread spins while another holds a connection's lock. With no core to spare, it takes the core of that very
    thread, and a message waits for a whole time slice: milliseconds, where it needs a tenth of one.
    """
    if sys.platform == "linux":
        for thread in Path("/proc/self/task").glob("[0-9]*"):
            with suppress(OSError):  # the thread has ended, or a sandbox forbids this
                is_gloo = (thread / "comm").read_bytes().strip() == b"gloo_tcp_loop"
                if is_gloo and os.sched_getscheduler(int(thread.name)) == os.SCHED_OTHER:
                    os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
