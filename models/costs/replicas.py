"""What it costs to average the replicas' weights and optimizer state, spread over the steps between two averagings."""

import numpy as np

from optplan.models.common.arrays import Flags, Floats, Ints
from optplan.models.common.enums import Device, Optimizer, ShardingType
from optplan.models.costs import collectives, wire
from optplan.models.costs.memory import BLOCK_BYTES, STATES_PER_WEIGHT
from optplan.models.costs.shard_batch import OPTIMIZERS, ShardBatch, TableColumns
from optplan.models.inputs.job import Job

_PASSES = 4  # the rows are gathered into a buffer, and scattered back
_CALLS = 3  # two say how many rows were touched and which, and one sums them
PIECES_PER_BLOCK = 8
_ROUNDING_COPIES = 9  # of a piece of FP16 rows, for the noise that rounds their mean
_LISTED_ID_BYTES = 28  # with the work of dropping its repeats
_ROWS_PER_LISTED_ID = 4  # with more ids than that, a rank marks the rows instead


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
    """The memory for each shard's record of touched rows, and for those that the other replicas send."""
    job = batch.job
    if not averages(job) or batch.sharding_type is ShardingType.DATA_PARALLEL:
        return 0.0
    listed = batch.shards.rows / _ROWS_PER_LISTED_ID if _marks_rows(job) else batch.ids * job.sync_every
    joined = job.replica_count * batch.distinct_rows(batch.senders * job.sync_every)
    return _LISTED_ID_BYTES * np.maximum(listed, joined)


def _marks_rows(job: Job) -> bool:
    """A rank's list is bounded both by its ids and by its rows. This says which bound is less for the whole job."""
    ids, rows = job.ids_and_rows.sum(axis=1)
    return bool(rows / _ROWS_PER_LISTED_ID < ids * job.replica.world_size * job.sync_every)


def common_bytes(job: Job, tables: TableColumns) -> float:
    """The memory for a block of rows and the piece in hand. On CPUs, a sum within pods first receives another block."""
    if not averages(job):
        return 0.0
    device, states = job.topology.device, np.array([STATES_PER_WEIGHT[each] for each in OPTIMIZERS])[tables.optimizer]
    everything = wire.FP32_BYTES * float(tables.rows @ (tables.dim * (1.0 + states) + 1))
    blocks = 1 + (device is Device.CPU and 1 < replicas_in_a_pod(job) < job.replica_count)
    pieces = _ROUNDING_COPIES if (tables.element_bytes < wire.FP32_BYTES).any() else 1
    block = BLOCK_BYTES[device]
    return blocks * min(block, everything) + pieces * min(block / PIECES_PER_BLOCK, everything)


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
