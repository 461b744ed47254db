"""TorchRec's own planner as one more solver, to compare with."""

import time
import warnings
from dataclasses import replace
from typing import Any

from torchrec.distributed.planner import EmbeddingShardingPlanner
from torchrec.distributed.planner.stats import NoopEmbeddingStats
from torchrec.distributed.planner.types import PlannerError

from optplan.models.common.enums import Runtime, ShardingType
from optplan.models.common.errors import InvalidInput, NoPlanFound
from optplan.models.inputs.job import Job
from optplan.models.sharding.candidates import splits_of_tables
from optplan.models.sharding.legality import check_legal
from optplan.models.sharding.placement import Placement
from optplan.models.sharding.torchrec_shapes import torchrec_fault
from optplan.plan import Plan, SolveReport, priced_plan
from optplan.solvers.control.result import Termination
from optplan.torchrec.convert.job_model import JobModel, placements_of
from optplan.torchrec.fallback.stock_search import quiet_log


def stock_plan(job: Job, time_limit: float = 60, *, sharders: list[Any] | None = None, **planner_options: Any) -> Plan:
    """The plan that `EmbeddingShardingPlanner` makes for a job, priced as ours are for TorchRec's runtime.

    The plan fits by TorchRec's estimate of memory, which may be lower than ours. If TorchRec would run it wrongly, it
    warns, and has the planner choose among the sharding types that are safe. `report.seconds` is the planner's time.
    `time_limit` stops only its search, and `planner_options` are further arguments for it, such as `proposer`.
    """
    job = job.but(runtime=Runtime.TORCHREC)
    placements, seconds = _planned(job, time_limit, sharders, planner_options)
    if fault := torchrec_fault(job, placements):
        warnings.warn(f"TorchRec's own plan is replaced by its best safe one, as {fault}", stacklevel=2)
        placements, seconds = _planned(_with_safe_types(job), time_limit, sharders, planner_options)
    try:
        check_legal(job, placements)
    except InvalidInput as error:
        raise InvalidInput(f"TorchRec's planner cannot honour this job's constraints: {error}") from None
    termination = Termination.FINISHED if seconds < time_limit else Termination.TIME_LIMIT
    report = SolveReport("torchrec", time_limit, 0, seconds, termination.value)
    return priced_plan(job, placements, report)


def _planned(
    job: Job, time_limit: float, sharders: list[Any] | None, planner_options: dict[str, Any]
) -> tuple[tuple[Placement, ...], float]:
    model = JobModel(job)
    arguments = model.planner_arguments() | {"stats": NoopEmbeddingStats(), "timeout_seconds": time_limit}
    started = time.perf_counter()
    try:
        with quiet_log():
            theirs = EmbeddingShardingPlanner(**arguments | planner_options).plan(model, sharders or model.sharders())
    except PlannerError as error:
        raise NoPlanFound(f"TorchRec's planner found no plan: {error}") from None
    except RuntimeError as error:
        raise InvalidInput(f"TorchRec's planner cannot take this job: {error}") from error
    seconds = time.perf_counter() - started
    return placements_of(theirs, job), seconds


def _with_safe_types(job: Job) -> Job:
    """TorchRec's planner tries a grid only where it is named, so it is not named here."""
    constraints = {}
    for table, splits in zip(job.tables, splits_of_tables(job, drop_absorbed_types=False), strict=True):
        given = job.constraints_of(table.name)
        types = {split.sharding_type for split in splits}
        constraints[table.name] = replace(
            given, sharding_types=tuple(types if given.sharding_types else types - {ShardingType.GRID_SHARD})
        )
    return job.but(constraints=constraints)
