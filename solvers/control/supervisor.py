"""Runs the solver's threads, while the caller's thread reports progress and listens for Ctrl-C."""

from collections.abc import Callable, Sequence
from concurrent.futures import ALL_COMPLETED, FIRST_COMPLETED, ThreadPoolExecutor, wait

from optplan.solvers.control.budget import Budget

_POLL_SECONDS = 0.02


def supervise(
    tasks: Sequence[Callable[[], object]], budget: Budget, watch: Callable[[], None], *, wait_for_all: bool = False
) -> bool:
    """Returns whether the user interrupted. By default, the first task to end stops the others."""
    until = ALL_COMPLETED if wait_for_all else FIRST_COMPLETED
    with ThreadPoolExecutor(len(tasks), thread_name_prefix="optplan") as pool:
        futures = []
        try:
            futures += [pool.submit(task) for task in tasks]
            while len(wait(futures, _POLL_SECONDS, until).done) < (len(tasks) if wait_for_all else 1):
                watch()
        except KeyboardInterrupt:
            return True
        finally:
            budget.stop.set()
        for future in futures:
            future.result()
    return False
