"""Plans for `shard`. Where the traffic is unknown, it gives up a known plan only for one that is sure to be better."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torchrec.distributed.planner.types import PlannerError

from optplan.models.common.errors import InvalidInput
from optplan.models.costs.checker import check
from optplan.models.costs.registry import cost_model_of
from optplan.models.inputs.job import JOB_OPTIONS, Job
from optplan.models.inputs.table import Table
from optplan.models.inputs.topology import Topology
from optplan.plan import Plan
from optplan.planning.optimize import as_job, optimize
from optplan.store.replay import as_store, cost_model_for
from optplan.torchrec.fallback.guessed_traffic import KEPT, OURS, Outcome, covers, disclaimed, safer, stored_outcome
from optplan.torchrec.fallback.stock_search import DEFAULT_WORK, stock_placements
from optplan.torchrec.reading.default_traffic import Guesses

_CALL = "model = shard(model, topology, ..., profile=profile)"
_ONE_HOT = "If you know the pooling factors, give them to optplan.optimize, and pass its plan."


def careful_plan(topology: Topology, tables: Sequence[Table], **options: Any) -> Plan:
    """Takes the keywords of `optimize`. Unless it gets a `time_limit`, a restart ends in the same plan."""
    guessed_batch_size = "batch_size" not in options
    job = as_job(topology, tables, **{key: options.pop(key) for key in JOB_OPTIONS if key in options})
    if "time_limit" not in options:
        options.setdefault("work_limit", DEFAULT_WORK)
    unknown = [table.name for table in job.tables if job.profile_of(table.name) is None]
    if not unknown and not guessed_batch_size:
        return optimize(job, **options)
    guesses = Guesses(unknown, job.batch_size if guessed_batch_size else None, len(unknown) == len(tables))
    store, previous = as_store(options.pop("store", None)), options.get("previous")
    outcome = stored_outcome(store, cost_model_for(store, job), previous) if store else None
    if outcome is None:
        ours = optimize(job, **options)
        outcome = safer(Outcome(ours, OURS), _usual(ours, previous), guesses)
        if store:
            store.put(outcome.plan)
    return disclaimed(outcome, guesses, _CALL, _ONE_HOT, stacklevel=5)


def _usual(ours: Plan, previous: Plan | None) -> Outcome | None:
    """The plan that the job would otherwise have, if that suits it."""
    with suppress(InvalidInput, PlannerError):
        model = cost_model_of(ours.job).with_replicas(ours.replicas)
        if previous is None:
            placements, source = stock_placements(_one_replica(ours)), "The plan is TorchRec's"
        elif covers(previous, model.job):
            placements, source = tuple(previous[table.name] for table in model.job.tables), KEPT
        else:
            return None
        return Outcome(Plan(model.job, placements, check(model, placements), key_order=ours.key_order), source)
    return None


def _one_replica(plan: Plan) -> Job:
    return replace(plan.job, topology=plan.job.topology.replica(plan.replicas), replicas=1)
