"""The buffers that a step of optplan's runtime holds at its peak, beside weights, optimizer state and caches.

Each table's part bounds what it needs at any moment of a step, so their sum bounds the peak. docs/reference/costs.md
lists the parts, and `benchmarks/memory_estimate.py` measures real peaks against them.
"""

import numpy as np

from optplan.models.common.arrays import Floats
from optplan.models.common.enums import Device, Exchange, ShardingType
from optplan.models.costs import replicas
from optplan.models.costs.memory import DENSE_GRADIENT_BYTES, dense_gradient_bytes
from optplan.models.costs.shard_batch import ShardBatch, TableColumns
from optplan.models.costs.wire import FP32_BYTES
from optplan.models.inputs.job import Job
from optplan.models.inputs.topology import Topology

# Bytes for each id or bag, of this step's batch and the prefetched one together.
_OWN_ID, _DISTINCT_ID, _WEIGHT, _BAG = 40, 40, 12, 24
_HELD_ID, _SPLIT_ID, _HELD_ROW_ID = 16, 8, 32  # the last two come on top for a row split, and for unpooled rows
_DENSE_COPIES = 2  # the gradient, and what the all-reduce receives
_COMMON_COPIES = 3  # of its outputs every rank has room for: themselves, their gradient, and what arrives or leaves
_MARGIN = 1.03  # batches vary around their mean
_IDLE_BYTES = 48 * 2**20  # on a CPU, malloc and the runtime keep up to this much that was freed


def common_bytes(job: Job, tables: TableColumns) -> float:
    """What every rank needs, however the tables are sharded."""
    vectors = 2 * output_bytes(tables) + _arriving_bytes(tables) + _asking_bytes(tables) * tables.may_ask_any_holder
    ids = tables.ids * (_OWN_ID + _WEIGHT * tables.weighted) + tables.bags * _BAG
    needed = _MARGIN * float((vectors + ids).sum())
    idle = min(needed, _IDLE_BYTES) if job.topology.device is Device.CPU else 0
    return needed + idle + replicas.common_bytes(job, tables)


def held_bytes(batch: ShardBatch) -> Floats:
    """What the rank that holds a shard needs for it, beyond `common_bytes` and `shared_bytes`."""
    tables, row_bytes = batch.tables, batch.padded_width * FP32_BYTES
    received = _HELD_ID + _SPLIT_ID * batch.sharding_type.splits_rows + _WEIGHT * tables.weighted
    per_id = received * (batch.sharding_type is not ShardingType.DATA_PARALLEL) + _HELD_ROW_ID * ~tables.pooled
    ids = batch.ids * per_id + tables.bags * batch.senders * _BAG
    # The lookups' output, or its gradient that waits for the optimizer, and the part of it that is on its way.
    copies = 2.0 * (batch.senders - 1)
    if batch.sends_sums:
        holder, others = _copies_of_sums(batch.job.replica, batch.sharding_type)
        copies = max(holder - others, 0)
    vectors = (
        copies * batch.vectors / batch.senders + (tables.padded_bags - tables.bags) * batch.senders * tables.pooled
    )
    gradient = dense_gradient_bytes(batch)
    gradient = np.where(gradient > DENSE_GRADIENT_BYTES, DENSE_GRADIENT_BYTES, _DENSE_COPIES * gradient)
    # A data-parallel table is averaged once its gradient is done with, but one of its copies may still lie idle.
    averaging = np.maximum(replicas.held_bytes(batch) - gradient / _DENSE_COPIES, 0)
    return _MARGIN * (vectors * row_bytes + ids) + gradient + averaging


def shared_bytes(batch: ShardBatch) -> Floats | float:
    """What every rank needs for a shard, beyond `common_bytes`. Among candidates, only row-wise ones need any."""
    shards, tables = batch.shards, batch.own_tables
    part = _MARGIN * shards.rows / tables.rows * shards.width / tables.dim
    if batch.exchange is Exchange.DISTINCT_ROWS:
        return part * _asking_bytes(tables) * ~tables.may_ask_any_holder
    if batch.sends_sums:
        _, others = _copies_of_sums(batch.job.replica, batch.sharding_type)
        return part * _arriving_bytes(tables) * (others - _COMMON_COPIES)
    return 0.0


def output_bytes(tables: TableColumns) -> Floats:
    """The outputs of a rank's batch, as the user gets them."""
    return _output_rows(tables) * tables.dim * FP32_BYTES


def _output_rows(tables: TableColumns) -> Floats:
    return np.select([tables.pooled, tables.compact], [tables.bags, tables.distinct], tables.ids)


def _arriving_bytes(tables: TableColumns) -> Floats:
    return _output_rows(tables) * _padded_row_bytes(tables)


def _asking_bytes(tables: TableColumns) -> Floats:
    """What distinct rows take beyond the outputs that would arrive: they arrive, and are stacked."""
    rows = np.where(tables.compact, 0, np.maximum(2 * tables.distinct - _output_rows(tables), 0))
    return rows * _padded_row_bytes(tables) + tables.ids * _DISTINCT_ID


def _padded_row_bytes(tables: TableColumns) -> Floats:
    return (np.ceil(tables.dim / tables.width_multiple) * tables.width_multiple * FP32_BYTES).astype(np.float64)


def _copies_of_sums(topology: Topology, sharding_type: ShardingType) -> tuple[int, int]:
    """The most copies of its own outputs that a holder of a pooled row shard has at once, and that any other rank has.

    A holder makes partial sums for every rank. It swaps those for other pods with the relays of its own, which send
    one sum on.
    """
    ranks, near = topology.world_size, topology.ranks_per_pod
    pods, is_everywhere = ranks // near, sharding_type is ShardingType.ROW_WISE
    relayed, outgoing = (pods - 1) * (near - 1), near + pods - 2
    incoming = outgoing if is_everywhere else near - 1
    holder = ranks + 2 + max(2 * relayed, relayed + outgoing, outgoing + incoming - 1)
    if not is_everywhere:
        return holder, _COMMON_COPIES
    as_relay = max(near + 2 * pods - 2, (near + 1) * (pods - 1)) if relayed else 0
    return holder, max(2 + max(outgoing, as_relay), _COMMON_COPIES)
