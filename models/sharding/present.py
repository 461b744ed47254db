"""The splits under which a table keeps the shards that it has, where those are not among its candidates."""

from collections.abc import Iterable, Sequence

import numpy as np

from optplan.models.common.arrays import Ints
from optplan.models.common.enums import Runtime, ShardingType
from optplan.models.inputs.job import Job
from optplan.models.sharding.candidates import ABSORBED_BY
from optplan.models.sharding.placement import Placement
from optplan.models.sharding.splits import COLUMN_STEP, Split, even_rows, narrower_width, proportional_rows


def present_splits(
    job: Job, offered: Sequence[tuple[Split, ...]], placements: Iterable[Placement]
) -> dict[int, tuple[Split, ...]]:
    """The splits to add to those `offered` for each table, by its index. The placements may be another job's."""
    more = {}
    for placement in placements:
        if (index := job.table_index.get(placement.table)) is not None:
            splits = _same_rows(job, offered[index], placement) + _same_columns(job, offered[index], placement)
            if splits:
                more[index] = tuple(dict.fromkeys(splits))
    return more


def rows_in_place(job: Job, placement: Placement) -> Ints:
    """The rows on each rank that a table may use, if no row moves that can stay.

    Shards are in rank order, so new rows go to the last rank that holds any, and those of a lost rank to the next.
    """
    table, shards = job.table(placement.table), placement.shards
    ranks = job.constraints_of(table.name).ranks or np.arange(job.replica.world_size)
    held = np.append(0, np.cumsum(shards.rows))[np.searchsorted(shards.ranks, ranks, side="right")]
    return np.diff(np.where(held == held[-1], table.rows, np.minimum(held, table.rows)), prepend=0)


def _same_rows(job: Job, offered: tuple[Split, ...], placement: Placement) -> list[Split]:
    """A table that has grown, or has other ranks, would move nearly every row to be split evenly again."""
    table, old = job.table(placement.table), placement.shards
    by_rows = [split for split in offered if split.sharding_type is ShardingType.ROW_WISE]
    if job.runtime is Runtime.TORCHREC or not (by_rows and placement.sharding_type.splits_rows) or old.array[-1, 2]:
        return []
    grown = table.rows - int(old.rows.sum())
    if placement.sharding_type.fills_host and not grown and len(old) == job.replica.ranks_per_pod:
        return []
    cuts = [rows := rows_in_place(job, placement)]
    last = np.flatnonzero(rows)[-1]
    if 0 < grown <= rows[last] and (idle := len(rows) - last - 1):  # or else later ranks may share the new rows
        cuts.append(np.concatenate([rows[:last], [rows[last] - grown], even_rows(grown, idle)]))
    known = [
        even_rows(table.rows, len(rows)) if weights is None else proportional_rows(table.rows, weights)
        for weights in {split.row_weights for split in by_rows}
    ]
    new = [tuple(cut.tolist()) for cut in cuts if not any(np.array_equal(cut, other) for other in known)]
    return [split._replace(row_weights=weights) for weights in new for split in by_rows]


def _same_columns(job: Job, offered: tuple[Split, ...], placement: Placement) -> list[Split]:
    """The candidates leave out narrow and numerous pieces only because those are seldom worth trying."""
    table, allowed = job.table(placement.table), job.constraints_of(placement.table)
    kind, width = placement.sharding_type, narrower_width(table.dim, placement.shards.widths.tolist())
    if not (width and kind.splits_columns) or allowed.group or width >= table.dim or width % COLUMN_STEP:
        return []
    if table.dim % width and job.runtime is not Runtime.OPTPLAN:
        return []
    alike = [split for split in offered if split.sharding_type in (kind, ABSORBED_BY.get(kind))]
    is_allowed = alike and (allowed.min_partition or 0) <= width < max(split.width for split in alike)
    if not is_allowed or any(split.width == width for split in alike):
        return []
    return [split._replace(width=width) for split in alike]
