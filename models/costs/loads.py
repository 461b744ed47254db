"""The one loop that prices shards. Candidates, plans, `explain` and the calibration's fit all go through it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from optplan.models.common.arrays import Floats, Ints
from optplan.models.common.enums import Exchange, ShardingType
from optplan.models.costs import replicas
from optplan.models.costs.cost_model import CostModel, Setup
from optplan.models.costs.distinct_rows import asking_setup, asking_times
from optplan.models.costs.memory import ShardMemory
from optplan.models.costs.runtimes import runtime_of
from optplan.models.costs.shard_batch import ShardBatch, ShardColumns, batches
from optplan.models.inputs.job import Job
from optplan.models.step.perf_models import CriticalPath, ShardTimes, phase_times
from optplan.models.step.phases import OVERLAPPED, PhaseKey, Stage

PhaseTimes = dict[PhaseKey, Floats]


class BatchLoads(NamedTuple):
    """What a batch of shards adds to each phase and memory.

    Attributes:
        positions: Where the batch's shards are among all those given.
        held: The milliseconds of each shard on the rank that holds it.
        shared: The milliseconds of each shard on every rank.
        fixed: For each setup that the batch needs, its milliseconds on every rank.
    """

    positions: Ints
    batch: ShardBatch
    held: PhaseTimes
    shared: PhaseTimes
    fixed: dict[Setup, PhaseTimes]
    memory: ShardMemory


def batch_loads(model: CostModel, shards: ShardColumns) -> Iterator[BatchLoads]:
    job, phases = model.job, partial(_phases, model)

    def of_setup(times: ShardTimes) -> PhaseTimes:
        """A setup that all modules and types share must have one time, even if a user's perf model tells them apart."""
        if model.merges_collectives:
            is_sharded = times.sharding_type is not ShardingType.DATA_PARALLEL
            kind = ShardingType.TABLE_WISE if is_sharded else ShardingType.DATA_PARALLEL
            times = replace(times, module=job.tables[0].module, sharding_type=kind)
        return phases(times)

    for index, batch in batches(model.job, shards, model.table_columns):
        held = phases(model.shard_times(batch))
        shared = [times] if (times := model.shared_times(batch)) else []
        fixed = {setup: of_setup(times) for setup, times in model.fixed_times(batch).items()}
        # Neither TorchRec's formulas nor a calibration cover these two, so every model has the same for them.
        if batch.exchange is Exchange.DISTINCT_ROWS:
            shared.append(asking_times(batch))
            fixed[*runtime_of(job).scope(batch), batch.exchange] = of_setup(asking_setup(batch))
        if job.replica_count > 1:
            fixed["replicas",] = phases(batch.times(1, input_dist=replicas.agreement_ms(job)))
        if replicas.averages(job):
            held[PhaseKey(Stage.REPLICA_SYNC)] = replicas.sync_ms(batch)
            fixed[Stage.REPLICA_SYNC,] = {PhaseKey(Stage.REPLICA_SYNC): np.array([replicas.sync_latency_ms(job)])}
        shared_phases = sum_by_phase([{}, *(phases(times) for times in shared)])
        yield BatchLoads(index, batch, held, shared_phases, fixed, model.memory(batch))


def sum_by_phase(parts: Sequence[PhaseTimes]) -> PhaseTimes:
    total = dict(parts[0])
    for part in parts[1:]:
        total |= {key: total.get(key, 0) + ms for key, ms in part.items()}
    return total


def is_overlapped(job: Job, phase: PhaseKey) -> bool:
    return job.pipelined and phase.stage in OVERLAPPED


def _phases(model: CostModel, times: ShardTimes) -> PhaseTimes:
    phases = _by_perf_model(model.job, times)
    if not model.merges_collectives:
        return phases
    return sum_by_phase([{}, *({key.merged(): ms} for key, ms in phases.items())])


def _by_perf_model(job: Job, times: ShardTimes) -> PhaseTimes:
    """Applies the job's perf model. What a pipelined job overlaps keeps phases of its own, under any perf model."""
    if not job.pipelined:
        return phase_times(job.perf_model, times)
    overlapped = {key: ms for key, ms in phase_times(CriticalPath(), times).items() if is_overlapped(job, key)}
    exposed = replace(times, input_dist=0 * times.input_dist, prefetch=0 * times.prefetch)
    return phase_times(job.perf_model, exposed) | overlapped
