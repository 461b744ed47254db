"""The buffers that a step of optplan's runtime holds at its peak, beside weights, optimizer state and caches.

Each table's part bounds what it needs at any moment of a step, so their sum bounds the peak. docs/reference/costs.md
lists the parts, and `benchmarks/memory_estimate.py` measures real peaks against them.
"""

import numpy as np

from optplan.models.common.arrays import Floats
from optplan.models.common.enums import ComputeKernel, Device, Exchange, Optimizer, ShardingType
from optplan.models.costs import dense_gradients, replicas
from optplan.models.costs.shard_batch import OPTIMIZERS, ShardBatch, TableColumns
from optplan.models.costs.wire import FP32_BYTES, id_bytes, vector_bytes
from optplan.models.inputs.job import Job
from optplan.models.inputs.topology import Topology

_BAG = 16  # bytes, of this step's batch and the prefetched one together
# Likewise the copies of an id as it travels, and of its weight.
_OWN_ID, _OWN_WEIGHT, _HELD_ID, _HELD_WEIGHT, _SPLIT = 4, 2, 3, 5, 2  # the last comes on top of both for a row split
# Bytes more for an id. A GPU's are not measured, but counted from the arrays that its sorts make.
_SORTED_ID = {Device.CPU: 16, Device.CUDA: 48}  # to update its row
_DISTINCT_ID = {Device.CPU: 28, Device.CUDA: 64}  # to find the distinct ones
_UNPOOLED_ID = 16
_COMMON_COPIES = 3  # of its outputs every rank has room for: themselves, their gradient, and what arrives or leaves
_MARGIN = 1.03  # batches vary around their mean
# On a CPU, malloc and the runtime keep some memory that was freed. A large step makes them give most of it back.
_IDLE_BYTES = 2**20 * np.array([(0, 0), (80, 80), (160, 80), (224, 16)])  # each for a step that needs so much


def common_bytes(job: Job, tables: TableColumns) -> float:
    """What every rank needs, however the tables are sharded."""
    vectors = 2 * output_bytes(tables) + _common_exchange_bytes(job, tables)
    ids = tables.ids * id_bytes(job) * (_OWN_ID + _OWN_WEIGHT * tables.weighted.any()) + tables.bags * _BAG
    to_sort = max(_ids_sorted_in_common(job, OPTIMIZERS[number]) for number in np.unique(tables.optimizer))
    needed = _MARGIN * (float((vectors + ids).sum()) + to_sort * _SORTED_ID[job.topology.device])
    idle = np.interp(needed, *_IDLE_BYTES.T) if job.topology.device is Device.CPU else 0
    return needed + float(idle) + replicas.common_bytes(job, tables)


def held_bytes(batch: ShardBatch) -> Floats:
    """What the rank that holds a shard needs for it, beyond `common_bytes` and `shared_bytes`."""
    tables = batch.tables
    # The lookups' output, or its gradient that waits for the optimizer, and the part of it that is on its way.
    copies = 2.0 * (batch.senders - 1)
    if batch.sends_sums:
        holder, others = _copies_of_sums(batch.job.replica, batch.sharding_type)
        copies = max(holder - others, 0)
    vectors = (copies - _narrow_copies(batch.job)) * batch.vectors / batch.senders
    vectors += (tables.padded_bags - tables.bags) * batch.senders * tables.pooled
    needed = _MARGIN * (vectors * batch.padded_width * FP32_BYTES + _held_id_bytes(batch))
    return np.maximum(needed + dense_gradients.held_bytes(batch), 0) + replicas.held_bytes(batch)


def _held_id_bytes(batch: ShardBatch) -> Floats:
    job, tables, split = batch.job, batch.tables, _SPLIT * batch.sharding_type.splits_rows
    copies = (_HELD_ID if batch.senders > 1 else 1) + split + (_HELD_WEIGHT + split) * tables.weighted
    is_sharded = batch.kernel is not ComputeKernel.DENSE  # or else the rows of all tables may be marked at once
    to_sort = np.maximum(batch.ids - _ids_sorted_in_common(job, batch.optimizer) * is_sharded, 0)
    per_id = copies * id_bytes(job) + _UNPOOLED_ID * ~tables.pooled
    on_its_way = batch.vectors * (1 - 1 / batch.senders) * batch.padded_width * FP32_BYTES  # is free by then
    sorting = np.maximum(to_sort * _SORTED_ID[job.topology.device] - on_its_way, 0)
    return batch.ids * per_id + sorting + tables.bags * batch.senders * _BAG


def _narrow_copies(job: Job) -> float:
    """Gradients are packed in FP32 before they go on a 16-bit wire. A holder sends none for its own shards."""
    return 0.5 * (vector_bytes(job) < FP32_BYTES and job.replica.world_size > 1)


def _ids_sorted_in_common(job: Job, optimizer: Optimizer) -> float:
    """Our loop sorts one table at a time. So all ranks have room for a batch of any, and a shard adds the rest."""
    is_in_loop = job.topology.device is Device.CPU and optimizer is not Optimizer.ROWWISE_ADAGRAD
    return float(job.ids_and_rows[0].max()) * is_in_loop


def shared_bytes(batch: ShardBatch) -> Floats | float:
    """What every rank needs for a shard, beyond `common_bytes`. Among candidates, only row-wise ones need any."""
    shards, tables = batch.shards, batch.own_tables
    part = _MARGIN * shards.rows / tables.rows * shards.width / tables.dim
    if batch.exchange is Exchange.DISTINCT_ROWS:
        beyond = _asking_bytes(batch.job, tables) - _common_exchange_bytes(batch.job, tables)
        # A candidate cannot give room back, since no load of the integer program is negative.
        is_candidate = tables.may_ask_any_holder | (batch.sharding_type is ShardingType.ROW_WISE)
        return part * np.where(is_candidate, np.maximum(beyond, 0), beyond)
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


def _common_exchange_bytes(job: Job, tables: TableColumns) -> Floats:
    """What arrives or leaves, under the exchange that needs most of those which any holder may use."""
    of_outputs = (1 + _narrow_copies(job)) * _arriving_bytes(tables)
    return np.maximum(of_outputs * ~tables.must_ask, _asking_bytes(job, tables) * tables.may_ask_any_holder)


def _asking_bytes(job: Job, tables: TableColumns) -> Floats:
    """Distinct rows arrive, and are stacked unless they are the outputs."""
    rows = tables.distinct * (2 - tables.compact + _narrow_copies(job))
    return rows * _padded_row_bytes(tables) + tables.ids * _DISTINCT_ID[job.topology.device]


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
