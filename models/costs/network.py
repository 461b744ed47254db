"""The bytes that each rank sends to other hosts in a step. Hosts that share an NVLink domain count as one."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from optplan.models.common.arrays import Floats, Ints
from optplan.models.common.enums import ShardingType
from optplan.models.costs import replicas, wire
from optplan.models.costs.runtimes import runtime_of
from optplan.models.costs.shard_batch import ShardBatch, batches, shard_columns
from optplan.models.inputs.job import Job
from optplan.models.sharding.placement import Placement


def network_bytes(job: Job, placements: Sequence[Placement]) -> Floats:
    """The averaging of replicas is spread over the steps from one to the next."""
    world_size, near = job.replica.world_size, job.replica.ranks_per_pod
    sent = np.zeros(world_size)
    if job.topology.ranks_per_pod == job.topology.world_size:
        return np.tile(sent, job.replica_count)
    one_copy = [
        replace(each, shards=each.shards[:1]) if each.sharding_type is ShardingType.DATA_PARALLEL else each
        for each in placements
    ]
    ranks, shards = shard_columns(job, one_copy)
    for positions, batch in batches(job, shards):
        sent += all_reduce_share(world_size, near) * wire.all_reduced_bytes(batch).sum()
        sent += _exchanged(batch, ranks[positions])
        if replicas.averages(job):
            (summed, listed), copies = replicas.averaged_bytes(batch), job.replica_count
            together = replicas.replicas_in_a_pod(job)
            averaged = summed * all_reduce_share(copies, together) + listed * (copies - together)
            is_everywhere = batch.sharding_type is ShardingType.DATA_PARALLEL
            sent += averaged.sum() if is_everywhere else np.bincount(ranks[positions], averaged, world_size)
    return np.tile(sent, job.replica_count)


def all_reduce_share(ranks: int, near: int) -> float:
    """The part of an all-reduce's buffer that each rank sends out of its pod, which has `near` of the ranks."""
    return 2 * max(1 - near / ranks, 0) / near


def _exchanged(batch: ShardBatch, holders: Ints) -> Floats:
    """The ids, outputs and gradients of these shards, by the rank that sends them. An empty shard takes no part."""
    world_size, near = batch.job.replica.world_size, batch.job.replica.ranks_per_pod
    pods, filled = world_size // near, batch.shards.rows > 0
    holders, pod = holders[filled], holders[filled] // near
    runtime, backward = runtime_of(batch.job), not batch.job.inference
    inputs, outputs = (amounts(batch)[filled] / world_size for amounts in (runtime.input_bytes, wire.output_bytes))
    if runtime.rings(batch):  # all of a table's sums but a rank's own leave each pod, and so do their gradients
        ring = outputs[batch.shards.first_row[filled] == 0].sum() * (world_size - 1) / near * (pods > 1)
        to_pod = np.bincount(pod, inputs, pods)
        return ring * (1 + backward) + (to_pod.sum() - to_pod).repeat(near)
    if batch.sends_sums:  # one sum leaves each pod for each block of columns, and all of the pod's ranks share that
        outputs *= (batch.shards.first_row[filled] == 0) | (np.diff(pod, prepend=-1) != 0)
        forward = np.bincount(pod, outputs, pods).repeat(near) * (pods - 1)
    else:
        forward = np.bincount(holders, outputs, world_size) * (world_size - near)
    to_pod = np.bincount(pod, inputs + outputs * backward, pods)
    return forward + (to_pod.sum() - to_pod).repeat(near)
