"""Which tables may have their distinct rows sent, in place of their outputs."""

from optplan.models.common.enums import Exchange, Runtime, ShardingType
from optplan.models.inputs.constraints import Constraints
from optplan.models.inputs.job import Job, table_bags, table_ids
from optplan.models.inputs.table import Table

_ABOUT_ONE, _FEWER = 1.25, 0.8


def exchanges_of(
    job: Job, table: Table, constraints: Constraints, sharding_type: ShardingType, tries_distinct_rows: bool
) -> tuple[Exchange, ...]:
    """Unless a batch has clearly fewer distinct rows than outputs, they save bytes only over partial sums.

    They are then tried only row-wise, or where that is ruled out on a host, as every rank must keep room for them.
    """
    if sharding_type is ShardingType.DATA_PARALLEL:
        return (Exchange.OUTPUTS,)
    if is_compact(job, table):
        return (Exchange.DISTINCT_ROWS,)
    if constraints.exchanges:
        return constraints.exchanges
    if not (tries_distinct_rows and job.runtime is Runtime.OPTPLAN and _is_sized(job, table)):
        return (Exchange.OUTPUTS,)
    types = constraints.sharding_types or tuple(ShardingType)
    fills_hosts = ShardingType.ROW_WISE not in types and any(kind.fills_host for kind in types)
    outputs = (table_ids if table.is_sequence else table_bags)(table, job.batch_size)
    is_few = job.distinct_ids[job.table_index[table.name]] <= (_ABOUT_ONE if fills_hosts else _FEWER) * outputs
    return tuple(Exchange) if is_few or sharding_type is ShardingType.ROW_WISE else (Exchange.OUTPUTS,)


def is_compact(job: Job, table: Table) -> bool:
    """TorchRec always makes the expanded output."""
    return table.compact and job.runtime is Runtime.OPTPLAN


def may_ask_any_holder(job: Job, table: Table) -> bool:
    """Whether a table may exchange distinct rows under any sharding type, and not only row-wise."""
    constraints = job.constraints_of(table.name)
    return Exchange.DISTINCT_ROWS in exchanges_of(job, table, constraints, ShardingType.TABLE_WISE, True)


def _is_sized(job: Job, table: Table) -> bool:
    """Without a miss-rate curve, only bags of about one id are sure to have hardly more distinct rows than outputs."""
    profile = job.profile_of(table.name)
    is_one_hot = table_ids(table, job.batch_size) <= _ABOUT_ONE * table_bags(table, job.batch_size)
    return is_one_hot or bool(profile and profile.miss_curves)
