"""Plans for `shard`. Where the traffic is unknown, it gives up a known plan only for one that is sure to be better."""

import warnings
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
from optplan.models.sharding.placement import Placement
from optplan.plan import Plan
from optplan.planning.optimize import as_job, optimize
from optplan.store import PlanStore
from optplan.store.replay import cost_model_for
from optplan.torchrec.fallback.scenarios import is_never_slower
from optplan.torchrec.fallback.stock_search import DEFAULT_WORK, stock_placements
from optplan.torchrec.fallback.unproved import stored_plan, without_bound
from optplan.torchrec.reading.default_traffic import DefaultTrafficWarning, Guesses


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
    store = options.pop("store", None)
    store = store if isinstance(store, PlanStore | None) else PlanStore(store)
    plan = None if store is None or "previous" in options else stored_plan(store, cost_model_for(store, job))
    source = "The plan is the store's"
    if plan is None:
        plan, source = _safer(optimize(job, **options), options.get("previous"), guesses)
        if store is not None:
            store.put(plan)
    call = "model = shard(model, topology, ..., profile=profile)"
    one_hot = "If you know the pooling factors, give them to optplan.optimize, and pass its plan."
    warnings.warn(guesses.message(len(tables), source, call, one_hot), DefaultTrafficWarning, stacklevel=4)
    return without_bound(plan)


def _safer(ours: Plan, previous: Plan | None, guesses: Guesses) -> tuple[Plan, str]:
    """Ours, or the plan that the job would otherwise have, with a clause that says which."""
    with suppress(InvalidInput, PlannerError):  # that plan does not suit the job, so there is no choice
        model = cost_model_of(ours.job).with_replicas(ours.replicas)
        placements = _kept(previous, ours) if previous else stock_placements(_one_replica(ours))
        baseline = Plan(model.job, placements, check(model, placements), key_order=ours.key_order)
        if not is_never_slower(ours, baseline, guesses):
            return baseline, "The previous plan is kept" if previous else "The plan is TorchRec's"
    return ours, "The plan is for these guesses"


def _kept(previous: Plan, ours: Plan) -> tuple[Placement, ...]:
    ranks = [(plan.replicas, plan.job.topology.world_size) for plan in (previous, ours)]
    if ranks[0] != ranks[1] or not all(name in previous for name in ours):
        raise InvalidInput("the previous plan is for other ranks or tables")
    return tuple(previous[table.name] for table in ours.job.tables)


def _one_replica(plan: Plan) -> Job:
    return replace(plan.job, topology=plan.job.topology.replica(plan.replicas), replicas=1)
