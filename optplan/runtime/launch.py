"""Starts ranks on this machine, for benchmarks and tests. Real jobs use `torchrun`."""

import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist

from optplan.models.common.enums import Device
from optplan.models.common.errors import InvalidInput, OptplanError
from optplan.models.common.validation import choice, whole_number

T = TypeVar("T")

MAX_LOCAL_RANKS = 256
# Seconds of imports, paid once and not on each rank. torch.optim loads torch._dynamo.
_PRELOADED = [__name__, "torch._dynamo", "torch.distributed.checkpoint"]
_GRACE_SECONDS = 1  # after one rank fails, for a better account of the cause from the others


class LocalRanks:
    """Processes in one default process group, which run function after function. Use it in a `with` block.

    They share the machine's cores equally. As with any use of `multiprocessing`, functions must be importable, and a
    script needs an `if __name__ == "__main__"` guard.
    """

    def __init__(self, world_size: int, device: Device | str = Device.CPU) -> None:
        self.world_size = whole_number("the number of local ranks", world_size, 1, MAX_LOCAL_RANKS)
        self._device = choice("device", device, Device)
        if self._device is Device.CUDA and torch.cuda.device_count() < world_size:
            raise InvalidInput(f"{world_size} ranks need as many GPUs, and there are {torch.cuda.device_count()}")
        self._workers: dict[Connection, multiprocessing.process.BaseProcess] = {}
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    def run(self, function: Callable[..., T], *args: Any, timeout: float | None = None) -> list[T]:
        """Calls a function on every rank. If one fails, this raises its error, and the next call starts new ranks."""
        request = pickle.dumps((function, args))  # the connection's own pickler would put tensors in shared memory
        try:
            if not self._workers:
                self._start()
            for connection in self._workers:
                connection.send_bytes(request)
            return self._collect(timeout)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        for process in self._workers.values():
            process.kill()
        for connection, process in self._workers.items():
            process.join()
            connection.close()
        self._workers = {}
        if self._folder is not None:
            self._folder.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self) -> None:
        # Importing FBGEMM initialises CUDA where there is a GPU, and a process that has done so cannot be forked.
        context: Any = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
        context.set_forkserver_preload(_PRELOADED)
        self._folder = tempfile.TemporaryDirectory(prefix="optplan-ranks-")
        for rank in range(self.world_size):
            ours, theirs = context.Pipe()
            args = theirs, rank, self.world_size, self._device, os.path.join(self._folder.name, "store")
            process = context.Process(target=_serve, args=args, daemon=True)
            process.start()
            theirs.close()
            self._workers[ours] = process

    def _collect(self, timeout: float | None) -> list[Any]:
        ranks = {connection: rank for rank, connection in enumerate(self._workers)}
        results, errors = {}, []
        deadline = None if timeout is None else time.monotonic() + timeout
        while ranks and (ready := wait(list(ranks), None if deadline is None else deadline - time.monotonic())):
            for connection in [connection for connection in ranks if connection in ready]:
                rank = ranks.pop(connection)
                try:
                    results[rank], error = pickle.loads(connection.recv_bytes())
                except (EOFError, ConnectionError):
                    error = OptplanError(f"rank {rank} died; it may have run out of memory")
                if error is not None:
                    errors.append(error)
                    deadline = time.monotonic() + _GRACE_SECONDS
        if errors:
            raise next((error for error in errors if isinstance(error, OptplanError)), errors[0])
        if ranks:
            raise TimeoutError(f"ranks {list(ranks.values())} did not finish in {timeout} s")
        return [results[rank] for rank in range(self.world_size)]


def _serve(connection: Connection, rank: int, world_size: int, device: Device, store: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears Ctrl-C too, and stops the ranks
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    torch.set_num_threads(max(1, cores // world_size))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    if device is Device.CUDA:
        torch.cuda.set_device(rank)
    backend = "nccl" if device is Device.CUDA else "gloo"
    dist.init_process_group(backend, store=dist.FileStore(store, world_size), rank=rank, world_size=world_size)
    while True:
        try:
            request = connection.recv_bytes()
        except EOFError:
            return
        connection.send_bytes(_answer(request, rank))


def _answer(request: bytes, rank: int) -> bytes:
    try:
        function, args = pickle.loads(request)
        return pickle.dumps((function(*args), None))
    except BaseException as error:
        account = f"On rank {rank}:\n{traceback.format_exc()}"
        error.add_note(account)
        try:
            return pickle.dumps((None, pickle.loads(pickle.dumps(error))))
        except Exception:
            return pickle.dumps((None, RuntimeError(account)))
