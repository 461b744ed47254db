"""One trial from start to end: on ranks that it starts, or on those of a launcher."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

from optplan.display.summary import weight_bytes
from optplan.display.text import counted
from optplan.measure.trial.entrants import Entrant, Solve, choose_entrants
from optplan.measure.trial.launched import LaunchedRanks, describe_error
from optplan.measure.trial.result import Entry, Trial
from optplan.measure.trial.turn import Rules, on_device, require_memory, take_turn
from optplan.measure.workload import DenseLayers
from optplan.models.common.enums import Device, Exchange, Runtime
from optplan.models.common.errors import InvalidInput, OptplanError
from optplan.models.inputs.job import Job
from optplan.models.sharding.candidates import splits_of_tables
from optplan.plan import Plan
from optplan.runtime.launch import LocalRanks

Progress = Callable[[float, str], object]
"""Called before each turn with the part that is done, from 0 to 1, and with whose turn it is."""


def run_trial(
    job: Job,
    solve: Solve,
    rules: Rules,
    *,
    plans: int,
    given: Mapping[str, Plan],
    runtime: str | None,
    launched: LaunchedRanks | None,
    progress: Progress,
) -> Trial:
    """Plans the job, and times up to `plans` of ours beside TorchRec's and those `given`, on one runtime or "both"."""
    runtimes = _runtimes(job, runtime)
    with LocalRanks(1 if launched else job.topology.world_size, rules.device) as local:  # they start on first use
        if launched:
            _check_launch(job, launched.world_size)
        elif rules.device is Device.CPU and not job.topology.ssd:
            require_memory(sum(map(weight_bytes, job.tables)))
        entrants = choose_entrants(job, plans, solve, given, runtimes)
        on_ranks: Callable[..., list[Any]] = partial(launched.run, device=rules.device) if launched else local.run
        return take_turns(partial(on_ranks, timeout=rules.timeout), entrants, runtimes, rules, progress)


def take_turns(
    on_ranks: Callable[..., list[Any]],
    entrants: Sequence[Entrant],
    runtimes: Sequence[Runtime],
    rules: Rules,
    progress: Progress,
) -> Trial:
    """Gives each plan a turn on each runtime in every round, in a new order. Ctrl-C keeps the rounds so far.

    `on_ranks` calls a function on every rank, and starts new ranks after a failure.
    """
    plans = [plan for _, plan, _ in entrants if plan]
    entries = [Entry(name, runtime, plan, absence) for name, plan, absence in entrants for runtime in runtimes]
    try:
        dense = on_ranks(DenseLayers.of, on_device(plans[0].job, rules.device))[0]
    except Exception as error:
        raise OptplanError(f"the ranks cannot start: {describe_error(error)}") from error
    rules = replace(rules, dense=dense, deduplicates=any(map(_deduplicates, plans)))
    order = np.concatenate([np.random.default_rng(seed).permutation(len(entries)) for seed in range(rules.rounds)])
    with suppress(KeyboardInterrupt):
        for done, entry in enumerate(entries[index] for index in order):
            if not entry.failure:
                progress(done / len(order), str(entry))
                try:
                    entry.turns.append(on_ranks(take_turn, entry.plan, entry.runtime, rules)[0])
                except Exception as error:  # whatever stops one plan, the others go on
                    entry.failure = describe_error(error)
    return Trial(plans[0].job, entries, rules)


def _runtimes(job: Job, given: str | None) -> list[Runtime]:
    has_torchrec = find_spec("torchrec") is not None
    if given is None:
        return [Runtime.TORCHREC if has_torchrec and _suits_torchrec(job) else Runtime.OPTPLAN]
    if given != Runtime.OPTPLAN and not has_torchrec:
        raise InvalidInput(f"--runtime {given} needs TorchRec, which is not installed")
    return [Runtime.TORCHREC, Runtime.OPTPLAN] if given == "both" else [Runtime(given)]


def _suits_torchrec(job: Job) -> bool:
    try:
        splits_of_tables(job.but(runtime=Runtime.TORCHREC), drop_absorbed_types=False)
    except InvalidInput:
        return False
    return not job.inference and job.replica_count == 1


def _check_launch(job: Job, size: int) -> None:
    topology = job.topology
    if size != topology.world_size:
        raise InvalidInput(f"the job is for {counted(topology.world_size, 'rank')}, but the launcher started {size:,}")
    if (local := os.environ.get("LOCAL_WORLD_SIZE")) not in (None, str(topology.local_world_size)):
        message = f"the job has local_world_size = {topology.local_world_size}, but this host runs {local} ranks"
        warnings.warn(message, stacklevel=1)


def _deduplicates(plan: Plan) -> bool:
    """Whether a plan asks for a sequence table's distinct rows. TorchRec can, but only for all such tables."""
    return any(table.is_sequence and plan[table.name].exchange is Exchange.DISTINCT_ROWS for table in plan.job.tables)
