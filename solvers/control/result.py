"""What a solver returns."""

from dataclasses import dataclass
from enum import StrEnum

from optplan.models.problem.problem import Assignment
from optplan.solvers.control.settings import Progress


class Termination(StrEnum):
    PROOF = "proof"
    GAP_LIMIT = "gap_limit"
    FINISHED = "finished"
    TIME_LIMIT = "time_limit"
    WORK_LIMIT = "work_limit"
    INTERRUPTED = "interrupted"

    def then(self, later: "Termination") -> "Termination":
        """How a run ended that had a stage like this, and then a search that proves nothing."""
        is_cut_short = self in (Termination.INTERRUPTED, Termination.TIME_LIMIT, Termination.WORK_LIMIT)
        return self if is_cut_short and later is Termination.FINISHED else later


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
    work: float = 0.0  # what the leading searcher spent

    @property
    def infeasible(self) -> bool:
        return self.bound == float("inf")
