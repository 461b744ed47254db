"""Talking to the other ranks."""

import atexit
import copy
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from optplan.models.common.errors import OptplanError
from optplan.runtime.comm import threads
from optplan.runtime.comm.waiting import deprioritize_gloo_threads, finish

T = TypeVar("T")
Guard = Callable[[], AbstractContextManager[None]]
"""`Ranks.together`, or `nullcontext` for work that is not worth an exchange."""

# Destroying a communicator is a collective, so all ranks must do it in one order: that in which they made them.
_ISOLATED: "weakref.WeakKeyDictionary[Ranks, None]" = weakref.WeakKeyDictionary()


class Ranks:
    """A process group, the default one, or this process alone if there is neither."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self.group = group if group is not None or not dist.is_initialized() else dist.group.WORLD
        self.rank = 0 if self.group is None else dist.get_rank(self.group)
        self.size = 1 if self.group is None else dist.get_world_size(self.group)
        self._backends = "" if self.group is None else dist.get_backend_config(self.group)
        if self.size > 1 and "gloo" in self._backends:
            deprioritize_gloo_threads()

    def isolate(self, name: str, device: torch.device) -> None:
        """Moves, once, to a process group of its own, whose collectives need no order with those of other threads.

        `name` is the same on all ranks, and new to the group. `dist.new_group` would not do: it needs the ranks outside
        this group too, or else that all members have made equally many groups.
        """
        if self.group is not None and self.size > 1 and self not in _ISOLATED:
            self._move_to_own_group(name, device)

    def some(self, members: range, name: str, device: torch.device) -> "Ranks":
        """Some of these ranks, this one among them, in a group like that of `isolate`. Only they need to call it."""
        some = copy.copy(self)
        some.rank, some.size = members.index(self.rank), len(members)
        if some.size == 1:
            some.group = None
        else:
            some._move_to_own_group(f"{name}-{members.start}", device)
        return some

    def close(self) -> None:
        """Shuts down the group that `isolate` or `some` made."""
        if self.group is not None and self in _ISOLATED:
            self.group.shutdown()
            self.group = None  # gloo's threads end with the last reference

    def abort(self) -> None:
        """Breaks the group's connections, so that whatever waits in it raises, here and on the other ranks."""
        if (group := self.group) is None or self.size == 1:
            return
        with suppress(RuntimeError):
            if self.reaches("cuda"):
                group.abort()
            else:  # gloo has no such call, but closes all connections when a wait runs out
                group.recv([torch.empty(1)], (self.rank + 1) % self.size, 0).wait(timedelta(milliseconds=1))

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
        return not self.largest(torch.full([1], not value, dtype=torch.uint8, device=device)).item()

    def largest(self, values: Tensor) -> Tensor:
        """The largest over the ranks of each of a few values, which it may overwrite."""
        if self.size > 1 and values.is_cpu:  # gloo's ring would take two rounds for each rank
            return self.joined(values, [len(values)] * self.size).view(self.size, -1).amax(0)
        if self.size > 1:
            dist.all_reduce(values, dist.ReduceOp.MAX, self.group)
        return values

    def joined(self, values: Tensor, sizes: list[int]) -> Tensor:
        """Every rank's flat tensor in turn, on every rank. gloo's all-gather takes only tensors of one size."""
        incoming = values.new_empty(sum(sizes))
        self.all_to_all(incoming, values.repeat(self.size), sizes, [len(values)] * self.size)
        return incoming

    def all_to_all(self, incoming: Tensor, outgoing: Tensor, received: list[int], sent: list[int]) -> None:
        """Exchanges flat tensors, which hold this many values from and for each rank in turn."""
        finish(self.start_all_to_all(incoming, outgoing, received, sent), incoming)

    def start_all_to_all(self, incoming: Tensor, outgoing: Tensor, received: list[int], sent: list[int]) -> dist.Work:
        return dist.all_to_all_single(incoming, outgoing, received, sent, self.group, async_op=True)

    def broadcast(self, tensor: Tensor, source: int) -> None:
        if self.size > 1:
            dist.broadcast(tensor, group=self.group, group_src=source)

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

    def _move_to_own_group(self, name: str, device: torch.device) -> None:
        self.group = _group_like(self.group, name, self.rank, self.size, device.type)
        self._backends = "cpu:gloo" if device.type == "cpu" else "cuda:nccl"
        _ISOLATED[self] = None
        deprioritize_gloo_threads()


@atexit.register
def _close_isolated() -> None:
    """`destroy_process_group` does not know these groups, and a gloo thread that outlives Python aborts the process."""
    is_failing = hasattr(sys, "last_value") or threads.are_running()
    for ranks in list(_ISOLATED) if is_failing else ():
        ranks.abort()  # the others may be anywhere, and a thread of this rank may be waiting for them
    threads.wait_for_all()
    for ranks in list(_ISOLATED):
        ranks.close()


def _group_like(group: Any, name: str, rank: int, size: int, device_type: str) -> dist.ProcessGroup:
    store, device = dist.PrefixStore(name, group.get_group_store()), torch.device(device_type)
    make: Any = dist.ProcessGroupGloo if device_type == "cpu" else dist.ProcessGroupNCCL
    kind = dist.ProcessGroup.BackendType.GLOO if device_type == "cpu" else dist.ProcessGroup.BackendType.NCCL
    made = dist.ProcessGroup(store, rank, size)
    made._set_default_backend(kind)
    timeout = group._get_backend(device).options._timeout
    made._register_backend(device, kind, make(store, rank, size, timeout=timeout))
    return made


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
