"""Narrows each table's options so that TorchRec runs any choice among them correctly."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from torchrec.distributed.planner.types import ShardingOption

from optplan.models.common.enums import ComputeKernel, Device, Pooling, ShardingType
from optplan.models.common.errors import InvalidInput
from optplan.models.inputs.topology import Topology
from optplan.torchrec.reading.model_tables import ModelTable, by_collection, nearest_kernel
from optplan.torchrec.reading.shapes import DIVIDED_LATER, ROW_WISE_MEAN, Collection


def with_safe_options(tables: Sequence[ModelTable], topology: Topology) -> list[ModelTable]:
    """Raises `InvalidInput` for a table that is left with none."""
    return [table for members in by_collection(tables) for table in _narrowed_collection(members, topology)]


def _narrowed_collection(tables: list[ModelTable], topology: Topology) -> list[ModelTable]:
    collection = Collection([table.table for table in tables], tables[0].options[0].batch_size, topology)

    def own_fault(table: ModelTable, option: ShardingOption) -> str | None:
        if option.dependency is not None:
            return "optplan cannot keep an embedding tower's tables on one host; use TorchRec's planner for towers"
        if option.compute_kernel == ComputeKernel.DENSE and option.sharding_type != ShardingType.DATA_PARALLEL:
            return "TorchRec takes the dense kernel only for data-parallel tables"
        if topology.device is Device.CPU and nearest_kernel(option.compute_kernel).is_managed:
            return "managed memory needs CUDA"  # the sharders of managed-collision modules offer it anyway
        return collection.type_fault(table.table, ShardingType(option.sharding_type))

    tables = [_narrowed(table, own_fault) for table in tables]
    means = [table for table in tables if table.table.pooling is Pooling.MEAN]
    must_divide = any(all(option.sharding_type in DIVIDED_LATER for option in table.options) for table in means)

    def mean_fault(table: ModelTable, option: ShardingOption) -> str | None:
        """No mean table is split by rows, unless one must be: then all of the tables are."""
        if must_divide:
            return None if collection.suits_row_wise_mean(table.table, option.sharding_type) else ROW_WISE_MEAN
        return ROW_WISE_MEAN if table.table.pooling is Pooling.MEAN and option.sharding_type in DIVIDED_LATER else None

    if means and len(tables) > 1:
        tables = [_narrowed(table, mean_fault) for table in tables]
    return _with_one_sequence_width(tables)


def _narrowed(table: ModelTable, fault_of: Callable[[ModelTable, ShardingOption], str | None]) -> ModelTable:
    faults = {id(option): fault for option in table.options if (fault := fault_of(table, option))}
    options = [option for option in table.options if id(option) not in faults]
    if not options:
        reasons = "; ".join(dict.fromkeys(faults.values()))
        raise InvalidInput(f"table {table.name!r} has no sharding that can run: {reasons}")
    return replace(table, options=options)


def _with_one_sequence_width(tables: list[ModelTable]) -> list[ModelTable]:
    """An `EmbeddingCollection` takes one width for all its column shards: the widest that TorchRec gives any table."""
    widths = {
        table.name: option.shards[0].size[1]
        for table in tables
        for option in table.options
        if table.table.is_sequence and option.sharding_type == ShardingType.COLUMN_WISE
    }
    common = max(widths.values()) if len(widths) > 1 else None
    return [replace(table, column_width=common) if table.name in widths else table for table in tables]
