"""The budget of a solve, which says when to stop."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass
class Budget:
    """Counts the work of a run. `work` is its size, in units that take about a second, and sizes every step.

    The clock decides nothing but when to stop, so a run that ends early does not depend on the machine's speed.
    Without a `deadline`, the run stops once it has `spent` its work. It stops sooner by what is `kept_back`, and
    at once when its result `is_good_enough`.
    """

    work: float
    deadline: float = math.inf
    spent: float = 0.0
    stop: threading.Event = field(default_factory=threading.Event)
    kept_back: Callable[[], float] = lambda: 0.0
    is_good_enough: Callable[[], bool] = lambda: False

    @property
    def timed(self) -> bool:
        return self.deadline < math.inf

    def left(self) -> float:
        return self.deadline - time.perf_counter() if self.timed else self.work - self.spent

    def halted(self) -> bool:
        """Whether even a step that is under way must end."""
        return self.stop.is_set() or self.is_good_enough() or time.perf_counter() >= self.deadline - self.kept_back()

    def over(self) -> bool:
        """Whether no further step may begin."""
        return self.stop.is_set() or self.is_good_enough() or self.left() <= self.kept_back()
