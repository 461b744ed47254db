"""The memory that it takes to sum the gradients of data-parallel tables over the ranks, and to apply them."""

import numpy as np

from optplan.models.common.arrays import Floats
from optplan.models.common.enums import ComputeKernel, Device, Optimizer
from optplan.models.costs.memory import BLOCK_BYTES, DENSE_GRADIENT_BYTES, dense_gradient_bytes
from optplan.models.costs.shard_batch import ShardBatch
from optplan.models.costs.wire import FP32_BYTES
from optplan.models.inputs.job import Job, table_bags, table_ids
from optplan.models.inputs.table import Table

GATHERED_COPIES = 3  # of all ranks' batches are held at once, where those take the place of an all-reduce
_TO_SPARE = 2  # since only some of the tables may be data-parallel, and batches vary
# Of a large gradient: the last, the next, the room to sum and apply it, and a short one that malloc keeps.
_BLOCKS = 3.5  # Adam marks rows in one more
_SORTED_ID_BYTES = 48  # for each id of such a gradient


def held_bytes(batch: ShardBatch) -> Floats | float:
    if batch.kernel is not ComputeKernel.DENSE:
        return 0.0
    topology, with_copy = batch.job.replica, dense_gradient_bytes(batch)
    whole, outputs = (rows * batch.padded_width * FP32_BYTES for rows in (batch.shards.rows, batch.vectors))
    if topology.device is Device.CUDA:  # where autograd makes one more, and FP16 rows need their FP32 copy
        small = whole + with_copy
    elif topology.ranks_per_pod == topology.world_size:
        small = whole * (1 + gathering_share(batch.job))
    else:
        small = whole + np.minimum(whole, BLOCK_BYTES[Device.CPU])
    blocks, is_reordered = (
        _BLOCKS + (batch.optimizer is Optimizer.ADAM),
        batch.tables.pooled & (batch.tables.features > 1),
    )
    large = blocks * DENSE_GRADIENT_BYTES / 2 + outputs * is_reordered + _SORTED_ID_BYTES * batch.ids
    return np.where(with_copy > DENSE_GRADIENT_BYTES, large, small)


def gathering_share(job: Job) -> float:
    """The room for all ranks' batches of some data-parallel tables, as a part of their gradients.

    Only CPUs on one host gather them, and only where that takes less room than the gradients. A GPU would stall for
    the sizes, and a network is modelled.
    """
    topology = job.replica
    small = [table for table in job.tables if table.rows * table.dim * FP32_BYTES <= DENSE_GRADIENT_BYTES]
    if topology.device is not Device.CPU or not 1 < topology.world_size == topology.ranks_per_pod or not small:
        return 0.0
    needed = GATHERED_COPIES * topology.world_size * sum(batch_values(table, job.batch_size) for table in small)
    share = needed / sum(table.rows * table.dim for table in small)
    return min(_TO_SPARE * share, 1.0) if share <= 1 else 0.0


def batch_values(table: Table, batch_size: int) -> float:
    """Counts the ids of one rank's batch, their weights, the bags, and the values in the gradient of the outputs."""
    ids, bags = table_ids(table, batch_size), table_bags(table, batch_size)
    return ids * (1 + table.weighted) + bags + (ids if table.is_sequence else bags) * table.dim
