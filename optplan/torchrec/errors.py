"""Our errors as TorchRec's too, so that a job's `except PlannerError` still catches them."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torchrec.distributed.planner import ParameterConstraints
from torchrec.distributed.planner import Topology as TorchRecTopology
from torchrec.distributed.planner.types import PlannerError, PlannerErrorType

from optplan.models.common.errors import Infeasible, InvalidInput, NoPlanFound, OptplanError, PlanMismatch
from optplan.models.common.units import format_bytes

_OUR_ADVICE = re.compile(" (It would fit without|To make room,|Allow more time) .*")


class Unplannable(InvalidInput):
    """The job has something that optplan cannot plan safely, although TorchRec's planner may."""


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
    """An error that TorchRec's planner had for the same job, as the `__cause__`, gives ours its `error_type`."""
    try:
        yield
    except tuple(_COUNTERPARTS) as error:
        kind, error_type = next(pair for ours, pair in _COUNTERPARTS.items() if isinstance(error, ours))
        error_type = getattr(error.__cause__, "error_type", error_type)
        raise kind(str(error), error_type).with_traceback(error.__traceback__) from None


@contextmanager
def unplannable() -> Iterator[None]:
    """For a block whose `InvalidInput` comes from a limit of optplan's, and not from a mistake of the user's."""
    try:
        yield
    except InvalidInput as error:
        raise Unplannable(str(error)) from None


def with_torchrec_advice(
    error: OptplanError,
    topology: TorchRecTopology,
    reserved: TorchRecTopology,
    constraints: Mapping[str, ParameterConstraints],
) -> OptplanError:
    """The same error, with ways to make room that a TorchRec job has, in place of those of a job of ours."""
    facts, replaced = _OUR_ADVICE.subn("", str(error))
    if not replaced:
        return error
    on_cpu = topology.compute_device == "cpu"
    ways = ["add ranks", f"raise the topology's {'ddr_cap' if on_cpu else 'hbm_cap or ddr_cap'} if the ranks have more"]
    whole, left = (each.devices[0].storage for each in (topology, reserved))
    if kept := whole.ddr - left.ddr if on_cpu else whole.hbm - left.hbm:
        ways.append(f"keep back less than the storage_reservation's {format_bytes(kept)} a rank")
    limits = ("sharding_types", "compute_kernels", "min_partition")
    if given := [limit for limit in limits if any(getattr(each, limit) for each in constraints.values())]:
        ways.append(f"loosen the constraints' {' or '.join(given)}")
    more = " A larger work_limit may find one." if isinstance(error, NoPlanFound) else ""
    return type(error)(f"{facts}{more} To make room, {', '.join(ways)}, or use a smaller dtype, optimizer or batch.")
