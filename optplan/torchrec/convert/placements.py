"""One table's placement, to and from TorchRec's descriptions of it."""

import copy
from dataclasses import replace

import numpy as np
from torchrec.distributed.planner.enumerators import get_partition_by_type
from torchrec.distributed.planner.types import Shard as TorchRecShard
from torchrec.distributed.planner.types import ShardingOption
from torchrec.distributed.sharding_plan import calculate_shard_sizes_and_offsets
from torchrec.distributed.types import CacheParams, ParameterSharding

from optplan.models.common.enums import Exchange, ShardingType
from optplan.models.inputs.constraints import DEFAULT_CACHE_LOAD_FACTOR
from optplan.models.inputs.table import Table
from optplan.models.sharding.placement import Placement, Shard, Shards
from optplan.models.sharding.splits import even_rows, row_shards
from optplan.torchrec.reading.model_tables import ModelTable, nearest_kernel
from optplan.torchrec.reading.sharders import deduplicates


def as_option(table: ModelTable, placement: Placement) -> ShardingOption:
    """An option with these shards and no costs, which keeps all else that the table's constraints ask for."""
    kind, kernel = placement.sharding_type.value, placement.compute_kernel
    same = (o for o in table.options if o.sharding_type == kind and nearest_kernel(o.compute_kernel) is kernel)
    option = copy.copy(next(same, table.options[0]))
    if nearest_kernel(option.compute_kernel) is not kernel:
        option.compute_kernel = kernel.value
    option.sharding_type, option.partition_by = kind, get_partition_by_type(kind)
    shards = placement.shards.array
    if table.is_virtual:
        buckets = getattr(table.config, "total_num_buckets", None) if len(shards) > 1 else None
        sizes, _ = calculate_shard_sizes_and_offsets(option.tensor, len(shards), 1, "row_wise", num_buckets=buckets)
        shards = row_shards(table.table, placement.shards.ranks, [rows for rows, _ in sizes]).array
    option.shards = [TorchRecShard(row[3:], row[1:3], rank=row[0]) for row in shards.tolist()]
    if placement.cache_load_factor not in (None, table.cache_load_factor or DEFAULT_CACHE_LOAD_FACTOR):
        option.cache_params = replace(option.cache_params or CacheParams(), load_factor=placement.cache_load_factor)
    return option


def placement_of_option(table: ModelTable, option: ShardingOption) -> Placement:
    shards = [Shard(shard.rank, shard.offset, shard.size) for shard in option.shards]
    kernel, load_factor = nearest_kernel(option.compute_kernel), option.cache_load_factor or table.cache_load_factor
    return as_planned(table, Placement(table.name, option.sharding_type, kernel, shards, load_factor))


def as_planned(table: ModelTable, placement: Placement) -> Placement:
    """A placement of TorchRec's, with the rows that a virtual table holds and the exchange that the sharder uses."""
    kind, shards = placement.sharding_type, placement.shards.array.copy()
    if table.is_virtual:
        parts = len(shards) // len(placement.shards.column_starts) if kind.splits_rows else 1
        rows = even_rows(table.table.rows, parts)
        shards[:, 1], shards[:, 3] = np.resize(np.cumsum(rows) - rows, len(shards)), np.resize(rows, len(shards))
    return replace(placement, shards=Shards(shards), exchange=exchange_of(table, kind))


def exchange_of(table: ModelTable, kind: ShardingType) -> Exchange:
    return (
        Exchange.DISTINCT_ROWS if deduplicates(table) and kind is not ShardingType.DATA_PARALLEL else Exchange.OUTPUTS
    )


def placement_of_sharding(table: Table, sharding: ParameterSharding, default_load_factor: float | None) -> Placement:
    if sharding.sharding_spec is None:
        shards = [Shard(rank, (0, 0), (table.rows, table.dim)) for rank in sharding.ranks]
    else:
        rectangles = zip(sharding.ranks, sharding.sharding_spec.shards, strict=True)
        shards = [Shard(rank, shard.shard_offsets, shard.shard_sizes) for rank, shard in rectangles]
    load_factor = getattr(sharding.cache_params, "load_factor", None) or default_load_factor
    return Placement(table.name, sharding.sharding_type, nearest_kernel(sharding.compute_kernel), shards, load_factor)
