"""Encodes a job, has it solved, and checks what comes back."""

import time
from collections.abc import Callable, Sequence

from optplan.models import checker, encoding
from optplan.models.encoding import Encoding
from optplan.models.errors import Infeasible, NoPlanFound
from optplan.models.job import Job
from optplan.models.placement import Placement
from optplan.models.pricing import Price
from optplan.plan import Plan, SolveReport
from optplan.solvers.settings import Settings
from optplan.solvers.warm_up import warm_up


def plan_job(
    job: Job,
    settings: Settings,
    *,
    start: Plan | None = None,
    previous: Plan | None = None,
    max_moved: int | None = None,
    encode: Callable[..., Encoding] = encoding.encode,
    check: Callable[[Job, Sequence[Placement]], Price] = checker.check,
) -> Plan:
    warm_up(settings.solver)
    from optplan.solvers.solve import solve

    started = time.perf_counter()
    encoded = encode(job)
    result = solve(encoded.problem, settings, spent=3 * (time.perf_counter() - started))
    if result.assignment is None:
        raise (Infeasible if result.infeasible else NoPlanFound)("no plan")
    placements = tuple(encoded.decode(result.assignment))
    price = check(job, placements)
    seconds = time.perf_counter() - started
    report = SolveReport(
        str(settings.solver), settings.time_limit, settings.seed, seconds, str(result.termination), result.history
    )
    return Plan(job, placements, price, min(result.bound, price.critical_path_ms), report)
