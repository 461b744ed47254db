"""Runs the solver's threads, while the caller's thread reports progress and listens for Ctrl-C."""

from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait

from optplan.solvers.budget import Budget

_POLL_SECONDS = 0.02


def supervise(tasks: list[Callable[[], object]], budget: Budget, watch: Callable[[], None]) -> bool:
    """Stops every task once any has ended, and returns whether the user interrupted."""
    with ThreadPoolExecutor(len(tasks), thread_name_prefix="optplan") as pool:
        futures = []
        try:
            futures += [pool.submit(task) for task in tasks]
            while not wait(futures, _POLL_SECONDS, FIRST_COMPLETED).done:
                watch()
        except KeyboardInterrupt:
            return True
        finally:
            budget.stop.set()
        for future in futures:
            future.result()
    return False
