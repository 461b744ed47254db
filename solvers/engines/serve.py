"""The engine's process: reads programs from standard input, and writes solutions to standard output."""

import contextlib
import importlib
import os
import pickle
import queue
import signal
import sys
import threading
from typing import Any

from optplan.solvers.program.program import Solution


class _Replies:
    def __init__(self) -> None:
        self._pipe = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # engines print
        self.bound = -float("inf")

    def send(self, kind: str, payload: object) -> None:
        try:
            self._pipe.write(pickle.dumps((kind, payload)))
            self._pipe.flush()
        except OSError:
            os._exit(0)

    def report(self, solution: Solution) -> None:
        if solution.values is not None or solution.bound > self.bound + 1e-5:
            self.bound = max(self.bound, solution.bound)
            self.send("progress", solution)


def _listen(requests: "queue.SimpleQueue[Any]") -> None:
    """Ends the process when the parent is gone, even in the middle of a solve."""
    try:
        while True:
            requests.put(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(0)


def main() -> None:
    replies = _Replies()
    with contextlib.suppress(ImportError):  # the first request reports it
        importlib.import_module(f"optplan.solvers.engines.{sys.argv[1]}")
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=[requests], daemon=True).start()
    while True:
        engine, program, limits, cpu_seconds = requests.get()
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)  # its signal ends the process
        replies.bound = -float("inf")
        try:
            solve = importlib.import_module(f"optplan.solvers.engines.{engine}").solve
            replies.send("done", solve(program, limits, replies.report))
        except ImportError as error:
            replies.send("missing", str(error))
        except Exception as error:
            replies.send("failed", f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main()
