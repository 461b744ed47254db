"""What asking for distinct rows adds to every rank: it finds its distinct ids, and pools or expands their rows itself.

The holder's side needs no formula of its own, as `ShardBatch` shows it to a cost model as a sequence table.
"""

from dataclasses import replace

from optplan.models.common.enums import ComputeKernel, Exchange, ShardingType
from optplan.models.costs import hardware_model as hardware
from optplan.models.costs.shard_batch import ShardBatch
from optplan.models.step.perf_models import ShardTimes


def asking_times(batch: ShardBatch) -> ShardTimes:
    """The work is that of a lookup in a local table. Each shard bears its part of the table's area.

    A compact table's rows are handed over as they are.
    """
    shards, tables = batch.shards, batch.own_tables
    whole = replace(shards, first_row=0 * shards.rows, rows=tables.rows, width=tables.dim)
    kind = ShardingType.DATA_PARALLEL, ComputeKernel.FUSED, Exchange.OUTPUTS
    local = ShardBatch(batch.job, batch.module, *kind, whole, tables, tables)
    ms = 1000 * (shards.rows / tables.rows) * (shards.width / tables.dim)
    expanding = ms * ~tables.compact
    return batch.times(
        None,
        input_dist=ms * tables.ids * hardware.SORT_PER_ID / batch.job.topology.fast_bandwidth,
        fwd_compute=expanding * hardware.lookup_seconds(local),
        bwd_compute=expanding * hardware.gradient_seconds(local) * (not batch.job.inference),
    )


def asking_setup(batch: ShardBatch) -> ShardTimes:
    """Finding the distinct ids takes a sort of its own."""
    backward = hardware.TBE_BACKWARD_US * (not batch.job.inference)
    return batch.times(
        1, input_dist=hardware.SORT_US / 1000, fwd_compute=hardware.TBE_FORWARD_US / 1000, bwd_compute=backward / 1000
    )
