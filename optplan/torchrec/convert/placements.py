"""One table's placement, to and from TorchRec's descriptions of it."""

import copy
from dataclasses import replace

from torchrec.distributed.planner.enumerators import get_partition_by_type
from torchrec.distributed.planner.types import Shard as TorchRecShard
from torchrec.distributed.planner.types import ShardingOption
from torchrec.distributed.types import CacheParams, ParameterSharding

from optplan.models.inputs.constraints import DEFAULT_CACHE_LOAD_FACTOR
from optplan.models.inputs.table import Table
from optplan.models.sharding.placement import Placement, Shard
from optplan.torchrec.reading.model_tables import ModelTable, nearest_kernel


def as_option(table: ModelTable, placement: Placement) -> ShardingOption:
    """An option with these shards and no costs, which keeps all else that the table's constraints ask for."""
    kind, kernel = placement.sharding_type.value, placement.compute_kernel
    same = (o for o in table.options if o.sharding_type == kind and nearest_kernel(o.compute_kernel) is kernel)
    option = copy.copy(next(same, table.options[0]))
    if nearest_kernel(option.compute_kernel) is not kernel:
        option.compute_kernel = kernel.value
    option.sharding_type, option.partition_by = kind, get_partition_by_type(kind)
    option.shards = [TorchRecShard(row[3:], row[1:3], rank=row[0]) for row in placement.shards.array.tolist()]
    if placement.cache_load_factor not in (None, table.cache_load_factor or DEFAULT_CACHE_LOAD_FACTOR):
        option.cache_params = replace(option.cache_params or CacheParams(), load_factor=placement.cache_load_factor)
    return option


def placement_of_sharding(table: Table, sharding: ParameterSharding, default_load_factor: float | None) -> Placement:
    if sharding.sharding_spec is None:
        shards = [Shard(rank, (0, 0), (table.rows, table.dim)) for rank in sharding.ranks]
    else:
        rectangles = zip(sharding.ranks, sharding.sharding_spec.shards, strict=True)
        shards = [Shard(rank, shard.shard_offsets, shard.shard_sizes) for rank, shard in rectangles]
    load_factor = getattr(sharding.cache_params, "load_factor", None) or default_load_factor
    return Placement(table.name, sharding.sharding_type, nearest_kernel(sharding.compute_kernel), shards, load_factor)
