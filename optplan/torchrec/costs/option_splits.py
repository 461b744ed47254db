"""The candidates of a job that TorchRec must cost: each is one of our splits, and a sharding option for it."""

import copy
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, groupby
from typing import NamedTuple

from torchrec.distributed.planner.types import Enumerator, Shard, ShardingOption
from torchrec.distributed.sharding_plan import calculate_shard_sizes_and_offsets
from torchrec.distributed.types import CacheParams

from optplan.models.common.arrays import Floats
from optplan.models.common.enums import ComputeKernel, ShardingType
from optplan.models.common.errors import InvalidInput
from optplan.models.inputs.constraints import DEFAULT_CACHE_LOAD_FACTOR
from optplan.models.inputs.job import Job
from optplan.models.sharding.candidates import splits_of_tables
from optplan.models.sharding.splits import Split, even_rows, span_of
from optplan.torchrec.convert.placements import exchange_of
from optplan.torchrec.costs.estimates import cost_key, estimate, has_stock_estimators, shard_costs
from optplan.torchrec.reading.cache_statistics import load_factors
from optplan.torchrec.reading.model_tables import ModelTable, is_standard, nearest_kernel

_Offer = tuple[Split, ShardingOption]


class Candidate(NamedTuple):
    """A split, an option that has at least one shard of each size that the split has, and their `shard_costs`."""

    split: Split
    option: ShardingOption
    costs: Floats


def costed_candidates(
    job: Job, tables: Sequence[ModelTable], enumerator: Enumerator, types_absorb: bool, reads_profile: bool
) -> list[list[Candidate]]:
    """Lists and costs each table's candidates. Tables that must cost the same share one answer.

    Unless the model that times them `reads_profile`, a miss curve is no reason to try several sizes of cache.
    """
    profiles = [job.profile_of(table.name) if reads_profile else None for table in tables]
    sizes = [load_factors(table, bool(each and each.miss_curves)) for table, each in zip(tables, profiles, strict=True)]
    keys = [(cost_key(enumerator, table), each) for table, each in zip(tables, sizes, strict=True)]
    examples: dict[Hashable, int] = {key: index for index, key in enumerate(keys)}
    if is_standard(enumerator):
        any_kernel = {name: replace(allowed, compute_kernels=None) for name, allowed in job.constraints.items()}
        splits = splits_of_tables(replace(job, constraints=any_kernel, profile=None), types_absorb, any_shape=True)
        offers = {i: _sized(_widened(job, tables[i], splits[i], enumerator), sizes[i]) for i in examples.values()}
    else:
        offers = {i: _listed(job, tables[i]) for i in examples.values()}
    found = {i: _usable(tables[i], each) for i, each in offers.items()}
    if is_standard(enumerator) or job.profile:
        estimate(enumerator, [option for offers in found.values() for option in offers.values()])
    costed = {
        i: [Candidate(s, o, shard_costs(job, tables[i], o)) for s, o in each.items()] for i, each in found.items()
    }
    return [costed[examples[key]] for key in keys]


def _listed(job: Job, table: ModelTable) -> Iterator[_Offer]:
    """An enumerator with rules of its own offers just its options, as far as their pieces are equal."""
    for option in table.options:
        span, width = span_of(ShardingType(option.sharding_type), job.replica), option.shards[0].size[1]
        sizes = [list(shard.size) for shard in option.shards]
        rows = [height for height, _ in sizes[:span]]
        if len(rows) == span and sizes == [[height, width] for height in rows] * (table.table.dim // width):
            yield _split(table, option, width, rows), option


def _widened(job: Job, table: ModelTable, splits: Sequence[Split], enumerator: Enumerator) -> Iterator[_Offer]:
    """A standard enumerator offers its sharding types and kernels, in every width that we try."""
    shapes = dict.fromkeys((split.sharding_type, split.width) for split in splits)
    in_brief = has_stock_estimators(enumerator)
    for kind, options in groupby(table.options, lambda option: ShardingType(option.sharding_type)):
        widths = [width for sharding_type, width in shapes if sharding_type is kind]
        if not widths:
            continue
        rows = _rows(job, table, kind, enumerator)
        heights = [height for height, _ in groupby(rows)] if in_brief else rows
        for option in options:
            if table.column_width and kind is ShardingType.COLUMN_WISE:
                widths = [table.column_width]
            elif not table.takes_any_columns:  # only TorchRec's own split is known to work
                widths = [option.shards[0].size[1]]
            for width in widths:
                split, widened = _split(table, option, width, rows), copy.copy(option)
                widened.shards = _shards(split, heights, width if in_brief else table.table.dim)
                yield split, widened


def _sized(offers: Iterable[_Offer], load_factors: tuple[float, ...]) -> Iterator[_Offer]:
    """Offers a cache in managed memory at each of these sizes."""
    for split, option in offers:
        for factor in load_factors if split.kernel is ComputeKernel.FUSED_UVM_CACHING else (split.cache_load_factor,):
            sized = option
            if factor != split.cache_load_factor:
                sized = copy.copy(option)
                sized.shards = [copy.copy(shard) for shard in option.shards]
                sized.cache_params = replace(option.cache_params or CacheParams(), load_factor=factor)
            yield split._replace(cache_load_factor=factor), sized


def _rows(job: Job, table: ModelTable, kind: ShardingType, enumerator: Enumerator) -> list[int]:
    """The rows on each rank of one piece."""
    span, option = span_of(kind, job.replica), table.options[0]
    if kind is ShardingType.ROW_WISE and table.has_buckets and not table.is_virtual:
        buckets = enumerator._get_num_buckets(option.name, option.module[1])
        sizes, _ = calculate_shard_sizes_and_offsets(option.tensor, span, span, kind.value, num_buckets=buckets)
        return [rows for rows, _ in sizes]
    return even_rows(table.table.rows, span).tolist() if kind.splits_rows else [table.table.rows] * span


def _shards(split: Split, heights: Sequence[int], columns: int) -> list[Shard]:
    first_rows = list(accumulate(heights[:-1], initial=0)) if split.sharding_type.splits_rows else [0] * len(heights)
    return [
        Shard([height, split.width], [row, column])
        for column in range(0, columns, split.width)
        for row, height in zip(first_rows, heights, strict=True)
    ]


def _split(table: ModelTable, option: ShardingOption, width: int, rows: list[int]) -> Split:
    kind, kernel = ShardingType(option.sharding_type), nearest_kernel(option.compute_kernel)
    cached = (option.cache_load_factor or table.cache_load_factor or DEFAULT_CACHE_LOAD_FACTOR) * kernel.is_cached
    is_even = not kind.splits_rows or rows == even_rows(table.table.rows, len(rows)).tolist()
    return Split(kind, kernel, width, cached, None if is_even else tuple(rows), exchange_of(table, kind))


def _usable(table: ModelTable, offers: Iterable[_Offer]) -> dict[Split, ShardingOption]:
    """Keeps the first option for each split that TorchRec runs correctly."""
    kept: dict[Split, ShardingOption] = {}
    for split, option in offers:
        if _is_safe(table, split):
            kept.setdefault(split, option)
    if not kept:
        raise InvalidInput(
            f"table {table.name!r} has no option that can be used: TorchRec gives wrong numbers for uneven row shards, "
            "and optplan places neither unequal column shards nor several of the key_value kernel"
        )
    return kept


def _is_safe(table: ModelTable, split: Split) -> bool:
    if split.sharding_type.splits_columns and split.width == table.table.dim and not table.takes_any_columns:
        is_whole = not split.sharding_type.splits_rows
        if is_whole and any(option.sharding_type == ShardingType.TABLE_WISE for option in table.options):
            return False
    if split.sharding_type is ShardingType.COLUMN_WISE:
        # Two key_value shards of a table must not share a rank, and a solver may put them so.
        may_split = split.kernel is not ComputeKernel.KEY_VALUE
        return table.column_width in (None, split.width) and (may_split or split.width == table.table.dim)
    return split.row_weights is None or (split.sharding_type is ShardingType.ROW_WISE and table.has_buckets)
