"""The buffers that a step of optplan's runtime holds at its peak, beside weights, optimizer state and caches."""

import numpy as np

from optplan.models.common.arrays import Floats
from optplan.models.common.enums import Exchange, ShardingType
from optplan.models.costs.memory import DENSE_GRADIENT_BYTES, dense_gradient_bytes
from optplan.models.costs.shard_batch import ID_BYTES, ShardBatch, TableColumns
from optplan.models.costs.wire import FP32_BYTES
from optplan.models.inputs.job import Job


def common_bytes(job: Job, tables: TableColumns) -> Floats:
    """What every rank needs for each table, however it is sharded: its batch's outputs, rows and their gradients."""
    return (output_bytes(tables) + _row_bytes(tables) * tables.may_ask_any_holder) * _passes(job)


def held_bytes(batch: ShardBatch) -> Floats:
    """What the rank that holds a shard needs for it: the ids that arrive, and the vectors that leave."""
    vectors = batch.vectors * batch.padded_width * FP32_BYTES * _passes(batch.job)
    return batch.ids * ID_BYTES + vectors + np.minimum(dense_gradient_bytes(batch), DENSE_GRADIENT_BYTES)


def shared_bytes(batch: ShardBatch) -> Floats | float:
    """What every rank needs for a shard, beyond `common_bytes`. Among candidates, only row-wise ones need any."""
    shards, tables = batch.shards, batch.tables
    part = shards.rows / tables.rows * shards.width / tables.dim
    if batch.exchange is Exchange.DISTINCT_ROWS:
        return part * _row_bytes(tables) * ~tables.may_ask_any_holder * _passes(batch.job)
    if batch.sends_sums and batch.sharding_type is ShardingType.ROW_WISE:
        return part * output_bytes(tables) * batch.senders
    return 0.0


def output_bytes(tables: TableColumns) -> Floats:
    """The outputs of a rank's batch, as the user gets them."""
    vectors = np.select([tables.pooled, tables.compact], [tables.bags, tables.distinct], tables.ids)
    return vectors * tables.dim * FP32_BYTES


def _row_bytes(tables: TableColumns) -> Floats:
    return tables.distinct * tables.dim * FP32_BYTES


def _passes(job: Job) -> int:
    return 1 if job.inference else 2
