"""What it costs to average the replicas' weights and optimizer state, spread over the steps between two averagings."""

import numpy as np

from optplan.models.common.arrays import Floats
from optplan.models.costs import collectives, wire
from optplan.models.costs.memory import optimizer_bytes_per_row
from optplan.models.costs.shard_batch import ShardBatch
from optplan.models.inputs.job import Job

_PASSES = 4  # the rows are gathered into a buffer, and scattered back
_CALLS = 2  # one says which rows were touched, and one sums them


def averages(job: Job) -> bool:
    return job.replica_count > 1 and not job.inference


def replicas_in_a_pod(job: Job) -> int:
    return max(job.topology.ranks_per_pod // job.replica.world_size, 1)


def averaged_bytes(batch: ShardBatch) -> Floats:
    """What each shard all-reduces with its copies, for each step: the rows that any touched, or all if that is less."""
    job = batch.job
    row_bytes = batch.padded_width * wire.FP32_BYTES + optimizer_bytes_per_row(batch)
    touched, own = (batch.distinct_rows(each.world_size * job.sync_every) for each in (job.topology, job.replica))
    row_ids = own * wire.id_bytes(job) * job.replica_count / 2  # an all-gather sends half of what an all-reduce does
    return np.minimum(touched * row_bytes + row_ids, batch.shards.rows * row_bytes) / job.sync_every


def sync_ms(batch: ShardBatch) -> Floats:
    per_byte = _all_reduce(batch.job).per_byte + _PASSES / batch.job.topology.fast_bandwidth
    return 1000 * averaged_bytes(batch) * per_byte


def sync_latency_ms(job: Job) -> float:
    return 1000 * _CALLS * _all_reduce(job).latency / job.sync_every


def _all_reduce(job: Job) -> collectives.Seconds:
    return collectives.all_reduce(job.topology, job.replica_count, replicas_in_a_pod(job))
