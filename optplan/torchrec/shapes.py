"""The placements that TorchRec 1.8 accepts and then gets wrong. None of them is ever handed to it."""

from optplan.models.enums import ComputeKernel, Device, Pooling, ShardingType
from optplan.models.job import Job
from optplan.models.placement import Placement
from optplan.models.pricing import is_uneven
from optplan.models.table import Table


def type_fault(table: Table, sharding_type: str) -> str | None:
    """Why TorchRec cannot run this table with this sharding type, wherever its shards go."""
    if sharding_type == ShardingType.GRID_SHARD and table.pooling is Pooling.MEAN:
        return "TorchRec adds up the means of a grid's row shards, instead of taking one mean"
    if table.dim % 4 and sharding_type != ShardingType.DATA_PARALLEL and not table.dtype.is_integer:
        return f"TorchRec does not pad, and FBGEMM's fused kernels need a dim that is a multiple of 4, not {table.dim}"
    return None


def placement_fault(job: Job, placement: Placement) -> str | None:
    if is_uneven(job, placement):
        return "TorchRec gives wrong numbers for row-wise shards that are uneven, and crashes if some ranks have none"
    if placement.compute_kernel is ComputeKernel.KEY_VALUE:
        if job.topology.device is Device.CPU:
            return "on a CPU the key_value kernel is optplan's own row cache, which TorchRec does not have"
        ranks = [shard.rank for shard in placement.shards]
        if placement.sharding_type is ShardingType.COLUMN_WISE and len(set(ranks)) < len(ranks):
            return "TorchRec's key_value kernel takes only one of a table's column shards on a rank"
    return type_fault(job.table(placement.table), placement.sharding_type)
