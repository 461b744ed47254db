"""Keeps the scheduler from stalling gloo's messages."""

import ctypes
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch.distributed as dist
from torch import Tensor

_POLLING_SECONDS = 0.003
_MOST_POLLED_BYTES = 2**20  # a larger message needs the core for its copies
_yield_core = ctypes.CDLL(None).sched_yield  # `os.sched_yield` would keep the GIL from a prefetch


def finish(work: dist.Work, tensor: Tensor) -> None:
    """Waits for a collective on this tensor. On a CPU it polls at first, as MPI does.

    A core that has gone idle takes longer to wake than a small message takes to arrive.
    """
    if tensor.is_cpu and tensor.nbytes <= _MOST_POLLED_BYTES:
        deadline = time.perf_counter() + _POLLING_SECONDS
        while not work.is_completed() and time.perf_counter() < deadline:
            _yield_core()
    work.wait()


def deprioritize_gloo_threads() -> None:
    """Stops gloo's threads from preempting others when they wake.

    Such a thread spins while another holds a connection's lock. With no core to spare, it takes the core of that very
    thread, and a message waits for a whole time slice: milliseconds, where it needs a tenth of one.
    """
    if sys.platform == "linux":
        for thread in Path("/proc/self/task").glob("[0-9]*"):
            with suppress(OSError):  # the thread has ended, or a sandbox forbids this
                is_gloo = (thread / "comm").read_bytes().strip() in (b"gloo_tcp_loop", b"pt_gloo_runloop")
                if is_gloo and os.sched_getscheduler(int(thread.name)) == os.SCHED_OTHER:
                    os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))
