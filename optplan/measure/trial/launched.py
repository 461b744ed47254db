"""Runs functions on the ranks that a launcher started, and outlives their failures.

A rank that runs out of memory leaves the others waiting in a collective, and NCCL cannot recover from that. So each
launched process only watches a worker of its own. After any failure all workers are replaced, as a new generation. The
launched processes talk through the launcher's store alone, and hold nothing on a GPU.
"""

import os
import pickle
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import timedelta
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, Self, TypeVar

import torch.distributed as dist

from optplan.models.common.enums import Device
from optplan.models.common.errors import InvalidInput, OptplanError
from optplan.models.common.limits import MAX_RANKS
from optplan.models.common.validation import whole_number
from optplan.runtime.comm.ranks import Ranks
from optplan.runtime.workers import Worker, death_of, join_group, wait_for_parent

T = TypeVar("T")

_POLL_SECONDS = 0.25
_FAREWELL_SECONDS = 10
_RENDEZVOUS = timedelta(minutes=30)


class LaunchedRanks:
    """Like `LocalRanks`, for rank 0. Every other rank calls `follow`. Use it in a `with` block.

    Args:
        init_method: Where the ranks meet, as for `init_process_group`.
    """

    def __init__(self, init_method: str, rank: int, world_size: int) -> None:
        self.rank, self.world_size = rank, world_size
        try:
            store: Any = next(dist.rendezvous(init_method, rank, world_size, timeout=_RENDEZVOUS))[0]
        except (ValueError, RuntimeError) as error:
            raise InvalidInput(f"the ranks cannot meet; set MASTER_ADDR and MASTER_PORT: {error}") from None
        if init_method.startswith("file:"):
            self._connect: Callable[[], dist.Store] = partial(dist.FileStore, store.path, -1)
        else:
            self._connect = partial(dist.TCPStore, store.host, store.port, timeout=_RENDEZVOUS)
        self._prefix = f"optplan-trial-{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"  # torchrun keeps its store
        self._store, self._generation = dist.PrefixStore(self._prefix, store), 0
        self._worker: Worker | None = None

    def run(self, function: Callable[..., T], *args: Any, device: Device, timeout: float) -> list[T]:
        """Calls a function on every rank, and returns rank 0's result. A failure on any rank raises `OptplanError`."""
        if self._worker is None:
            self._store.set(self._key("start"), device)
        worker = self._worker or self._start()
        connection, deadline = worker.connection, time.monotonic() + timeout
        with suppress(EOFError, ConnectionError):
            connection.send_bytes(pickle.dumps((function, args)))
            while time.monotonic() < deadline and not (self._has("died") or self._has("error")):
                if connection.poll(_POLL_SECONDS):
                    return [pickle.loads(connection.recv_bytes())]
        time.sleep(2 * _POLL_SECONDS)  # a death is the cause of the others' errors, but may be noticed after them
        if not worker.process.is_alive():
            self._report_death()
        causes = [self._store.get(self._key(kind)).decode() for kind in ("died", "error") if self._has(kind)]
        self._store.set(self._key("stop"), "")
        self._stop()
        raise OptplanError(causes[0] if causes else f"the ranks did not finish in {timeout:g} s")

    def follow(self) -> None:
        """Keeps a worker for each generation, until rank 0 is done."""
        while not self._store.check(["end"]):
            if self._worker is None:
                if self._has("start"):
                    self._start()
            elif self._has("stop"):
                self._stop()
            elif not self._worker.process.is_alive():
                self._report_death()
            time.sleep(_POLL_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()
        with suppress(dist.DistError):  # Ctrl-C may have ended the store's server
            self._store.add("left", 1)
            if self.rank == 0:  # it may be that server, so it leaves last
                self._store.set("end", "")
                deadline = time.monotonic() + _FAREWELL_SECONDS
                while self._store.add("left", 0) < self.world_size and time.monotonic() < deadline:
                    time.sleep(_POLL_SECONDS)

    def _key(self, name: str) -> str:
        return f"{self._generation}/{name}"

    def _has(self, name: str) -> bool:
        return self._store.check([self._key(name)])

    def _report_death(self) -> None:
        self._store.compare_set(self._key("died"), "", death_of(self.rank))

    def _start(self) -> Worker:
        device, prefix = Device(self._store.get(self._key("start")).decode()), f"{self._prefix}/{self._generation}"
        gpu = int(os.environ.get("LOCAL_RANK", self.rank))
        self._worker = Worker(_work, self._connect, prefix, self.rank, self.world_size, device, gpu)
        return self._worker

    def _stop(self) -> None:
        if self._worker is not None:
            self._worker.stop()
            self._worker, self._generation = None, self._generation + 1


def launched_ranks() -> AbstractContextManager[LaunchedRanks | None]:
    """Joins the ranks that the environment describes, if it describes any."""
    if not {"RANK", "WORLD_SIZE"} <= os.environ.keys():
        return nullcontext()
    size = _from_environment("WORLD_SIZE", 1, MAX_RANKS)
    return LaunchedRanks(os.environ.get("INIT_METHOD", "env://"), _from_environment("RANK", 0, size - 1), size)


def _from_environment(name: str, low: int, high: int) -> int:
    text = os.environ[name]
    return whole_number(name, int(text) if text.strip().isdecimal() else text, low, high)


def _work(
    connection: Connection,
    connect: Callable[[], dist.Store],
    prefix: str,
    rank: int,
    size: int,
    device: Device,
    gpu: int,
) -> None:
    store = dist.PrefixStore(prefix, connect())
    try:
        join_group(device, gpu, store=store, rank=rank, world_size=size)
        ranks = Ranks()
        while True:
            function, args = pickle.loads(ranks.share(connection.recv_bytes() if rank == 0 else None))
            result = function(*args)
            ranks.barrier()
            if rank == 0:
                connection.send_bytes(pickle.dumps(result))
    except Exception as error:
        store.compare_set("error", "", f"rank {rank}: {describe_error(error)}")
        wait_for_parent()  # to exit would look like a death


def describe_error(error: Exception) -> str:
    """The first line of an error, after its type unless it is one of ours."""
    line = str(error).strip().partition("\n")[0]
    return line if isinstance(error, OptplanError) else f"{type(error).__name__}: {line}"
