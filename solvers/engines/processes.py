"""Runs an engine in a process of its own, which can be killed: HiGHS may overrun its time limit many times over."""

import atexit
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from enum import StrEnum
from typing import IO, TYPE_CHECKING, Any

from optplan.solvers.control.faults import EngineMissing

if TYPE_CHECKING:
    from optplan.solvers.program.program import EngineLimits, Program, Solution

_POLL_SECONDS = 0.01
# HiGHS can spin at its root for ever, where it counts no work. CPU time, unlike the clock, does not depend on the load.
_CPU_SECONDS, _CPU_SECONDS_PER_WORK = 10.0, 10.0


class Engine(StrEnum):
    """A MIP solver. Each is the module of this package that has its name and a `solve` function."""

    HIGHS = "highs"
    CPSAT = "cpsat"

    @property
    def takes_fractions(self) -> bool:
        """Whether it lets a variable that is marked `relaxed` be fractional, which makes large programs easy."""
        return self is not Engine.CPSAT


class EngineDied(Exception):
    """The engine gave no answer, as when the system kills its process for its memory."""


class EngineProcess:
    """A child process for engines. It starts at once, so that it imports `engine` while the caller works."""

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
        self._requests: Any = self._process.stdin
        self._replies: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        threading.Thread(target=self._read, args=[self._process.stdout], daemon=True).start()

    @property
    def alive(self) -> bool:
        return self._owner == os.getpid() and self._process.poll() is None

    def solve(
        self,
        engine: Engine,
        program: "Program",
        limits: "EngineLimits",
        report: Callable[["Solution"], None],
        give_up: Callable[[], bool],
    ) -> "Solution | None":
        """Returns `None`, and kills the process, as soon as `give_up` says so."""
        request = engine, program, limits, _CPU_SECONDS + _CPU_SECONDS_PER_WORK * limits.work
        threading.Thread(target=self._send, args=[pickle.dumps(request)], daemon=True).start()
        while not give_up():
            try:
                kind, payload = self._replies.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                continue
            if kind == "done":
                return payload
            if kind == "died":
                status = self._process.wait()
                fate = (
                    "ran far past its share of the work" if status == -signal.SIGPROF else f"ended with status {status}"
                )
                raise EngineDied(f"the {engine} engine {fate}")
            if kind == "failed":
                raise EngineDied(f"the {engine} engine failed with {payload}")
            if kind == "missing":
                raise EngineMissing(f"the {engine} engine cannot be imported: {payload}")
            report(payload)
        self.close()
        return None

    def close(self) -> None:
        if self._owner == os.getpid():
            self._process.kill()
            self._process.wait()
            self._requests.raw.close()

    def _send(self, request: bytes) -> None:
        with suppress(OSError, ValueError):  # the reader reports the death
            self._requests.write(request)
            self._requests.flush()

    def _read(self, pipe: IO[bytes]) -> None:
        with pipe, suppress(EOFError, pickle.UnpicklingError):
            while True:
                self._replies.put(pickle.load(pipe))
        self._replies.put(("died", None))


_idle: list[EngineProcess] = []
_idle_lock = threading.Lock()


def borrow(engine: Engine) -> EngineProcess:
    """Returns an idle process, or else a new one. Starting one takes longer than solving a small problem."""
    with _idle_lock:
        while _idle:
            if (process := _idle.pop()).alive:
                return process
    return EngineProcess(engine)


def give_back(process: EngineProcess) -> None:
    with _idle_lock:
        if process.alive and not _idle:
            _idle.append(process)
            return
    process.close()


@atexit.register
def _close_idle() -> None:
    while _idle:
        _idle.pop().close()
