"""Finds the plan to move to, given the plan in use and the best plan."""

import math
from dataclasses import replace

import numpy as np

from optplan.display.summary import peak_bytes
from optplan.models.common.errors import Infeasible, NoPlanFound, OptplanError
from optplan.models.common.units import format_bytes
from optplan.models.encoding.encoding import Encoding, encode
from optplan.models.encoding.matching import nearest_assignment
from optplan.models.encoding.move_costs import forced_bytes, move_costs
from optplan.models.inputs.job import Job
from optplan.models.problem.moves import Moves
from optplan.models.sharding.splits import is_uneven
from optplan.plan import Plan
from optplan.planning.fastest import Fastest
from optplan.planning.run import Run
from optplan.solvers.control.result import Termination
from optplan.solvers.heuristics.balance import capped
from optplan.solvers.heuristics.replan import replan

# To encode each table alone, count what moves and lay out the search.
_SECONDS_PER_TABLE, _SECONDS_PER_SHARD = 5e-4, 5e-7
_FAR = 1.5  # a plan that is this many times too slow needs more than a moment's search


def preparing_seconds(job: Job, previous: Plan) -> float:
    """Roughly what a replan takes before it can search. A table with row shards to keep takes twice as long."""
    is_resized = previous.job.replica.world_size != job.replica.world_size
    kept = [table for table in job.tables if table.name in previous and previous[table.name].sharding_type.splits_rows]
    reshaped = sum(is_resized or table.rows != previous.job.table(table.name).rows for table in kept)
    return (len(job.tables) + reshaped) * (_SECONDS_PER_TABLE + _SECONDS_PER_SHARD * job.replica.world_size)


def plan_near(
    run: Run, begin: float, best: Fastest, previous: Plan, ceiling: float, max_moved: int | None
) -> tuple[Plan, Termination]:
    """The plan up to `ceiling` that moves least, or the fastest that moves at most `max_moved`.

    Where the job balances memory, its peak must be within the tolerance of the best plan's too.
    """
    fresh, ended = best.plan, best.result.termination
    most_bytes = peak_bytes(fresh) * (1 + run.settings.tolerance) if run.job.balance_memory else math.inf
    budget = run.budget(begin, 1)
    is_too_late = budget.timed and budget.left() < preparing_seconds(run.job, previous)
    if is_too_late and max_moved is None and previous.critical_path_ms > _FAR * ceiling:
        return fresh, ended if ended is Termination.INTERRUPTED else Termination.TIME_LIMIT
    unchanged = run.if_still_legal(previous)
    is_good = unchanged and unchanged.critical_path_ms <= ceiling and peak_bytes(unchanged) <= most_bytes
    if unchanged and (not best.result.assignment or (is_good and max_moved is None)):
        return unchanged, ended
    model = best.encoded.model
    # Even rows that grow in place turn uneven, which TorchRec cannot run. So only a limit on moving may lead to that.
    present = [
        placement
        for placement in previous.placements
        if max_moved is not None or not placement.sharding_type.splits_rows or is_uneven(previous.job, placement)
    ]
    model = model.offering_shards(present) if run.uneven_rows else model
    encoded = best.encoded
    if model is not encoded.model or encoded.problem.kind_count.max() > 1:
        encoded = encode(model, merge_identical=False)
    problem, moves = encoded.problem, move_costs(encoded, previous.job, previous.placements, max_moved)
    anchor, start = (nearest_assignment(encoded, plan.placements) for plan in (previous, fresh))
    if not best.result.assignment:  # no plan is known that is made of the candidates
        if max_moved is not None:
            raise _over_budget(encoded, moves, previous)
        return fresh, ended
    if max_moved is None:  # a change that moves nothing, such as of kernel, should still need a reason
        moves = replace(moves, total=moves.total + ~np.isin(np.arange(len(moves.total)), anchor.choice))
    elif moves.moved(problem, start) <= max_moved and ended is Termination.PROOF:
        return fresh, ended
    if ended is Termination.INTERRUPTED:
        budget.stop.set()
    found, replanned = replan(
        capped(problem, most_bytes - model.common_bytes()), moves, anchor, start, ceiling, budget, run.settings.seed
    )
    plans = [fresh if found is start else run.checked(encoded, found)] if found else []
    plans += [unchanged] if unchanged and max_moved is not None else []
    if not plans and max_moved is not None:
        raise _over_budget(encoded, moves, previous)
    return min(reversed(plans or [fresh]), key=lambda plan: plan.critical_path_ms), ended.then(replanned)


def _over_budget(encoded: Encoding, moves: Moves, previous: Plan) -> OptplanError:
    job, budget = encoded.job, moves.budget or 0
    replicas = f" with {job.replica_count:,} as its replicas" if job.replicas == "auto" else ""
    for plans, least in (
        ("every plan", forced_bytes(job, previous.job, previous.placements)),
        (f"every plan made of the candidates{replicas}", moves.least(encoded.problem)),
    ):
        if least > budget:
            return Infeasible(
                f"{plans} moves at least {format_bytes(least)}, which is {least - budget:,.0f} bytes more than "
                "max_moved. Raise max_moved."
            )
    return NoPlanFound(f"found no plan that fits and moves at most {format_bytes(budget)}. Raise max_moved.")
