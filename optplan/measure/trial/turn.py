"""One plan's turn on the ranks: it is built, timed and released, so that the tables are never held twice."""

import gc
import logging
import os
import socket
import tempfile
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch

from optplan.measure.clock import Task, time_once
from optplan.measure.steal import StealMeter
from optplan.measure.timing import embeddings_to_time
from optplan.measure.workload import DenseLayers, Workload, fresh_batches
from optplan.models.common.enums import Device, Runtime
from optplan.models.common.errors import InvalidInput
from optplan.models.common.units import format_bytes
from optplan.models.inputs.job import Job
from optplan.plan import Plan
from optplan.runtime.comm.ranks import Ranks
from optplan.runtime.inputs.batch import Batch

RUNS = 3


@dataclass(frozen=True)
class Rules:
    """What is the same for every plan.

    Args:
        timeout: The seconds after which a turn has failed.
        steps: In each of a turn's timed runs. They follow each other without a barrier, as in training.
        deduplicates: Whether TorchRec de-duplicates the ids of sequence tables.
    """

    device: Device
    rounds: int
    steps: int
    warm_up: int
    timeout: float
    storage_dir: str | None = None
    dense: DenseLayers = DenseLayers(0)  # noqa: RUF009
    deduplicates: bool = False


class Turn(NamedTuple):
    """A step's milliseconds on the slowest rank, in the median run, and the part of the time that was stolen."""

    ms: float
    steal: float


def take_turn(plan: Plan, runtime: Runtime, rules: Rules) -> Turn:
    """Every rank must call it, and gets the same result."""
    logging.disable(logging.WARNING)  # TorchRec has much to say, on every rank and in every turn
    try:
        with warnings.catch_warnings(action="ignore"), ExitStack() as stack:
            if rules.device is Device.CPU:
                _require_room(plan)
            return _time(replace(plan, job=on_device(plan.job, rules.device)), runtime, rules, stack)
    finally:
        logging.disable(logging.NOTSET)
        gc.collect()  # sharded modules refer to themselves
        torch.cuda.empty_cache()


def on_device(job: Job, device: Device) -> Job:
    """A job for GPUs may be tried on CPU ranks."""
    with warnings.catch_warnings(action="ignore"):  # of odd bandwidths, once more
        return job.but(topology=replace(job.topology, device=device))


def require_memory(needed: int) -> None:
    """Refuses what this machine cannot hold, before the kernel kills some process for it."""
    if needed > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise InvalidInput(
            f"the tables need {format_bytes(needed)} of a host that has {format_bytes(memory)}; "
            "`optplan bench` runs a job scaled down"
        )


def _require_room(plan: Plan) -> None:
    ranks, host = Ranks(), socket.gethostname()
    is_here = np.equal(ranks.gather(host), host)
    require_memory(int(np.add(plan.hbm_bytes, plan.ddr_bytes)[is_here].sum()))


def _time(plan: Plan, runtime: Runtime, rules: Rules, stack: ExitStack) -> Turn:
    # No batch comes twice, or a cache would hold all of its rows. Those of a run are drawn before its clock starts.
    source, drawn = fresh_batches(plan.job), deque[Batch]()
    batches: Iterator[Batch] = iter(lambda: drawn.popleft() if drawn else next(source), None)
    workload, ranks = Workload(plan.job, batches, rules.dense), Ranks()
    step = _step(plan, runtime, workload, rules, stack)

    def run(steps: int) -> None:
        for _ in range(steps):
            step()

    run(rules.warm_up)
    seconds, meter = [], StealMeter()
    for _ in range(RUNS):
        drawn.extend(islice(source, rules.steps))
        seconds.append(time_once(lambda: run(rules.steps), workload.device, ranks))
    return Turn(1000 * float(np.median(np.max(ranks.gather(seconds), axis=0))) / rules.steps, meter.read())


def _step(plan: Plan, runtime: Runtime, workload: Workload, rules: Rules, stack: ExitStack) -> Task:
    if runtime is Runtime.TORCHREC:
        from optplan.measure.torchrec_step import torchrec_step  # TorchRec need not be installed

        return torchrec_step(plan, workload, rules.deduplicates)
    folder = None
    if rules.storage_dir is not None:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="optplan-trial-", dir=rules.storage_dir))
    return workload.step_of(stack.enter_context(closing(embeddings_to_time(plan, storage_dir=folder))))
