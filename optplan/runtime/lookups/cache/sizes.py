"""The sizes that the planner counted for a plan's `key_value` shards."""

from collections.abc import Sequence

import numpy as np

from optplan.models.common.enums import ComputeKernel
from optplan.models.costs.cache import scratch_rows
from optplan.models.costs.shard_batch import batches, shard_columns
from optplan.models.inputs.job import Job
from optplan.models.sharding.placement import Placement


def planned_scratch_rows(job: Job, placements: Sequence[Placement]) -> dict[str, list[int]]:
    """For each `key_value` table, the rows of each shard's scratch pad."""
    cached = [placement for placement in placements if placement.compute_kernel is ComputeKernel.KEY_VALUE]
    if not cached:
        return {}
    shards = shard_columns(job, cached)[1]
    rows = np.zeros(len(shards.rows), np.int64)
    for index, batch in batches(job, shards):
        rows[index] = scratch_rows(batch)
    by_table = np.split(rows, np.cumsum([len(placement.shards) for placement in cached])[:-1])
    return {placement.table: sizes.tolist() for placement, sizes in zip(cached, by_table, strict=True)}
