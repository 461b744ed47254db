"""How to solve, as opposed to what."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple

from optplan.models.common.errors import InvalidInput
from optplan.models.common.limits import DEFAULT_GAP_LIMIT
from optplan.models.common.validation import choice, freeze, number, whole_number
from optplan.models.problem.problem import Assignment

OPTIMAL_GAP = 1e-4
_A_YEAR = 365 * 24 * 3600


class Solver(StrEnum):
    AUTO = "auto"
    GREEDY = "greedy"
    LP = "lp"
    CPSAT = "cpsat"


class Progress(NamedTuple):
    """The best plan and bound at one moment of a solve. The critical path is `None` until there is a plan."""

    seconds: float
    critical_path_ms: float | None
    lower_bound_ms: float


@dataclass(frozen=True)
class Settings:
    """The options of one solve.

    Args:
        time_limit: Seconds.
        work_limit: Replaces the clock with a fixed amount of work, of which one unit takes about a second. The plan
            then does not depend on the machine's speed.
        tolerance: How much of the objective may be given up for less memory or fewer moved bytes.
        gap_limit: The search stops once the plan is proved to be within this part of the best.
        progress: Called on the caller's thread, a few times a second.
        rating: For greedy: a black box that rates assignments in place of the objective. Lower is better.
    """

    solver: Solver | str = Solver.AUTO
    time_limit: float = 10.0
    seed: int = 0
    work_limit: float | None = None
    tolerance: float = 0.02
    progress: Callable[[Progress], object] | None = None
    rating: Callable[[Assignment], float] | None = None
    gap_limit: float = DEFAULT_GAP_LIMIT

    def __post_init__(self) -> None:
        freeze(
            self,
            solver=choice("solver", self.solver, Solver),
            time_limit=_positive("time_limit", self.time_limit),
            seed=whole_number("seed", self.seed, 0, 2**63 - 1),
            work_limit=None if self.work_limit is None else _positive("work_limit", self.work_limit),
            tolerance=number("tolerance", self.tolerance, 0, 1000),
            gap_limit=number("gap_limit", self.gap_limit, 0, 1000),
        )
        if self.progress is not None and not callable(self.progress):
            raise InvalidInput(f"progress must be a function, not {self.progress!r}")
        if self.rating is not None and self.solver is not Solver.GREEDY:
            raise InvalidInput(f"only the greedy solver can use a black-box rating, not {self.solver}")

    def part(self, share: float) -> "Settings":
        """The same settings with this share of the time and the work."""
        return replace(self, time_limit=self.time_limit * share, work_limit=self.work_limit and self.work_limit * share)


def _positive(field: str, value: float) -> float:
    if number(field, value, 0, _A_YEAR) == 0:
        raise InvalidInput(f"{field} must be above 0")
    return float(value)
