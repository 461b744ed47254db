"""What it costs to average the replicas' weights and optimizer state, spread over the steps between two averagings."""

import numpy as np

from optplan.models.common.arrays import Flags, Floats, Ints
from optplan.models.common.enums import Device, Optimizer, ShardingType
from optplan.models.costs import collectives, wire
from optplan.models.costs.memory import DENSE_GRADIENT_BYTES, STATES_PER_WEIGHT
from optplan.models.costs.shard_batch import ShardBatch, TableColumns
from optplan.models.inputs.job import Job

_PASSES = 4  # the rows are gathered into a buffer, and scattered back
_CALLS = 3  # two say how many rows were touched and which, and one sums them
_COPIES = 1.25  # of a block of rows: itself, and the piece that is being gathered
_LISTED_ID_BYTES = 28  # with the work of dropping its repeats
_MOST_LISTED_IDS = 2**22  # beyond this many, and twice those that were distinct, the lists lose their repeats


def averages(job: Job) -> bool:
    return job.replica_count > 1 and not job.inference


def replicas_in_a_pod(job: Job) -> int:
    return max(job.topology.ranks_per_pod // job.replica.world_size, 1)


def is_whole_cheaper(
    job: Job, rows: Ints, row_bytes: Floats | Ints, most: Floats | Ints, total: Floats | Ints
) -> Flags:
    """Whether a shard is averaged whole, given the most rows that one replica touched and the sum over all.

    The runtime decides this before it sends any id. An all-gather sends half of what an all-reduce does.
    """
    return most * row_bytes + total * wire.id_bytes(job) / 2 >= rows * row_bytes


def averaged_bytes(batch: ShardBatch) -> tuple[Floats, Floats]:
    """For each step, the values that each shard all-reduces with its copies, and the ids that it sends to each.

    Those are of the rows that any copy touched. A data-parallel table is averaged whole. No padding travels.
    """
    job, rows, optimizer = batch.job, batch.shards.rows, batch.optimizer
    values = batch.shards.width * (1 + STATES_PER_WEIGHT[optimizer]) + (optimizer is Optimizer.ROWWISE_ADAGRAD)
    row_bytes = values * wire.FP32_BYTES
    touched, own = (batch.distinct_rows(each.world_size * job.sync_every) for each in (job.topology, job.replica))
    is_whole = is_whole_cheaper(job, rows, row_bytes, own, own * job.replica_count)
    is_whole |= batch.sharding_type is ShardingType.DATA_PARALLEL
    summed, listed = np.where(is_whole, rows, touched) * row_bytes, np.where(is_whole, 0, own) * wire.id_bytes(job)
    return summed / job.sync_every, listed / job.sync_every


def held_bytes(batch: ShardBatch) -> Floats | float:
    """The memory for each shard's touched ids, and for its rows unless they fill whole blocks on the average rank."""
    job = batch.job
    if not averages(job):
        return 0.0
    rows = 0.0 if _fills_blocks(job) else np.minimum(averaged_bytes(batch)[0] * job.sync_every, DENSE_GRADIENT_BYTES)
    listed = np.minimum(batch.ids * job.sync_every, batch.ids + 2 * batch.distinct_rows(batch.senders * job.sync_every))
    return _copies(job) * rows + _LISTED_ID_BYTES * listed * (batch.sharding_type is not ShardingType.DATA_PARALLEL)


def common_bytes(job: Job, tables: TableColumns) -> float:
    """The memory for one whole block, and for the repeats among the listed ids."""
    if not averages(job):
        return 0.0
    repeats = min(float(tables.ids.sum()) * (job.sync_every - 1), _MOST_LISTED_IDS)
    return _copies(job) * DENSE_GRADIENT_BYTES * _fills_blocks(job) + _LISTED_ID_BYTES * repeats


def _copies(job: Job) -> float:
    """On CPUs, a sum within pods and then across them receives another."""
    return _COPIES + (job.topology.device is Device.CPU and 1 < replicas_in_a_pod(job) < job.replica_count)


def _fills_blocks(job: Job) -> bool:
    """A batch of each replica alone touches this much, and no table is averaged in less than it touches."""
    widths = np.array([table.dim for table in job.tables])
    return bool(job.distinct_ids @ widths * wire.FP32_BYTES >= DENSE_GRADIENT_BYTES)


def sync_ms(batch: ShardBatch) -> Floats:
    job, (summed, listed) = batch.job, averaged_bytes(batch)
    per_byte = _all_reduce(job).per_byte + _PASSES / job.topology.fast_bandwidth
    return 1000 * (summed + listed * job.replica_count / 2) * per_byte


def sync_latency_ms(job: Job) -> float:
    return 1000 * _CALLS * _all_reduce(job).latency / job.sync_every


def agreement_ms(job: Job) -> float:
    """In every step the replicas tell each other whether any has refused its batch."""
    return 1000 * _all_reduce(job).latency


def _all_reduce(job: Job) -> collectives.Seconds:
    return collectives.all_reduce(job.topology, job.replica_count, replicas_in_a_pod(job))
