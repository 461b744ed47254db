"""TorchRec's own planner as one more solver, to compare with."""

import time
from typing import Any

from torchrec.distributed.planner import EmbeddingShardingPlanner
from torchrec.distributed.planner.stats import NoopEmbeddingStats
from torchrec.distributed.planner.types import PlannerError

from optplan.models.common.errors import InvalidInput, NoPlanFound
from optplan.models.inputs.job import Job
from optplan.models.sharding.legality import check_legal
from optplan.plan import Plan, SolveReport, priced_plan
from optplan.solvers.control.result import Termination
from optplan.torchrec.convert.job_model import JobModel, placements_of
from optplan.torchrec.fallback.stock_search import quiet_log


def stock_plan(job: Job, time_limit: float = 60, *, sharders: list[Any] | None = None, **planner_options: Any) -> Plan:
    """The plan that `EmbeddingShardingPlanner` makes for a job, priced as ours are. `report.seconds` is its time.

    The plan fits by TorchRec's estimate of memory, which may be lower than ours. `time_limit` stops only its search,
    and `planner_options` are further arguments for it, such as `proposer`.
    """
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
    placements = placements_of(theirs, job)
    try:
        check_legal(job, placements)
    except InvalidInput as error:
        raise InvalidInput(f"TorchRec's planner cannot honour this job's constraints: {error}") from None
    termination = Termination.FINISHED if seconds < time_limit else Termination.TIME_LIMIT
    report = SolveReport("torchrec", time_limit, 0, seconds, termination.value)
    return priced_plan(job, placements, report)
