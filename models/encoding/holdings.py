"""What a table takes of each memory under each of its kernels, however it is split."""

from typing import NamedTuple

import numpy as np

from optplan.models.common.arrays import Floats
from optplan.models.common.enums import ComputeKernel, Exchange, ShardingType
from optplan.models.costs.cost_model import CostModel
from optplan.models.costs.shard_batch import EXCHANGES, KERNELS, SHARDING_TYPES, ShardColumns, batches
from optplan.models.encoding.split_loads import memory_order
from optplan.models.sharding.candidates import home_memory
from optplan.models.sharding.splits import Split

_ROUNDED_UP = 2  # bytes, in the buffers of a shard
_LINEAR_KERNELS = (ComputeKernel.FUSED, ComputeKernel.FUSED_UVM, ComputeKernel.DENSE)


class Holding(NamedTuple):
    """The bytes of a table with the kernel, cache and exchange of `split`. Each array has an element for each memory.

    Attributes:
        whole: Of the table on one rank, or of all its copies.
        least: No split takes less on all ranks together.
        row_size, shard_size: A row shard takes the first for each row, and the second once.
        shared: What every rank needs for a row split, whichever ranks have its shards.
        is_linear: Whether that is exact. Caches round up, and skewed ids favour some rows.
    """

    split: Split
    whole: Floats
    least: Floats
    row_size: Floats
    shard_size: Floats
    shared: Floats
    is_linear: bool


def holdings_of(model: CostModel, splits: list[tuple[Split, ...]]) -> list[list[Holding]]:
    job, world_size, memories = model.job, model.job.replica.world_size, memory_order(model.job)
    examples = [{(s.kernel, s.cache_load_factor, s.exchange): s for s in reversed(each)}.values() for each in splits]
    pairs = [(table, split) for table, each in enumerate(examples) for split in reversed(each)]
    table = np.array([table for table, _ in pairs])
    rows, dim = model.table_columns.rows[table], model.table_columns.dim[table]
    is_copied = np.array([split.sharding_type is ShardingType.DATA_PARALLEL for _, split in pairs])
    kind = np.where(is_copied, *map(SHARDING_TYPES.index, (ShardingType.DATA_PARALLEL, ShardingType.ROW_WISE)))
    codes = [(KERNELS.index(split.kernel), EXCHANGES.index(split.exchange)) for _, split in pairs]
    (kernel, exchange), cached = np.array(codes).T, np.array([split.cache_load_factor for _, split in pairs])

    whole_pod = np.full(len(pairs), job.replica.ranks_per_pod)

    def priced(height: np.ndarray, uneven: np.ndarray) -> tuple[Floats, Floats, Floats]:
        (used, shared), state = np.zeros((2, len(pairs), len(memories))), np.zeros(len(pairs))
        shards = ShardColumns(table, kind, kernel, 0 * rows, height, dim, cached, uneven, exchange, whole_pod)
        for index, batch in batches(job, shards, model.table_columns):
            memory = model.memory(batch)
            state[index], shared[index, memories.index(job.replica.fast_memory)] = memory.state, memory.shared
            for name, amounts in memory.used.items():
                used[index, memories.index(name)] = amounts
        return used * np.where(is_copied, world_size, 1)[:, None], state, shared

    (whole, state, shared), (one_row, *_) = priced(rows, rows > 0), priced(rows * 0 + 1, rows > 0)
    least, *_ = priced(rows, rows >= world_size**2)  # an even split of fewer rows sends some ids to empty shards
    row_size = ((whole - one_row) / np.maximum(rows - 1, 1)[:, None]).clip(0)
    shard_size = (one_row - row_size - _ROUNDED_UP).clip(0)
    holdings: list[list[Holding]] = [[] for _ in splits]
    for n, (index, split) in enumerate(pairs):
        is_linear = split.kernel in _LINEAR_KERNELS and split.exchange is Exchange.OUTPUTS
        is_linear &= not model.rows_matter[index]
        if not is_linear:  # only the weights and their state are sure to add up
            least[n] = [state[n] * (memory is home_memory(job, split.kernel)) for memory in memories]
        holdings[index].append(Holding(split, whole[n], least[n], row_size[n], shard_size[n], shared[n], is_linear))
    return holdings
