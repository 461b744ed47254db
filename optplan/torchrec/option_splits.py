"""The candidates of a job that TorchRec must cost: each is one of our splits, and a sharding option for it."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from torchrec.distributed.planner.types import Enumerator, Shard, ShardingOption
from torchrec.distributed.sharding_plan import calculate_shard_sizes_and_offsets
from torchrec.modules.mc_embedding_modules import BaseManagedCollisionEmbeddingCollection

from optplan.models.candidates import Split, splits_of_tables
from optplan.models.constraints import DEFAULT_CACHE_LOAD_FACTOR
from optplan.models.enums import ComputeKernel, ShardingType
from optplan.models.job import Job
from optplan.models.splits import even_rows, span_of
from optplan.torchrec.estimates import has_stock_estimators
from optplan.torchrec.model_tables import ModelTable
from optplan.torchrec.placements import cache_load_factor, nearest_kernel


class Candidate(NamedTuple):
    """In each piece, the ranks from `edges[i]` up to `edges[i + 1]` cost what `option.shards[i]` does."""

    split: Split
    option: ShardingOption
    edges: Sequence[int]


def widened_candidates(job: Job, tables: Sequence[ModelTable], enumerator: Enumerator) -> list[list[Candidate]]:
    """For a standard enumerator: its sharding types and kernels, in every width that we try. None is costed yet."""
    any_kernel = {name: replace(allowed, compute_kernels=None) for name, allowed in job.constraints.items()}
    in_brief = has_stock_estimators(enumerator)
    return [
        list(_widen(job, table, splits, enumerator, in_brief))
        for table, splits in zip(tables, splits_of_tables(replace(job, constraints=any_kernel)), strict=True)
    ]


def listed_candidates(job: Job, table: ModelTable) -> list[Candidate]:
    """For an enumerator with rules of its own: just its options, less those that we or TorchRec cannot place."""
    candidates = []
    for option in table.options:
        kind, width = ShardingType(option.sharding_type), option.shards[0].size[1]
        span = span_of(kind, job.topology)
        rows = [shard.size[0] for shard in option.shards[:span]]
        split = _split(table, option, width, rows)
        in_equal_pieces = [list(s.size) for s in option.shards] == [[n, width] for n in rows] * (
            table.table.dim // width
        )
        if in_equal_pieces and len(rows) == span and _is_safe(table, split):
            candidates.append(Candidate(split, option, range(span + 1)))
    return candidates


def _widen(
    job: Job, table: ModelTable, splits: Sequence[Split], enumerator: Enumerator, in_brief: bool
) -> Iterator[Candidate]:
    shapes = dict.fromkeys((split.sharding_type, split.width) for split in splits)
    for option in sorted(table.options, key=lambda option: (option.sharding_type, option.compute_kernel)):
        widths = [width for kind, width in shapes if kind == option.sharding_type]
        if table.table.dtype.is_integer:  # its columns are packed bytes, so only TorchRec's own split is known to work
            widths = [option.shards[0].size[1]]
        if table.column_width and option.sharding_type == ShardingType.COLUMN_WISE:
            widths = [table.column_width]
        rows = _rows(job, table, option, enumerator) if widths else []
        runs = [(height, len(list(same))) for height, same in groupby(rows)] if in_brief else [(n, 1) for n in rows]
        edges = [0]
        for _, count in runs:
            edges.append(edges[-1] + count)
        for width in widths:
            if _is_safe(table, split := _split(table, option, width, rows)):
                widened = copy.copy(option)
                widened.shards = _shards(table, split, [height for height, _ in runs], in_brief)
                yield Candidate(split, widened, edges)


def _rows(job: Job, table: ModelTable, option: ShardingOption, enumerator: Enumerator) -> list[int]:
    """The rows on each rank of one piece."""
    kind = ShardingType(option.sharding_type)
    span = span_of(kind, job.topology)
    if kind is ShardingType.ROW_WISE and _has_buckets(table):
        buckets = enumerator._get_num_buckets(option.name, option.module[1])
        sizes, _ = calculate_shard_sizes_and_offsets(option.tensor, span, span, kind.value, num_buckets=buckets)
        return [rows for rows, _ in sizes]
    return even_rows(table.table.rows, span).tolist() if kind.splits_rows else [table.table.rows] * span


def _shards(table: ModelTable, split: Split, heights: list[int], first_piece_only: bool) -> list[Shard]:
    shards = []
    for column in range(0, split.width if first_piece_only else table.table.dim, split.width):
        row = 0
        for height in heights:
            shards.append(Shard([height, split.width], [row, column]))
            row += height * split.sharding_type.splits_rows
    return shards


def _split(table: ModelTable, option: ShardingOption, width: int, rows: list[int]) -> Split:
    kind, kernel = ShardingType(option.sharding_type), nearest_kernel(option.compute_kernel)
    cached = (option.cache_load_factor or cache_load_factor(table) or DEFAULT_CACHE_LOAD_FACTOR) * kernel.is_cached
    is_even = not kind.splits_rows or rows == even_rows(table.table.rows, len(rows)).tolist()
    return Split(kind, kernel, width, cached, None if is_even else tuple(rows))


def _is_safe(table: ModelTable, split: Split) -> bool:
    if split.sharding_type is ShardingType.COLUMN_WISE:
        # Two key_value shards of a table must not share a rank, and a solver may put them so.
        may_split = split.kernel is not ComputeKernel.KEY_VALUE
        return table.column_width in (None, split.width) and (may_split or split.width == table.table.dim)
    return split.row_weights is None or (split.sharding_type is ShardingType.ROW_WISE and _has_buckets(table))


def _has_buckets(table: ModelTable) -> bool:
    """Such a table is split between its buckets, and TorchRec does handle the uneven shards that result."""
    is_managed = isinstance(table.options[0].module[1], BaseManagedCollisionEmbeddingCollection)
    return is_managed or getattr(table.config, "use_virtual_table", False)
