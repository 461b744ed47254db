"""The kinds of legal placement that are no candidates, and that a plan's bound therefore says nothing of."""

from collections.abc import Sequence
from enum import StrEnum

from optplan.models.common.enums import Device, Exchange, Pooling, Runtime, ShardingType
from optplan.models.inputs.job import Job
from optplan.models.inputs.table import Table
from optplan.models.sharding.exchanges import exchanges_of
from optplan.models.sharding.last_resorts import LastResort
from optplan.models.sharding.placement import Placement
from optplan.models.sharding.splits import COLUMN_STEP


class LeftOut(StrEnum):
    ROWS = "other uneven rows"
    MEANS = "row splits of mean tables"
    COLUMN_SPLITS = "column splits"
    WIDTHS = "other column widths"
    DISTINCT_ROWS = "distinct rows for more tables"
    OFFLOADING = "offloading"
    CACHES = "other cache sizes"


def left_out(job: Job, placements: Sequence[Placement]) -> list[LeftOut]:
    """A last resort that these placements take was among the candidates."""
    taken = {resort for resort in LastResort if any(resort.is_taken_by(job, each) for each in placements)}
    kinds = {kind for table in job.tables for kind in _of_table(job, table, taken)}
    return [kind for kind in LeftOut if kind in kinds]


def _of_table(job: Job, table: Table, taken: set[LastResort]) -> set[LeftOut]:
    allowed, topology = job.constraints_of(table.name), job.replica
    types = set() if allowed.group or topology.world_size == 1 else set(allowed.sharding_types or ShardingType)
    is_ours = job.runtime is Runtime.OPTPLAN
    columns = any(kind.splits_columns for kind in types) and table.dim % COLUMN_STEP == 0 and table.dim > COLUMN_STEP
    keeps_columns = LastResort.COLUMN_SPLITS not in taken and LastResort.COLUMN_SPLITS.applies_to(job, table)
    has_slow_memory = topology.ssd != 0 or (topology.device is Device.CUDA and topology.ddr != 0)
    may_offload = has_slow_memory and not job.inference
    may_offload &= any(kernel.is_offloaded for kernel in allowed.compute_kernels) if allowed.compute_kernels else True
    stays = LastResort.OFFLOADING not in taken and LastResort.OFFLOADING.applies_to(job, table)
    stays &= job.priced_by != "torchrec"
    exchanges = exchanges_of(job, table, allowed, ShardingType.TABLE_WISE, job.priced_by == "hardware")
    kinds = {
        LeftOut.ROWS: is_ours and ShardingType.ROW_WISE in types,
        LeftOut.MEANS: not is_ours and table.pooling is Pooling.MEAN and any(kind.splits_rows for kind in types),
        LeftOut.COLUMN_SPLITS: columns and keeps_columns,
        LeftOut.WIDTHS: columns and not keeps_columns,
        LeftOut.DISTINCT_ROWS: is_ours and not allowed.exchanges and Exchange.DISTINCT_ROWS not in exchanges,
        LeftOut.OFFLOADING: may_offload and stays,
        LeftOut.CACHES: may_offload and not stays and not allowed.cache_load_factor,
    }
    return {kind for kind, is_left_out in kinds.items() if is_left_out}
