"""Narrows the candidates so that TorchRec runs any choice among them correctly."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from optplan.models.common.enums import ComputeKernel, Device, Pooling, ShardingType
from optplan.models.common.errors import InvalidInput
from optplan.models.inputs.job import Job
from optplan.models.inputs.table import Table
from optplan.models.sharding import torchrec_shapes as shapes
from optplan.models.sharding.last_resorts import LastResort
from optplan.models.sharding.splits import Split

Offers = dict[Table, tuple[Split, ...]]

_USUAL_WIDTH = 128  # of the column shards that TorchRec's planner cuts


class _Rule(NamedTuple):
    """Why a table cannot have a split. Tables with one `key` and the same splits get the same answers."""

    fault: Callable[[Table, Split], str | None]
    key: Callable[[Table], object]


def safe_splits(job: Job, splits: Sequence[tuple[Split, ...]]) -> list[tuple[Split, ...]]:
    """Raises `InvalidInput` for a table that is left with none."""
    safe: Offers = {}
    for tables in shapes.collections_of(job):
        collection = shapes.Collection(tables, job.batch_size, job.replica)
        offers = {table: splits[job.table_index[table.name]] for table in tables}
        for rule_for in (_own_shapes, _means, _one_sequence_width):
            if rule := rule_for(job, collection, offers):
                offers = _narrowed(offers, rule)
        safe |= offers
    return [safe[table] for table in job.tables]


def _own_shapes(job: Job, collection: shapes.Collection, offers: Offers) -> _Rule:
    def type_fault(table: Table, kind: ShardingType) -> str | None:
        quantised = shapes.quantised_fault(table, kind, job.replica) if job.inference else None
        return quantised or collection.type_fault(table, kind)

    def fault(table: Table, split: Split) -> str | None:
        if split.row_weights is not None:
            return shapes.UNEVEN_ROWS
        if split.kernel is ComputeKernel.KEY_VALUE and job.replica.device is Device.CPU:
            return shapes.KEY_VALUE_ON_CPU
        if split.kernel is ComputeKernel.KEY_VALUE and split.width < table.dim:  # a solver may put two on one rank
            return shapes.KEY_VALUE_COLUMNS
        return shapes.exchange_fault(table, split.exchange) or type_fault(table, split.sharding_type)

    return _Rule(fault, lambda table: tuple(type_fault(table, kind) is None for kind in ShardingType))


def _means(job: Job, collection: shapes.Collection, offers: Offers) -> _Rule | None:
    """No mean table is split by rows, unless one must be: then all of the collection's tables are."""
    means = [table for table in offers if table.pooling is Pooling.MEAN]
    if not means or len(offers) == 1:
        return None

    def suits(table: Table, split: Split) -> bool:
        return collection.suits_row_wise_mean(table, split.sharding_type)

    others = {table: [split for split in offers[table] if not suits(table, split)] for table in means}
    can_divide = all(any(suits(table, split) for split in splits) for table, splits in offers.items())
    if not all(others.values()) or (can_divide and not all(_may_fit(job, *each) for each in others.items())):
        return _Rule(
            lambda table, split: None if suits(table, split) else shapes.ROW_WISE_MEAN,
            lambda table: collection.suits_row_wise_mean(table, ShardingType.ROW_WISE),
        )
    return _Rule(
        lambda table, split: shapes.ROW_WISE_MEAN if table.pooling is Pooling.MEAN and suits(table, split) else None,
        lambda table: table.pooling,
    )


def _may_fit(job: Job, table: Table, splits: Iterable[Split]) -> bool:
    """Whether some rank's fast memory holds the weights of a piece that is no last resort."""
    width = table.dim if LastResort.COLUMN_SPLITS.applies_to(job, table) else min(split.width for split in splits)
    return bool(table.rows * width * table.dtype.bits / 8 <= job.replica_capacity(job.replica.fast_memory).max())


def _one_sequence_width(job: Job, collection: shapes.Collection, offers: Offers) -> _Rule | None:
    """Takes the width nearest to TorchRec's own, among those that suit every table that has to be column-wise."""
    widths = {
        table: {split.width for split in splits if split.sharding_type is ShardingType.COLUMN_WISE}
        for table, splits in offers.items()
        if table.is_sequence
    }
    if sum(map(bool, widths.values())) < 2:
        return None
    bound = [
        own for table, own in widths.items() if {s.sharding_type for s in offers[table]} == {ShardingType.COLUMN_WISE}
    ]
    possible = set.union(*widths.values())
    common = min(possible.intersection(*bound) or possible, key=lambda width: (abs(width - _USUAL_WIDTH), width))

    def fault(table: Table, split: Split) -> str | None:
        is_other = split.sharding_type is ShardingType.COLUMN_WISE and split.width != common
        return f"an EmbeddingCollection needs one width for all column shards, such as {common}" if is_other else None

    return _Rule(fault, lambda table: None)


def _narrowed(offers: Offers, rule: _Rule) -> Offers:
    known: dict[object, tuple[Split, ...]] = {}
    narrowed = {}
    for table, splits in offers.items():
        key = id(splits), rule.key(table)
        if key not in known:
            known[key] = tuple(split for split in splits if not rule.fault(table, split))
        if not known[key]:
            reasons = "; ".join(dict.fromkeys(str(rule.fault(table, split)) for split in splits))
            raise InvalidInput(f"table {table.name!r} has no sharding that TorchRec's runtime can run: {reasons}")
        narrowed[table] = known[key]
    return narrowed
