"""What is sent between ranks. The runtime sends exactly this, and the cost models and the memory estimate count it.

The functions of a batch give each shard's bytes to or from all ranks together, its own included.
"""

from optplan.models.common.arrays import Floats
from optplan.models.common.enums import ShardingType, Wire
from optplan.models.costs.shard_batch import ShardBatch
from optplan.models.inputs.job import Job

FP32_BYTES = 4


def vector_bytes(job: Job) -> int:
    """The bytes of one element of an output or a gradient, whatever the type of its table."""
    return FP32_BYTES if job.wire in (None, Wire.FP32) else 2


def id_bytes(job: Job) -> int:
    """The bytes of an id. A bag's length and an id's weight travel in the same message, and are as wide."""
    return 4 if job.id_limit < 2**31 else 8


def input_bytes(batch: ShardBatch) -> Floats:
    """The ids, weights and lengths that a shard receives. Each column shard gets its own copy."""
    tables = batch.tables
    values = batch.ids * (1 + tables.weighted) + tables.bags * batch.senders * tables.pooled
    return values * id_bytes(batch.job) * _is_sharded(batch)


def output_bytes(batch: ShardBatch) -> Floats:
    """The vectors that a shard sends. As many bytes of gradients come back."""
    return batch.vectors * batch.padded_width * vector_bytes(batch.job) * _is_sharded(batch)


def all_reduced_bytes(batch: ShardBatch) -> Floats:
    """The gradient of a data-parallel table, which is summed over the ranks."""
    return batch.shards.rows * batch.padded_width * FP32_BYTES * (not _is_sharded(batch) and not batch.job.inference)


def _is_sharded(batch: ShardBatch) -> bool:
    return batch.sharding_type is not ShardingType.DATA_PARALLEL
