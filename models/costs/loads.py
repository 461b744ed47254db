"""The one loop that prices shards. Candidates, plans, `explain` and the calibration's fit all go through it."""

from collections.abc import Iterator
from typing import NamedTuple

from optplan.models.common.arrays import Floats, Ints
from optplan.models.costs.cost_model import CostModel, Setup
from optplan.models.costs.memory import ShardMemory
from optplan.models.costs.shard_batch import ShardBatch, ShardColumns, batches
from optplan.models.step.perf_models import phase_times
from optplan.models.step.phases import PhaseKey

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
    perf_model = model.job.perf_model
    for index, batch in batches(model.job, shards, model.table_columns):
        shared = model.shared_times(batch)
        yield BatchLoads(
            index,
            batch,
            held=phase_times(perf_model, model.shard_times(batch)),
            shared=phase_times(perf_model, shared) if shared else {},
            fixed={setup: phase_times(perf_model, times) for setup, times in model.fixed_times(batch).items()},
            memory=model.memory(batch),
        )
