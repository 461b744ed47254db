"""How many bytes a shard takes: TorchRec 1.8.0's estimate, raised wherever FBGEMM allocates more."""

from typing import NamedTuple

import numpy as np

from optplan.models.common.arrays import Flags, Floats
from optplan.models.common.enums import ComputeKernel, Device, Memory, Optimizer
from optplan.models.costs import id_map
from optplan.models.costs.cache import cache_slots, has_miss_curve, scratch_rows
from optplan.models.costs.shard_batch import ShardBatch
from optplan.models.inputs.table import Table

CACHE_TAG_BYTES = 16
_KEY_VALUE_TAG_BYTES = 37  # a slot's part of the map from rows, its last use, its pins and whether it has changed

DENSE_GRADIENT_BYTES = 128 * 2**20  # the runtime makes a larger gradient in blocks of half as much
BLOCK_BYTES = {Device.CPU: 2**23, Device.CUDA: 2**26}  # of a sum that needs a copy; a GPU's calls cost more
STATE_BYTES = 4  # optimizer state is FP32, whatever the weights are
STATES_PER_WEIGHT = {Optimizer.SGD: 0, Optimizer.ROWWISE_ADAGRAD: 0, Optimizer.ADAGRAD: 1, Optimizer.ADAM: 2}
SCALE_AND_BIAS_BYTES = 4
_CUDA_ROW_ALIGNMENT = 16
_QUANT_TABLE_ALIGNMENT = 128
_CACHE_INDEX_BYTES_PER_ROW = 4
_PIPELINE_LOCK_BYTES = 4
_ROWS_PER_INDEX_PAGE = 512
_FILE_OVERHEAD_BYTES = 2**14  # a shard's headers, and the rounding of its files to blocks


class ShardMemory(NamedTuple):
    """Each shard's bytes: all that it needs of each memory, and the part that is weights and optimizer state.

    `shared` is what it needs of the fast memory of every rank, wherever it is.
    """

    used: dict[Memory, Floats]
    state: Floats
    shared: Floats | float = 0.0


def shard_memory(batch: ShardBatch, buffers: Floats) -> ShardMemory:
    """`buffers` is what a step needs for each shard in fast memory."""
    memory = _rows_memory(batch, buffers)
    if batch.tables.raw.any():
        memory.used[Memory.DDR] = memory.used.get(Memory.DDR, 0) + np.ceil(id_map.map_bytes(batch))
    return memory


def stored_bytes_per_row(table: Table, optimizer: Optimizer) -> int:
    """A whole row's weights and optimizer state, and its part of any map of raw ids."""
    width = table.dim + -table.dim % table.dtype.width_multiple
    states = width * STATES_PER_WEIGHT[optimizer] + (optimizer is Optimizer.ROWWISE_ADAGRAD)
    beside = SCALE_AND_BIAS_BYTES if table.dtype.is_integer else states * STATE_BYTES
    return width * table.dtype.bits // 8 + beside + id_map.BYTES_PER_ROW * table.is_raw


def _rows_memory(batch: ShardBatch, buffers: Floats) -> ShardMemory:
    fast, rows = batch.job.replica.fast_memory, batch.shards.rows.astype(np.float64)
    buffers = np.ceil(buffers) * (rows > 0)
    if batch.kernel is ComputeKernel.QUANT:
        # Only integer rows have a scale and a bias, but TorchRec counts them for all.
        state = _quantised_bytes(batch, has_scale=batch.tables.element_bytes <= 1)
        return ShardMemory({fast: _quantised_bytes(batch, has_scale=True) + buffers}, state)
    state = rows * (weight_bytes_per_row(batch) + optimizer_bytes_per_row(batch))
    match batch.kernel:
        case ComputeKernel.FUSED_UVM | ComputeKernel.FUSED_UVM_CACHING:
            # FBGEMM keeps row-wise state on the GPU. TorchRec counts it on the host, so it is counted in both.
            on_gpu = rows * _row_state_bytes(batch) + (_managed_cache_bytes(batch) if batch.kernel.is_cached else 0)
            used = {Memory.HBM: on_gpu + buffers, Memory.DDR: state}
        case ComputeKernel.KEY_VALUE:
            used = _key_value_bytes(batch, state, buffers)
        case _:
            used = {fast: state + buffers}
    return ShardMemory(used, state)


def dense_gradient_bytes(batch: ShardBatch) -> Floats:
    """A data-parallel table's whole gradient. FP16 rows are looked up through an FP32 copy."""
    copies = np.where(batch.tables.element_bytes < 4, 2, 1) * (batch.kernel is ComputeKernel.DENSE)
    return batch.shards.rows * batch.padded_width * STATE_BYTES * copies


def weight_bytes_per_row(batch: ShardBatch) -> Floats:
    return batch.padded_width * batch.tables.element_bytes


def optimizer_bytes_per_row(batch: ShardBatch) -> Floats:
    return batch.padded_width * STATES_PER_WEIGHT[batch.optimizer] * STATE_BYTES + _row_state_bytes(batch)


def fetched_bytes_per_row(batch: ShardBatch) -> Floats:
    """What a cache miss reads. FBGEMM keeps the row-wise state of a managed table on the GPU."""
    stays = _row_state_bytes(batch) if batch.kernel.is_managed else 0
    return weight_bytes_per_row(batch) + optimizer_bytes_per_row(batch) - stays


def _row_state_bytes(batch: ShardBatch) -> int:
    """Row-wise Adagrad keeps one float for a row in each of its column shards."""
    return STATE_BYTES if batch.optimizer is Optimizer.ROWWISE_ADAGRAD else 0


def _managed_cache_bytes(batch: ShardBatch) -> Floats:
    tag_bytes = CACHE_TAG_BYTES + _PIPELINE_LOCK_BYTES * has_miss_curve(batch)
    slot_bytes = weight_bytes_per_row(batch) + optimizer_bytes_per_row(batch) + tag_bytes
    return cache_slots(batch) * slot_bytes + batch.shards.rows * _CACHE_INDEX_BYTES_PER_ROW


def _key_value_bytes(batch: ShardBatch, state: Floats, buffers: Floats) -> dict[Memory, Floats]:
    """The cache and its scratch pad are in fast memory, their tags on the host, and the index of rows on the SSD."""
    rows = batch.shards.rows
    slots = cache_slots(batch) + scratch_rows(batch)
    tags = slots * _KEY_VALUE_TAG_BYTES + np.ceil(rows / _ROWS_PER_INDEX_PAGE)
    # TorchRec counts the tags on the SSD, so they are counted there too.
    index = rows * (np.where(rows < 2**32, 4, 8) + CACHE_TAG_BYTES * batch.shards.cache_load_factor)
    files = state + np.ceil(index) + _FILE_OVERHEAD_BYTES * (rows > 0)
    cached = slots * fetched_bytes_per_row(batch) + buffers
    if batch.job.replica.device is Device.CUDA:
        return {Memory.HBM: cached, Memory.DDR: tags, Memory.SSD: files}
    return {Memory.DDR: cached + tags, Memory.SSD: files}


def _quantised_bytes(batch: ShardBatch, has_scale: Flags | bool) -> Floats:
    row_bytes: Floats = weight_bytes_per_row(batch) + np.where(has_scale, SCALE_AND_BIAS_BYTES, 0.0)
    if batch.job.replica.device is Device.CUDA:
        row_bytes = _round_up(row_bytes, _CUDA_ROW_ALIGNMENT)
    return _round_up(batch.shards.rows * row_bytes, _QUANT_TABLE_ALIGNMENT)


def _round_up(amount: Floats, multiple: np.ndarray | int) -> Floats:
    return np.ceil(amount / multiple) * multiple
