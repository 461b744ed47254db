"""Ends the wait of ranks that have made different calls, such as a backward on some and the next forward on others."""

import json
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist

from optplan.models.common.errors import OptplanError
from optplan.runtime.comm.ranks import Ranks

PATIENCE_SECONDS = 2.0
_REMEMBERED = 16
_PROBLEM = "problem"


class Watchdog:
    """Costs a step no message. A rank that has stood still for a while writes its last calls to the group's store.

    If it stands within a call, it also reads its neighbours', and where they differ it breaks the connections.

    Attributes:
        groups: Those in which a call may wait.
    """

    def __init__(self, ranks: Ranks, name: str) -> None:
        self.groups: list[Ranks] = []
        self._rank, self._neighbours = ranks.rank, {(ranks.rank + step) % ranks.size for step in (-1, 1)}
        self._calls: deque[tuple[int, str]] = deque([(0, "")], _REMEMBERED)
        self._seen = self._written = 0
        self._is_within, self._stopped, self._store = False, threading.Event(), None
        if ranks.group is not None and ranks.size > 1:
            self._store = dist.PrefixStore(f"{name}-calls", ranks.group.get_group_store())
            arguments = weakref.ref(self), self._stopped
            threading.Thread(target=_watch, args=arguments, name="optplan-watchdog", daemon=True).start()
            weakref.finalize(self, self._stopped.set)

    @contextmanager
    def call(self, name: str) -> Iterator[None]:
        """Every rank must make this call next."""
        self._calls.append((self._calls[-1][0] + 1, name))
        self._is_within = True
        try:
            yield
        except RuntimeError as error:
            if problem := self._read(_PROBLEM):
                raise OptplanError(problem) from error
            raise
        finally:
            self._is_within = False

    def abort(self) -> None:
        """Makes every call fail that waits in these groups, here and on the other ranks."""
        for ranks in self.groups:
            ranks.abort()

    def stop(self) -> None:
        self._stopped.set()

    def look(self) -> None:
        calls = dict(self._calls.copy())
        stands_still, self._seen = max(calls) == self._seen, max(calls)
        if not stands_still or self._store is None:
            return
        if self._written != self._seen:
            self._store.set(str(self._rank), json.dumps(list(calls.items())))
            self._written = self._seen
        for rank in self._neighbours if self._is_within else ():
            for number, theirs in json.loads(self._read(str(rank)) or "[]"):
                if calls.get(number, theirs) != theirs:
                    self._store.set(_PROBLEM, _out_of_step(self._rank, calls[number], rank, theirs))
                    self.stop()
                    self.abort()
                    return

    def _read(self, key: str) -> str | None:
        with suppress(RuntimeError):  # the rank that had the store has ended
            if self._store is not None and self._store.check([key]):
                return self._store.get(key).decode()
        return None


def _watch(watchdog: "weakref.ref[Watchdog]", stopped: threading.Event) -> None:
    with suppress(RuntimeError):
        while not stopped.wait(PATIENCE_SECONDS) and (alive := watchdog()) is not None:
            alive.look()
            del alive


def _out_of_step(rank: int, own: str, other: int, theirs: str) -> str:
    return (
        f"the ranks are out of step: rank {rank} went on to {own} of the sharded tables, and rank {other} to {theirs}; "
        "every rank must make the same calls, so to skip a batch on one rank, multiply its loss by zero"
    )
