"""Narrows each table's options so that TorchRec runs any choice among them correctly."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from torch import nn
from torchrec.distributed.planner.types import ShardingOption
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

from optplan.models.common.enums import ComputeKernel, Device, Pooling, ShardingType
from optplan.models.common.errors import InvalidInput
from optplan.models.inputs.job import Job
from optplan.models.inputs.topology import Topology
from optplan.models.sharding.placement import Placement
from optplan.models.sharding.torchrec_shapes import DIVIDED_LATER, ROW_WISE_MEAN, Collection, quantised_fault
from optplan.torchrec.reading.model_tables import ModelTable, by_collection, nearest_kernel
from optplan.torchrec.reading.sharders import keeps_scales_apart

_TYPES_OF_A_PLAIN_BAG = (ShardingType.COLUMN_WISE, ShardingType.DATA_PARALLEL, *DIVIDED_LATER)
_PLAIN_BAG = "TorchRec runs a plain nn.EmbeddingBag only data-parallel, split by rows, or as a single column shard"


def with_safe_options(tables: Sequence[ModelTable], topology: Topology) -> list[ModelTable]:
    """Raises `InvalidInput` for a table that is left with none."""
    return [table for members in by_collection(tables) for table in _narrowed_collection(members, topology)]


def first_fault(tables: Sequence[ModelTable], job: Job, placements: Mapping[str, Placement]) -> str | None:
    """Why TorchRec would crash on these placements, or give wrong numbers. They have the names of `tables`."""
    for members in by_collection(tables):
        placed = [placements[table.name] for table in members]
        for table, placement in zip(members, placed, strict=True):
            kind, widths = placement.sharding_type, [int(block[0, 4]) for block in placement.shards.column_blocks()]
            if fault := _column_fault(table, kind, widths) or _module_fault(table, kind, job.replica):
                return f"table {table.name!r} ({kind}) cannot go to TorchRec: {fault}"
        collection = Collection([job.table(placement.table) for placement in placed], job.batch_size, job.replica)
        in_buckets = {each.table for table, each in zip(members, placed, strict=True) if table.has_buckets}
        if fault := collection.first_fault(job, placed, in_buckets):
            return fault
    return None


def _option_fault(table: ModelTable, option: ShardingOption, topology: Topology) -> str | None:
    kind, kernel = ShardingType(option.sharding_type), nearest_kernel(option.compute_kernel)
    if kernel is ComputeKernel.DENSE and kind is not ShardingType.DATA_PARALLEL:
        return "TorchRec takes the dense kernel only for data-parallel tables"
    if topology.device is Device.CPU and kernel.is_managed:
        return "managed memory needs CUDA"  # the sharders of managed-collision modules offer it anyway
    if table.is_virtual and not (kernel is ComputeKernel.KEY_VALUE or table.constraints.use_virtual_table):
        return "a virtual table needs a virtual-table kernel in its compute_kernels"
    return _column_fault(table, kind, [table.table.dim]) or _module_fault(table, kind, topology)


def _column_fault(table: ModelTable, kind: ShardingType, widths: list[int]) -> str | None:
    if isinstance(table.module, nn.EmbeddingBag) and len(widths) > 1:
        return _PLAIN_BAG
    if table.is_quantised and kind.splits_columns and sum(widths) != getattr(table.config, "embedding_dim", None):
        return "TorchRec counts a quantised row's scale and padding among its columns, which makes the outputs too wide"
    return None


def _module_fault(table: ModelTable, kind: ShardingType, topology: Topology) -> str | None:
    """Why the table's kind of module cannot have this sharding type, although its sharder offers it."""
    on_cpu = topology.device is Device.CPU
    if isinstance(table.module, nn.EmbeddingBag) and kind not in _TYPES_OF_A_PLAIN_BAG:
        return _PLAIN_BAG
    if isinstance(table.module, FusedEmbeddingBagCollection) and kind is ShardingType.DATA_PARALLEL and on_cpu:
        return "on a CPU, TorchRec does not run a FusedEmbeddingBagCollection data-parallel"
    if table.is_virtual and kind is not ShardingType.ROW_WISE:
        return "TorchRec saves and loads only row-wise virtual tables"
    if not table.is_quantised or kind is ShardingType.TABLE_WISE:
        return None
    if kind in (ShardingType.ROW_WISE, ShardingType.COLUMN_WISE) and not keeps_scales_apart(table):
        return "a quantised table is split only by a sharder with quant_state_dict_split_scale_bias in its fused_params"
    return quantised_fault(table.table, kind, topology)


def _narrowed_collection(tables: list[ModelTable], topology: Topology) -> list[ModelTable]:
    collection = Collection([table.table for table in tables], tables[0].options[0].batch_size, topology)

    def own_fault(table: ModelTable, option: ShardingOption) -> str | None:
        kind = ShardingType(option.sharding_type)
        return _option_fault(table, option, topology) or collection.type_fault(table.table, kind)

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
    if isinstance(tables[0].module, nn.EmbeddingBag):
        return [replace(table, column_width=table.table.dim) for table in tables]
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
