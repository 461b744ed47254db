"""Finds a job's fastest plan. Where the candidates hold none, it fits row shards to the room that is left."""

import time
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from optplan.models.common.enums import ShardingType
from optplan.models.common.errors import Infeasible, NoPlanFound
from optplan.models.encoding.encoding import Encoding, encode
from optplan.models.encoding.fluid_encoding import fluid_of, with_shares
from optplan.models.encoding.holdings import holdings_of
from optplan.models.encoding.infeasibility import how_close, too_large_for_any_split, why_infeasible
from optplan.models.encoding.matching import nearest_assignment
from optplan.models.encoding.room_encoding import RoomEncoding
from optplan.models.problem.problem import Assignment
from optplan.models.sharding.placement import Placement
from optplan.plan import Plan
from optplan.planning.last_resorts import offloading_candidates
from optplan.planning.run import Run
from optplan.solvers.control.budget import Budget
from optplan.solvers.control.faults import survived
from optplan.solvers.control.result import Result, Termination
from optplan.solvers.control.settings import Progress, Solver
from optplan.solvers.fill import fill
from optplan.solvers.heuristics.bring_back import bring_back
from optplan.solvers.heuristics.pour import is_worth_pouring, pour
from optplan.solvers.search.annealing import short_work
from optplan.solvers.search.space import SearchSpace, assignment_of

_PATIENCE = 0.6  # of its time, a search that has no plan yet keeps to the usual row splits
_POUR_SHARE, _FILL_SHARE = 0.15, 0.2
_BRINGING_BACK_SHARE, _BRINGING_BACK_SEARCHES = 0.15, 4  # it gets the lesser


class Fastest(NamedTuple):
    """A plan, and the solve that found it."""

    plan: Plan
    encoded: Encoding
    result: Result


def fastest_plan(run: Run, end: float, start: Plan | None, previous: Plan | None) -> Fastest:
    """`start` is a plan for the same job, and `previous` one for any. Neither need be made of the candidates."""
    encoded, last = encode(run.model), end
    brings_back = not previous and run.settings.solver is not Solver.GREEDY and offloading_candidates(encoded).any()
    if brings_back:
        end -= min(_BRINGING_BACK_SHARE * end, _BRINGING_BACK_SEARCHES * short_work(encoded.problem) / run.work)
        run.set_aside += run.checking  # the final plan is priced once more, to see that no table could come back
    may_fill = run.uneven_rows and any(
        split.sharding_type is ShardingType.ROW_WISE for splits in encoded.splits for split in splits
    )
    initial = nearest_assignment(encoded, start.placements) if start else None
    if initial and (initial.choice.min() < 0 or encoded.problem.pieces_of(initial)[1].min() < 0):
        initial = None
    begin = 0.0
    if (
        may_fill
        and not (start or previous or run.settings.solver is Solver.GREEDY)
        and is_worth_pouring(encoded.problem)
    ):
        begin = _POUR_SHARE * end
        if placements := _poured(encoded, run.budget(end - begin, end)):
            encoded = encode(run.model.offering_shards(placements))
            initial = _completed(encoded, nearest_assignment(encoded, placements))
    result = run.solve(encoded, begin, end, initial, _PATIENCE if may_fill else 1.0)
    known = None if result.assignment else start or (previous and run.if_still_legal(previous))
    if may_fill and not (result.assignment or result.termination is Termination.INTERRUPTED):
        encoded, result = _with_fitted_rows(run, encoded, result, end, known)
    if result.assignment and brings_back and result.termination is not Termination.INTERRUPTED:
        result = _brought_back(encoded, result, run.budget(end, last))
    if result.assignment:
        return Fastest(run.checked(encoded, result.assignment), encoded, result)
    if known:
        ended = Termination.FINISHED if result.termination is Termination.PROOF else result.termination
        return Fastest(known, encoded, replace(result, bound=0.0, termination=ended, history=()))
    if result.termination is Termination.INTERRUPTED:
        raise KeyboardInterrupt
    if result.infeasible:
        holdings = holdings_of(run.model, encoded.splits) if run.uneven_rows else None
        raise Infeasible(why_infeasible(encoded, result.closest, holdings))
    raise _no_plan_found(run, encoded, result)


def _brought_back(encoded: Encoding, result: Result, budget: Budget) -> Result:
    assert result.assignment is not None
    with suppress(KeyboardInterrupt), survived("bringing tables back"):
        started = time.perf_counter()
        found = bring_back(encoded.problem, result.assignment, offloading_candidates(encoded), budget)
        objective, seconds = encoded.problem.objective(found), result.seconds + time.perf_counter() - started
        history = (*result.history, Progress(seconds, objective, result.bound))
        return replace(result, assignment=found, objective=objective, seconds=seconds, history=history)
    return result


def _no_plan_found(run: Run, encoded: Encoding, result: Result) -> NoPlanFound:
    advice = "" if run.settings.solver is Solver.AUTO else ", or use the auto solver"
    error = NoPlanFound(
        f"the {run.settings.solver} solver found no plan, and no proof that there is none"
        f"{how_close(encoded, result.closest)}. Allow more time or memory{advice}."
    )
    error.lower_bound_ms = result.bound
    return error


def _with_fitted_rows(
    run: Run, encoded: Encoding, failed: Result, end: float, known: Plan | None
) -> tuple[Encoding, Result]:
    """Solves again, with the row splits of some plan that fits among the candidates."""
    begin, seconds = min(failed.work / run.work, _PATIENCE * end), run.seconds
    placements = list(known.placements) if known else []
    if not known:
        holdings = holdings_of(run.model, encoded.splits)
        if too_large_for_any_split(encoded, holdings):
            raise Infeasible(why_infeasible(encoded, failed.closest, holdings))
        budget = run.budget(end - _POUR_SHARE * end, end)
        placements = _poured(encoded, budget)
        begin += min(budget.spent, budget.work) / run.work
    if not placements:
        room, budget = RoomEncoding(encoded, holdings), run.budget(end - _FILL_SHARE * end, end)
        filling, has_none = fill(room.room, budget)
        if has_none and room.is_proof:
            raise Infeasible(why_infeasible(encoded, failed.closest, holdings, tried_all_rows=True))
        if filling is None and failed.infeasible:
            if has_none:
                return encoded, failed
            raise _no_plan_found(run, encoded, failed)  # the time ran out, and other rows may yet fit
        placements = list(room.decode(filling)) if filling else []
        begin += min(budget.spent, budget.work) / run.work
    wider, seconds = encode(run.model.offering_shards(placements)), run.seconds - seconds
    start = _completed(wider, nearest_assignment(wider, placements))
    result = run.solve(wider, begin, end, start)
    if result.infeasible and placements and not known:  # these row splits fail, but there seems to be room for others
        raise _no_plan_found(run, wider, replace(result, closest=result.closest or start))
    later = (point._replace(seconds=point.seconds + failed.seconds + seconds) for point in result.history)
    return wider, replace(result, history=tuple(later))


def _poured(encoded: Encoding, budget: Budget) -> list[Placement]:
    """The placements of a plan whose rows fill the gaps, or none."""
    with survived("pouring rows"):
        if (fluid := fluid_of(encoded)) and (poured := pour(encoded.problem, fluid, budget)):
            return with_shares(encoded, poured.assignment, poured.shares)
    return []


def _completed(encoded: Encoding, partial: Assignment) -> Assignment:
    """Places the items that have no choice yet, largest first."""
    space = SearchSpace(encoded.problem)
    choice = np.where(partial.choice < 0, space.prices.cheapest[encoded.problem.item_kind], partial.choice)
    return assignment_of(space.place(choice, 0, partial.starts))
