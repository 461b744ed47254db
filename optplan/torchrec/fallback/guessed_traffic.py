"""The policy of the drop-in and `shard` for traffic that was only guessed, for which nothing can be proved.

A job keeps its `stored_outcome`. Without one it gets the `safer` of our plan and its usual one, which is the previous
plan or else TorchRec's. Either way the plan is `disclaimed`.
"""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from torchrec.distributed.planner.types import ShardingOption

from optplan.models.costs.cost_model import CostModel
from optplan.models.inputs.job import Job
from optplan.plan import Plan
from optplan.solvers.control.result import Termination
from optplan.store import PlanStore, Request
from optplan.store.released import is_released, released_plan
from optplan.store.replay import checked_plan, look_up
from optplan.torchrec.fallback.scenarios import is_never_slower
from optplan.torchrec.reading.default_traffic import DefaultTrafficWarning, Guesses

OURS, STORED, KEPT = "The plan is for these guesses", "The plan is the store's", "The previous plan is kept"


class Outcome(NamedTuple):
    """A plan, a clause that says whose it is, and TorchRec's options for it if today's costs do not give them."""

    plan: Plan
    source: str
    options: Callable[[], list[ShardingOption]] | None = None


def stored_outcome(store: PlanStore, model: CostModel, previous: Plan | None) -> Outcome | None:
    """Any plan of the job will do, except in a replan. It does not count as a search for a job with this traffic."""
    entry = look_up(store, model, Request("torchrec", 0))[0] if previous is None else None
    if entry is None:
        return None
    plan = (released_plan if is_released(entry) else checked_plan)(store, model, entry)
    return Outcome(replace(plan, replayed=True), STORED)


def covers(previous: Plan, job: Job) -> bool:
    """Whether a plan is for the job's ranks and replicas, and has all its tables."""
    was_here = (previous.replicas, previous.job.topology.world_size) == (job.replica_count, job.topology.world_size)
    return was_here and all(table.name in previous for table in job.tables)


def safer(ours: Outcome, usual: Outcome | None, guesses: Guesses) -> Outcome:
    """Gives up the plan that the job would otherwise have only for one that is sure to be better."""
    return ours if usual is None or is_never_slower(ours.plan, usual.plan, guesses) else usual


def disclaimed(outcome: Outcome, guesses: Guesses, call: str, one_hot: str, stacklevel: int) -> Plan:
    """Warns of the guesses, and returns the plan without its bound. `call` and `one_hot` are as for the message."""
    plan = outcome.plan
    message = guesses.message(len(plan), outcome.source, call, one_hot)
    warnings.warn(message, DefaultTrafficWarning, stacklevel=stacklevel + 1)
    report = plan.report and replace(plan.report, history=())
    if report and report.termination == Termination.PROOF:
        report = replace(report, termination=Termination.FINISHED.value)
    return replace(plan, lower_bound_ms=0.0, report=report)
