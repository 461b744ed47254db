"""Lets one rank compile at a time. The others then find its work in numba's cache, and do not repeat it."""

import fcntl
import functools
import tempfile
from pathlib import Path

from numba.core import event


class _Turns(event.Listener):
    def __init__(self):
        self.file, self.depth = (Path(tempfile.gettempdir()) / "optplan-tests-compiling").open("w"), 0

    def on_start(self, _):
        self.depth += 1
        fcntl.flock(self.file, fcntl.LOCK_EX)

    def on_end(self, _):
        self.depth -= 1
        if not self.depth:
            fcntl.flock(self.file, fcntl.LOCK_UN)


@functools.cache
def _take_turns():
    event.register("numba:compiler_lock", _Turns())


def compiling_in_turns(function, *args):
    _take_turns()
    return function(*args)
