"""What a solver returns."""

from dataclasses import dataclass
from enum import StrEnum

from optplan.models.problem.problem import Assignment
from optplan.solvers.control.settings import Progress


class Termination(StrEnum):
    PROOF = "proof"
    FINISHED = "finished"
    TIME_LIMIT = "time_limit"
    WORK_LIMIT = "work_limit"
    INTERRUPTED = "interrupted"


@dataclass(frozen=True)
class Result:
    """The outcome of a solve. No assignment has an objective below `bound`, which is infinite if none fits.

    Without an `assignment`, `closest` may hold the one found that overflows least.
    """

    assignment: Assignment | None
    objective: float
    bound: float
    termination: Termination
    seconds: float
    history: tuple[Progress, ...]
    closest: Assignment | None = None

    @property
    def infeasible(self) -> bool:
        return self.bound == float("inf")
