"""Runs an engine in a process of its own, which can be killed: HiGHS may overrun its time limit many times over."""

import atexit
import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Callable
from enum import StrEnum
from typing import IO, TYPE_CHECKING, Any

from optplan.models.common.errors import OptplanError

if TYPE_CHECKING:
    from optplan.solvers.program.program import Effort, Program, Solution

_POLL_SECONDS = 0.01


class Engine(StrEnum):
    """Each is a module of this package with a `solve` function."""

    HIGHS = "highs"
    CPSAT = "cpsat"


class EngineDied(Exception):
    """The process ended without an answer, as when the system kills it for its memory."""


class Worker:
    """Starts at once, so that it imports `engine` while the caller does other things."""

    def __init__(self, engine: Engine) -> None:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "optplan.solvers.engines.serve", engine],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            start_new_session=True,  # Ctrl-C is for the parent to handle
        )
        self._owner = os.getpid()
        self._replies: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        threading.Thread(target=self._read, args=[self._process.stdout], daemon=True).start()

    @property
    def alive(self) -> bool:
        return self._owner == os.getpid() and self._process.poll() is None

    def solve(
        self,
        engine: Engine,
        program: "Program",
        effort: "Effort",
        report: Callable[["Solution"], None],
        give_up: Callable[[], bool],
    ) -> "Solution | None":
        """Returns `None`, and kills the process, as soon as `give_up` says so."""
        threading.Thread(target=self._send, args=[pickle.dumps((engine, program, effort))], daemon=True).start()
        while not give_up():
            try:
                kind, payload = self._replies.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                continue
            if kind == "done":
                return payload
            if kind == "died":
                raise EngineDied(f"the {engine} engine ended with status {self._process.wait()}")
            if kind == "failed":
                raise OptplanError(f"the {engine} engine failed: {payload}")
            report(payload)
        self.close()
        return None

    def close(self) -> None:
        if self._owner == os.getpid():
            self._process.kill()
            self._process.wait()
            if self._process.stdin:
                self._process.stdin.raw.close()  # type: ignore[attr-defined]

    def _send(self, request: bytes) -> None:
        try:
            if pipe := self._process.stdin:
                pipe.write(request)
                pipe.flush()
        except (OSError, ValueError):
            pass  # the reader reports the death

    def _read(self, pipe: IO[bytes]) -> None:
        with pipe:
            try:
                while True:
                    self._replies.put(pickle.load(pipe))
            except (EOFError, pickle.UnpicklingError):
                self._replies.put(("died", None))


_idle: list[Worker] = []
_idle_lock = threading.Lock()


def borrow(engine: Engine) -> Worker:
    """Starting a process takes longer than solving a small problem, so an idle one is kept for the next solve."""
    with _idle_lock:
        while _idle:
            if (worker := _idle.pop()).alive:
                return worker
    return Worker(engine)


def give_back(worker: Worker) -> None:
    with _idle_lock:
        if worker.alive and not _idle:
            _idle.append(worker)
            return
    worker.close()


@atexit.register
def _close_idle() -> None:
    while _idle:
        _idle.pop().close()
