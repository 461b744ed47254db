"""What a table of raw ids cannot be."""

from optplan.models.common.enums import ComputeKernel, Runtime, ShardingType
from optplan.models.inputs.job import Job
from optplan.models.inputs.table import Table


def raw_id_fault(job: Job, table: Table, sharding_type: ShardingType, kernel: ComputeKernel) -> str | None:
    """Why this table cannot have this sharding type and kernel, if that is for its raw ids."""
    if not table.is_raw:
        return None
    if job.runtime is Runtime.TORCHREC:
        return "TorchRec's runtime has no tables of raw ids"
    if sharding_type is ShardingType.DATA_PARALLEL or job.replica.world_size < job.topology.world_size:
        return (
            "a table of raw ids has no copies, neither data-parallel nor in replicas, since each would map its own ids"
        )
    if kernel.is_cached:
        return "a table of raw ids has no cache"
    return None
