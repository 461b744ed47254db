"""Our errors as TorchRec's too, so that a job's `except PlannerError` still catches them."""

from collections.abc import Iterator
from contextlib import contextmanager

from torchrec.distributed.planner.types import PlannerError, PlannerErrorType

from optplan.models.common.errors import Infeasible, InvalidInput, NoPlanFound, PlanMismatch


class InvalidPlannerInput(PlannerError, InvalidInput):
    pass


class InfeasiblePlan(PlannerError, Infeasible):
    pass


class NoShardingPlanFound(PlannerError, NoPlanFound):
    pass


class StoredPlanMismatch(PlannerError, PlanMismatch):
    pass


_COUNTERPARTS = {
    InvalidInput: (InvalidPlannerInput, PlannerErrorType.INPUT_VALIDATION),
    Infeasible: (InfeasiblePlan, PlannerErrorType.INSUFFICIENT_STORAGE),
    NoPlanFound: (NoShardingPlanFound, PlannerErrorType.PARTITION),
    PlanMismatch: (StoredPlanMismatch, PlannerErrorType.PLANNER_INPUT_CONTEXT_MISMATCH),
}


@contextmanager
def as_planner_errors() -> Iterator[None]:
    try:
        yield
    except tuple(_COUNTERPARTS) as error:
        kind, error_type = next(pair for ours, pair in _COUNTERPARTS.items() if isinstance(error, ours))
        raise kind(str(error), error_type).with_traceback(error.__traceback__) from None
