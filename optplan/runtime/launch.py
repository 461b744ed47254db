"""Starts ranks on this machine, for benchmarks and tests. Real jobs use `torchrun`."""

import os
import pickle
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
from optplan.runtime.workers import Worker, death_of, join_group

T = TypeVar("T")

MAX_LOCAL_RANKS = 256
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
        self._workers: list[Worker] = []
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    def run(self, function: Callable[..., T], *args: Any, timeout: float | None = None) -> list[T]:
        """Calls a function on every rank. If one fails, this raises its error, and the next call starts new ranks."""
        request = pickle.dumps((function, args))  # the connection's own pickler would put tensors in shared memory
        try:
            if not self._workers:
                self._start()
            for worker in self._workers:
                worker.connection.send_bytes(request)
            return self._collect(timeout)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        for worker in self._workers:  # all first, so that none reports the loss of another
            worker.process.kill()
        while self._workers:
            self._workers.pop().stop()
        if self._folder is not None:
            self._folder.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="optplan-ranks-")
        store = os.path.join(self._folder.name, "store")
        for rank in range(self.world_size):
            self._workers.append(Worker(_serve, rank, self.world_size, self._device, store))

    def _collect(self, timeout: float | None) -> list[Any]:
        ranks = {worker.connection: rank for rank, worker in enumerate(self._workers)}
        results, errors = {}, []
        deadline = None if timeout is None else time.monotonic() + timeout
        while ranks and (ready := wait(list(ranks), None if deadline is None else deadline - time.monotonic())):
            for connection in [connection for connection in ranks if connection in ready]:
                rank = ranks.pop(connection)
                try:
                    results[rank], error = pickle.loads(connection.recv_bytes())
                except (EOFError, ConnectionError):
                    error = OptplanError(death_of(rank))
                if error is not None:
                    errors.append(error)
                    deadline = time.monotonic() + _GRACE_SECONDS
        if errors:
            raise next((error for error in errors if isinstance(error, OptplanError)), errors[0])
        if ranks:
            raise TimeoutError(f"ranks {list(ranks.values())} did not finish in {timeout} s")
        return [results[rank] for rank in range(self.world_size)]


def _serve(connection: Connection, rank: int, world_size: int, device: Device, store: str) -> None:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    torch.set_num_threads(max(1, cores // world_size))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    join_group(device, rank, store=dist.FileStore(store, world_size), rank=rank, world_size=world_size)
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
