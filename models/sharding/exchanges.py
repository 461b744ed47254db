"""Which tables may have their distinct rows sent, in place of their outputs."""

from optplan.models.common.enums import Exchange, Runtime, ShardingType
from optplan.models.inputs.constraints import Constraints
from optplan.models.inputs.job import Job, table_bags, table_ids
from optplan.models.inputs.table import Table

_ABOUT_ONE = 1.25


def exchanges_of(
    job: Job, table: Table, constraints: Constraints, sharding_type: ShardingType, tries_distinct_rows: bool
) -> tuple[Exchange, ...]:
    """Where a batch has more distinct rows than outputs, they can save bytes only over a row split's partial sums."""
    if sharding_type is ShardingType.DATA_PARALLEL:
        return (Exchange.OUTPUTS,)
    if is_compact(job, table):
        return (Exchange.DISTINCT_ROWS,)
    if constraints.exchanges:
        return constraints.exchanges
    is_worth_trying = _has_few_rows(job, table) or (sharding_type is ShardingType.ROW_WISE and _has_curve(job, table))
    is_tried = is_worth_trying and tries_distinct_rows and job.runtime is Runtime.OPTPLAN
    return tuple(Exchange) if is_tried else (Exchange.OUTPUTS,)


def is_compact(job: Job, table: Table) -> bool:
    """TorchRec always makes the expanded output."""
    return table.compact and job.runtime is Runtime.OPTPLAN


def may_ask_any_holder(job: Job, table: Table) -> bool:
    """Whether a table may exchange distinct rows under any sharding type, and not only row-wise."""
    constraints = job.constraints_of(table.name)
    return Exchange.DISTINCT_ROWS in exchanges_of(job, table, constraints, ShardingType.TABLE_WISE, True)


def _has_few_rows(job: Job, table: Table) -> bool:
    """Without a miss-rate curve, only bags of about one id are sure to have hardly more distinct rows than outputs."""
    ids, bags = table_ids(table, job.batch_size), table_bags(table, job.batch_size)
    if not _has_curve(job, table):
        return ids <= _ABOUT_ONE * bags
    return table.is_sequence or bool(job.distinct_ids[job.table_index[table.name]] <= _ABOUT_ONE * bags)


def _has_curve(job: Job, table: Table) -> bool:
    profile = job.profile_of(table.name)
    return profile is not None and bool(profile.miss_curves)
