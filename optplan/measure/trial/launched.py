"""Runs functions on the ranks that a launcher started, and outlives their failures.

A rank that runs out of memory leaves the others waiting in a collective, and NCCL cannot recover from that. So each
launched process only watches a worker of its own. After any failure all workers are replaced, as a new generation. The
launched processes talk through the launcher's store alone, and hold nothing on a GPU.
"""

import multiprocessing
import os
import pickle
import signal
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import timedelta
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist

from optplan.models.common.enums import Device
from optplan.models.common.errors import InvalidInput, OptplanError
from optplan.models.common.limits import MAX_RANKS
from optplan.models.common.validation import whole_number
from optplan.runtime.comm.ranks import Ranks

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
        self._worker: tuple[multiprocessing.process.BaseProcess, Connection] | None = None

    def run(self, function: Callable[..., T], *args: Any, device: Device, timeout: float) -> list[T]:
        """Calls a function on every rank, and returns rank 0's result. A failure on any rank raises `OptplanError`."""
        if self._worker is None:
            self._store.set(self._key("start"), device)
        process, connection = self._worker or self._start()
        deadline = time.monotonic() + timeout
        with suppress(EOFError, ConnectionError):
            connection.send_bytes(pickle.dumps((function, args)))
            while time.monotonic() < deadline and not (self._has("died") or self._has("error")):
                if connection.poll(_POLL_SECONDS):
                    return [pickle.loads(connection.recv_bytes())]
        time.sleep(2 * _POLL_SECONDS)  # a death is the cause of the others' errors, but may be noticed after them
        if not process.is_alive():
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
            elif not self._worker[0].is_alive():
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
        self._store.compare_set(self._key("died"), "", f"rank {self.rank} died; it may have run out of memory")

    def _start(self) -> tuple[multiprocessing.process.BaseProcess, Connection]:
        context, device = multiprocessing.get_context("spawn"), Device(self._store.get(self._key("start")).decode())
        ours, theirs = context.Pipe()
        args = theirs, self._connect, f"{self._prefix}/{self._generation}", self.rank, self.world_size, device
        process = context.Process(target=_work, args=args, daemon=True)
        process.start()
        theirs.close()
        self._worker = process, ours
        return self._worker

    def _stop(self) -> None:
        if self._worker is not None:
            process, connection = self._worker
            process.kill()
            process.join()
            connection.close()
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
    connection: Connection, connect: Callable[[], dist.Store], prefix: str, rank: int, world_size: int, device: Device
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears Ctrl-C too, and stops its worker
    (orphaned := threading.Thread(target=_exit_with_parent)).start()
    store = dist.PrefixStore(prefix, connect())
    try:
        if device is Device.CUDA:
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", rank % torch.cuda.device_count())))
        backend = "nccl" if device is Device.CUDA else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=world_size)
        ranks = Ranks()
        while True:
            function, args = pickle.loads(ranks.share(connection.recv_bytes() if rank == 0 else None))
            result = function(*args)
            ranks.barrier()
            if rank == 0:
                connection.send_bytes(pickle.dumps(result))
    except Exception as error:
        store.compare_set("error", "", f"rank {rank}: {describe_error(error)}")
        orphaned.join()  # to exit would look like a death


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def describe_error(error: Exception) -> str:
    """The first line of an error, after its type unless it is one of ours."""
    line = str(error).strip().partition("\n")[0]
    return line if isinstance(error, OptplanError) else f"{type(error).__name__}: {line}"
