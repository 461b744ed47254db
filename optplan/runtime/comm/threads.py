"""Threads that make collectives, and that must not keep a failed process alive."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

T = TypeVar("T")

_SECONDS_TO_END = 5  # for a thread whose connections have been broken
_RUNNING: set[Future[Any]] = set()


def in_background(name: str, function: Callable[..., T], *args: Any) -> Future[T]:
    """Calls a function on a daemon thread. Python would wait at exit for an executor's, which may wait for a peer."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(function(*args))
        except BaseException as error:
            result.set_exception(error)

    _RUNNING.add(result)
    result.add_done_callback(_RUNNING.discard)
    threading.Thread(target=run, name=name, daemon=True).start()
    return result


def are_running() -> bool:
    return bool(_RUNNING)


def wait_for_all() -> None:
    """A thread that comes back from torch while Python shuts down would abort the process."""
    wait(list(_RUNNING), _SECONDS_TO_END)
