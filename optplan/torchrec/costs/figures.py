"""TorchRec's estimates of a sharding option, as an array of figures."""

from collections.abc import Iterable

import numpy as np
from torchrec.distributed.planner.types import ShardingOption

from optplan.models.common.arrays import Floats
from optplan.models.common.enums import ComputeKernel, Memory
from optplan.models.common.errors import InvalidInput
from optplan.models.inputs.constraints import DEFAULT_CACHE_LOAD_FACTOR
from optplan.models.inputs.job import Job
from optplan.torchrec.reading.kernels import cache_load_factor, nearest_kernel
from optplan.torchrec.reading.model_tables import ModelTable
from optplan.torchrec.reading.optimizers import optimizer_of

TIMES = ("prefetch", "fwd_compute", "fwd_comms", "bwd_comms", "bwd_compute")  # TorchRec's path has no input dist


def shard_costs(job: Job, table: ModelTable, options: Iterable[ShardingOption]) -> list[Floats]:
    """For each option, a row for each shard: the `TIMES`, and then the bytes of each memory."""
    optimizer, costs = optimizer_of(table), []
    for option in options:
        homes = _homes_of_state(job, table, option)
        rows = []
        for shard in option.shards:
            perf, storage = shard.perf, shard.storage
            if perf is None or storage is None:
                raise InvalidInput(f"table {table.name!r}: the enumerator must estimate both perf and storage")
            state = optimizer.uncounted_bytes(option.tensor, *shard.size)
            used = [getattr(storage, memory) + int(state * homes.get(memory, 0)) for memory in Memory]
            rows.append(
                [perf.prefetch_compute, perf.fwd_compute, perf.fwd_comms, perf.bwd_comms, perf.bwd_compute, *used]
            )
        costs.append(np.array(rows, dtype=np.float64))
        if (pieces := len({shard.offset[1] for shard in option.shards})) > 1:
            # Solvers take pieces to be alike. If a user's estimator tells them apart, each counts as the dearest.
            costs[-1] = np.tile(costs[-1].reshape(pieces, -1, len(rows[0])).max(axis=0), (pieces, 1))
    return costs


def _homes_of_state(job: Job, table: ModelTable, option: ShardingOption) -> dict[Memory, float]:
    """The part of a shard's fused optimizer state that is in each memory."""
    match nearest_kernel(option.compute_kernel) if not job.inference else None:
        case ComputeKernel.FUSED:
            return {job.topology.fast_memory: 1}
        case ComputeKernel.FUSED_UVM:
            return {Memory.DDR: 1}
        case ComputeKernel.FUSED_UVM_CACHING:
            return {Memory.DDR: 1, Memory.HBM: cache_load_factor(table) or DEFAULT_CACHE_LOAD_FACTOR}
        case ComputeKernel.KEY_VALUE if option.compute_kernel == ComputeKernel.KEY_VALUE:  # not a virtual table
            return {Memory.SSD: 1}
    return {}
