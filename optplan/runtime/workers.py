"""A process that runs one rank for a parent, however that parent learns of the other ranks."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from optplan.models.common.enums import Device

# Seconds of imports, paid once and not on each rank. torch.optim loads torch._dynamo.
_PRELOADED = [__name__, "torch._dynamo", "torch.distributed.checkpoint"]


class Worker:
    """Calls `work` with its end of `connection` and these arguments. It ends with its parent, and ignores Ctrl-C."""

    def __init__(self, work: Callable[..., None], *args: Any) -> None:
        # Importing FBGEMM initialises CUDA where there is a GPU, and a process that has done so cannot be forked.
        context: Any = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
        context.set_forkserver_preload(_PRELOADED)
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_run, args=(work, theirs, *args), daemon=True)
        self.process.start()
        theirs.close()

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.connection.close()


def join_group(device: Device, gpu: int, **meeting: Any) -> None:
    """Makes this process a rank of the default group, on this GPU if any. `meeting` is for `init_process_group`."""
    if device is Device.CUDA:
        torch.cuda.set_device(gpu % torch.cuda.device_count())
    dist.init_process_group("nccl" if device is Device.CUDA else "gloo", **meeting)


def death_of(rank: int) -> str:
    return f"rank {rank} died; it may have run out of memory"


def wait_for_parent() -> None:
    """Returns once the parent has ended."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()


def _run(work: Callable[..., None], *args: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears Ctrl-C too, and stops its workers
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    work(*args)


def _exit_with_parent() -> None:
    wait_for_parent()
    os._exit(1)
