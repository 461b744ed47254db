"""The placements that TorchRec 1.8 lacks, or accepts and then gets wrong. None of them is ever handed to it."""

from collections import Counter, defaultdict
from collections.abc import Container, Sequence

from optplan.models.common.enums import ComputeKernel, Device, Exchange, Pooling, ShardingType
from optplan.models.inputs.job import Job
from optplan.models.inputs.table import Table
from optplan.models.inputs.topology import Topology
from optplan.models.sharding.placement import Placement
from optplan.models.sharding.splits import even_rows, is_uneven, span_of

# A mean table of these types is summed, and TorchRec then divides all of its collection's output by the bags' lengths,
# sparing only the sum tables of these types.
DIVIDED_LATER = (ShardingType.ROW_WISE, ShardingType.TABLE_ROW_WISE)
ROW_WISE_MEAN = (
    "beside a mean table that is split by rows, TorchRec gives wrong numbers for every table of the collection that "
    "is neither row-wise nor table-row-wise, and for sum tables that share a feature"
)
UNEVEN_ROWS = "TorchRec gives wrong numbers for uneven row-wise shards, and crashes if some ranks have none"
KEY_VALUE_ON_CPU = "on a CPU the key_value kernel is optplan's own row cache, which TorchRec does not have"
KEY_VALUE_COLUMNS = "TorchRec's key_value kernel takes only one of a table's column shards on a rank"


def collections_of(job: Job) -> list[list[Table]]:
    """A module is several collections where TorchRec cannot hold its tables in one.

    It keeps weighted and unweighted tables apart, and sequence tables of each width.
    """
    groups = defaultdict(list)
    for table in job.tables:
        groups[table.module, table.weighted, table.dim if table.is_sequence else 0].append(table)
    return list(groups.values())


def torchrec_fault(job: Job, placements: Sequence[Placement]) -> str | None:
    """Why TorchRec cannot run a job's placements as they are, if it cannot."""
    by_name = {placement.table: placement for placement in placements}
    for tables in collections_of(job):
        own = [by_name[table.name] for table in tables]
        if fault := Collection(tables, job.batch_size, job.replica).first_fault(job, own):
            return fault
        for table, placement in zip(tables, own, strict=True):
            if fault := exchange_fault(table, placement.exchange):
                return f"table {table.name!r} cannot go to TorchRec: {fault}"
    return None


def exchange_fault(table: Table, exchange: Exchange) -> str | None:
    if exchange is Exchange.DISTINCT_ROWS and not table.is_sequence:
        return "TorchRec exchanges no distinct rows for a pooled table"
    return None


def quantised_fault(table: Table, kind: ShardingType, topology: Topology) -> str | None:
    if kind not in (ShardingType.TABLE_WISE, ShardingType.ROW_WISE, ShardingType.COLUMN_WISE):
        return "a quantised table must be table-wise, row-wise or column-wise; plan with just those sharding_types"
    if kind is ShardingType.ROW_WISE and table.pooling is Pooling.MEAN:
        return "TorchRec adds up the means of a quantised table's row shards, instead of taking one mean"
    if kind is ShardingType.COLUMN_WISE and table.is_sequence and topology.device is Device.CPU:
        return "on a CPU, TorchRec does not split a quantised sequence table by columns"
    return None


class Collection:
    """The tables of one TorchRec module. Its methods say why TorchRec cannot run something, or else give `None`."""

    def __init__(self, tables: Sequence[Table], batch_size: int, topology: Topology) -> None:
        self._topology = topology
        self._on_cpu = topology.device is Device.CPU
        self._has_variable_batch = any(set(table.batch_sizes or ()) - {batch_size} for table in tables)
        self._readers = Counter(feature for table in tables for feature in table.feature_names)

    def type_fault(self, table: Table, kind: ShardingType) -> str | None:
        """Why a table cannot have this type, wherever its shards go and whatever the other tables get."""
        if kind is ShardingType.DATA_PARALLEL:
            is_wrong = self._on_cpu and (table.is_sequence or self._has_variable_batch)
            return "on a CPU, FBGEMM's dense kernel takes neither sequences nor variable batches" if is_wrong else None
        if table.dim % 4 and not table.dtype.is_integer:
            return f"TorchRec does not pad, and fused kernels need a dim that is a multiple of 4, not {table.dim}"
        if self._on_cpu and kind.splits_rows and not even_rows(table.rows, span_of(kind, self._topology)).all():
            return f"its {table.rows:,} rows leave a shard empty, which breaks FBGEMM's kernels on a CPU"
        if kind is ShardingType.GRID_SHARD and table.pooling is Pooling.MEAN:
            return "TorchRec adds up the means of a grid's row shards, instead of taking one mean"
        if kind is ShardingType.GRID_SHARD and self._has_variable_batch:
            return "TorchRec's grid does not take variable batches"
        return None

    def suits_row_wise_mean(self, table: Table, kind: str) -> bool:
        is_shared = any(self._readers[feature] > 1 for feature in table.feature_names)
        return kind in DIVIDED_LATER and not (is_shared and table.pooling is Pooling.SUM)

    def first_fault(self, job: Job, placements: Sequence[Placement], in_buckets: Container[str] = ()) -> str | None:
        """The tables `in_buckets` are split between those, and may have uneven row shards."""
        tables = [job.table(placement.table) for placement in placements]
        pairs = list(zip(tables, placements, strict=True))
        divides = any(table.pooling is Pooling.MEAN and p.sharding_type in DIVIDED_LATER for table, p in pairs)
        sequence_widths: set[int] = set()
        for table, placement in pairs:
            kind = placement.sharding_type
            if table.is_sequence and kind is ShardingType.COLUMN_WISE:
                sequence_widths.update(placement.shards.widths.tolist())
            fault = self._placement_fault(job, placement, table.name in in_buckets) or self.type_fault(table, kind)
            if len(sequence_widths) > 1:
                fault = f"an EmbeddingCollection needs one width for all column shards, not {sorted(sequence_widths)}"
            if divides and not self.suits_row_wise_mean(table, kind):
                fault = ROW_WISE_MEAN
            if fault:
                return f"table {table.name!r} ({kind}) cannot go to TorchRec: {fault}"
        return None

    def _placement_fault(self, job: Job, placement: Placement, has_buckets: bool) -> str | None:
        if is_uneven(job, placement) and not has_buckets:
            return UNEVEN_ROWS
        if placement.compute_kernel is not ComputeKernel.KEY_VALUE:
            return None
        if self._on_cpu:
            return KEY_VALUE_ON_CPU
        ranks = placement.shards.ranks.tolist()
        if placement.sharding_type is ShardingType.COLUMN_WISE and len(set(ranks)) < len(ranks):
            return KEY_VALUE_COLUMNS
        return None
