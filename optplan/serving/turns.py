"""Lets many threads look up at once, or one change the tables."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Turns:
    """A readers-writer lock. Readers use it in a `with` block, and may nest those. A waiting writer goes first."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._depths: dict[int, int] = {}  # by each reader's thread
        self._has_writer = False

    @property
    def is_reading(self) -> bool:
        """Whether this thread is."""
        return threading.get_ident() in self._depths

    def __enter__(self) -> None:
        thread = threading.get_ident()
        with self._lock:
            depth = self._depths.get(thread, 0)
            while self._has_writer and not depth:
                self._changed.wait()
            self._depths[thread] = depth + 1

    def __exit__(self, *_: object) -> None:
        thread = threading.get_ident()
        with self._lock:
            if depth := self._depths.pop(thread) - 1:
                self._depths[thread] = depth
            elif self._has_writer:
                self._changed.notify_all()

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Only one thread at a time may call it."""
        try:
            with self._lock:
                self._has_writer = True
                self._changed.wait_for(lambda: not self._depths)
            yield
        finally:
            with self._lock:
                self._has_writer = False
                self._changed.notify_all()
