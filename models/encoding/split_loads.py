"""What one piece of each split adds to each phase and memory."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from optplan.models.common.arrays import Flags, Floats, Ints, expand
from optplan.models.common.enums import Memory, ShardingType
from optplan.models.costs.cost_model import CostModel, Setup
from optplan.models.costs.loads import PhaseTimes, batch_loads, is_overlapped
from optplan.models.costs.shard_batch import EXCHANGES, KERNELS, SHARDING_TYPES, ShardColumns
from optplan.models.inputs.job import Job
from optplan.models.problem.problem import Loads
from optplan.models.sharding.splits import COLUMN_STEP, Split, even_rows, pod_shards, proportional_rows, span_of
from optplan.models.step.phases import PhaseKey


class SplitLoads(NamedTuple):
    """Arrays with one element for each split, but for `loads` and `setup_cost`. `Loads.candidate` counts splits."""

    pieces: Ints
    larger: Ints
    span: Ints
    one_host: Flags
    cost: Floats  # what every rank pays for it, wherever its pieces go: one row exposed, and one overlapped
    setups: Ints  # 2-D, padded with -1
    loads: Loads
    phases: list[PhaseKey]
    setup_cost: dict[tuple[Setup, bool], float]  # by setup, and by whether this is its overlapped part


class _Runs(NamedTuple):
    """Stretches of a piece's ranks whose shards cost the same. `first_row` and `rows` are those of the first shard."""

    split: Ints
    start: Ints
    stop: Ints
    first_row: Ints
    rows: Ints
    uneven: Flags


def memory_order(job: Job) -> list[Memory]:
    """The memories as a `Problem` numbers them."""
    return sorted(Memory, key=lambda memory: memory is not job.replica.fast_memory)


def uneven_split(job: Job, table: int, weights: tuple[int, ...]) -> tuple[Ints, Ints]:
    """The ranks of an uneven row-wise split, and the rows on each."""
    ranks = job.constraints_of(job.tables[table].name).ranks
    return np.array(ranks) if ranks else np.arange(len(weights)), _weighted_rows(job.tables[table].rows, weights)


@lru_cache(maxsize=4)  # each of a table's kernels asks for the same
def _weighted_rows(rows: int, weights: tuple[int, ...]) -> Ints:
    return proportional_rows(rows, np.fromiter(weights, np.float64, len(weights)))


def split_loads(model: CostModel, tables: Sequence[int], splits: Sequence[tuple[Split, ...]]) -> SplitLoads:
    """Prices `splits[i]` for table `tables[i]`. Splits are numbered through all of them, in order."""
    job = model.job
    distinct = {id(choices): choices for choices in splits}
    arrays = {key: np.array([_as_numbers(split) for split in choices]) for key, choices in distinct.items()}
    columns = np.concatenate([arrays[id(choices)] for choices in splits]).T
    owner, position = expand(np.array([len(choices) for choices in splits]))
    shapes = np.array([(each.rows, each.dim) for each in job.tables])[np.asarray(tables)[owner]].T
    pieces, left_over = np.divmod(shapes[1], columns[3].astype(np.int64))
    # The wider pieces of a split are priced as one more split, after all the others.
    source = np.append(np.arange(len(owner)), np.flatnonzero(left_over))
    sharding_type, kernel, exchange, width = columns[:4, source].astype(np.int64)
    width[len(owner) :] += COLUMN_STEP
    has_row_weights, cached = columns[4, source] > 0, columns[5, source]
    table, rows = np.asarray(tables)[owner[source]], shapes[0, source]
    span = np.array([span_of(kind, job.replica) for kind in SHARDING_TYPES])[sharding_type]
    by_rows = np.array([kind.splits_rows for kind in SHARDING_TYPES])[sharding_type]
    even = by_rows & ~has_row_weights
    skewed = model.rows_matter[table]

    parts = [
        _whole_runs(np.flatnonzero(~by_rows), rows, span),
        _even_runs(np.flatnonzero(even & ~skewed), rows, span),
        _single_runs(np.flatnonzero(even & skewed), rows, span),
    ]
    in_pod = np.full(len(table), job.replica.ranks_per_pod)
    for split in np.flatnonzero(has_row_weights).tolist():
        weights = splits[owner[split]][position[split]].row_weights
        ranks, heights = uneven_split(job, table[split], weights)
        in_pod[split] = pod_shards(job.replica, ShardingType.ROW_WISE, ranks)
        parts.append(_uneven_runs(job, split, ranks, heights, skewed[split]))
    runs = _Runs(*map(np.concatenate, zip(*parts, strict=True)))
    of = runs.split
    shards = ShardColumns(
        table[of],
        sharding_type[of],
        kernel[of],
        runs.first_row,
        runs.rows,
        width[of],
        cached[of],
        runs.uneven,
        exchange[of],
        in_pod[of],
    )
    loads, phases, cost, setups, setup_cost = _price_runs(model, runs, shards, len(table))
    own, wider, larger = slice(len(owner)), source[len(owner) :], left_over // COLUMN_STEP
    one_host = (sharding_type[own] == SHARDING_TYPES.index(ShardingType.TABLE_COLUMN_WISE)) & (pieces > 1)
    total_cost = cost[:, own] * (pieces - larger)
    total_cost[:, wider] += cost[:, len(owner) :] * larger[wider]
    is_wider = loads.candidate >= len(owner)
    extra = loads.amount * np.where(is_wider, 1, -(larger[source[loads.candidate]] > 0).astype(np.int64))
    loads = replace(loads, candidate=source[loads.candidate], amount=loads.amount * ~is_wider, extra=extra)
    return SplitLoads(pieces, larger, span[own], one_host, total_cost, setups[own], loads, phases, setup_cost)


def _as_numbers(split: Split) -> tuple[float, ...]:
    codes = SHARDING_TYPES.index(split.sharding_type), KERNELS.index(split.kernel), EXCHANGES.index(split.exchange)
    return *codes, split.width, split.row_weights is not None, float(split.cache_load_factor)


def _whole_runs(split: Ints, rows: Ints, span: Ints) -> _Runs:
    zeros = np.zeros_like(split)
    return _Runs(split, zeros, span[split], zeros, rows[split], zeros.astype(bool))


def _even_runs(split: Ints, rows: Ints, span: Ints) -> _Runs:
    """An even split has full blocks, then at most one short block, then empty ones."""
    rows, span = rows[split], span[split]
    block = -(-rows // span)
    full, short = np.divmod(rows, block)
    edges = np.stack([0 * full, full, full + (short > 0), span])
    start, stop = edges[:-1].ravel(), edges[1:].ravel()
    first_row = np.concatenate([0 * rows, full * block, rows])
    runs = (
        np.tile(split, 3),
        start,
        stop,
        first_row,
        np.concatenate([block, short, 0 * rows]),
        np.zeros(len(start), bool),
    )
    return _Runs._make(column[stop > start] for column in runs)


def _single_runs(split: Ints, rows: Ints, span: Ints) -> _Runs:
    """An even split in which every shard has a cost of its own, as it has where ids are skewed."""
    owner, rank = expand(span[split])
    split = split[owner]
    first_row, next_row = np.minimum(-(-rows[split] // span[split]) * np.stack([rank, rank + 1]), rows[split])
    return _Runs(split, rank, rank + 1, first_row, next_row - first_row, np.zeros(len(rank), bool))


def _uneven_runs(job: Job, split: int, ranks: Ints, rows: Ints, skewed: bool) -> _Runs:
    uneven = not np.array_equal(rows, even_rows(int(rows.sum()), job.replica.world_size))
    differs = (ranks[1:] != ranks[:-1] + 1) | (rows[1:] != rows[:-1]) | skewed
    first, last = np.append(True, differs), np.append(differs, True)
    start, first_row = ranks[first], (np.cumsum(rows) - rows)[first]
    return _Runs(
        np.full_like(start, split), start, ranks[last] + 1, first_row, rows[first], np.full(len(start), uneven)
    )


def _price_runs(
    model: CostModel, runs: _Runs, shards: ShardColumns, splits: int
) -> tuple[Loads, list[PhaseKey], Floats, Ints, dict[tuple[Setup, bool], float]]:
    phases: dict[PhaseKey, int] = {}
    setup_cost: dict[tuple[Setup, bool], float] = {}
    number: dict[tuple[Setup, bool], int] = {}
    cost, setups = np.zeros((2, splits)), np.full((splits, 1), -1)
    timed: list[tuple[Ints, int, Floats]] = []
    stored: list[tuple[Ints, int, Floats]] = []
    everywhere = np.zeros(splits)
    for index, _, held, shared, fixed, memory in batch_loads(model, shards):
        timed += [(index, phases.setdefault(key, len(phases)), times) for key, times in held.items()]
        stored += [(index, memory_order(model.job).index(kind), amounts) for kind, amounts in memory.used.items()]
        everywhere += np.bincount(runs.split[index], memory.shared * (runs.stop - runs.start)[index], splits)
        for key, times in shared.items():
            on_every_rank = np.bincount(runs.split[index], times * (runs.stop - runs.start)[index], splits)
            cost[int(is_overlapped(model.job, key))] += on_every_rank
        needed = _setup_costs(model.job, fixed)
        setup_cost |= needed
        if len(needed) > setups.shape[1]:
            setups = np.pad(setups, ((0, 0), (0, len(needed) - setups.shape[1])), constant_values=-1)
        setups[runs.split[index], : len(needed)] = [number.setdefault(setup, len(number)) for setup in needed]
    parts = timed + [(index, len(phases) + memory, amounts) for index, memory, amounts in stored]
    run = np.concatenate([index for index, _, _ in parts])
    resource = np.repeat([resource for _, resource, _ in parts], [len(index) for index, _, _ in parts])
    amount = np.concatenate([amounts for _, _, amounts in parts])
    loads = Loads(runs.split[run], resource, runs.start[run], runs.stop[run], amount, 0 * amount)
    loads = loads.joined(_on_every_rank(runs, everywhere, len(phases), model.job.replica.world_size))
    return loads, list(phases), cost, setups, setup_cost


def _on_every_rank(runs: _Runs, amounts: Floats, resource: int, world_size: int) -> Loads:
    """Each split's amount on all ranks, which it must span. The loads part where its runs do, so that they add up."""
    some = amounts[runs.split] > 0
    split, start, stop = runs.split[some], runs.start[some], runs.stop[some]
    edges = np.unique(split * (world_size + 1) + np.stack([0 * start, start, stop, 0 * stop + world_size]))
    split, rank = np.divmod(edges, world_size + 1)
    first = np.flatnonzero(rank < world_size)
    amount = amounts[split[first]]
    return Loads(split[first], np.full(len(first), resource), rank[first], rank[first + 1], amount, 0 * amount)


def _setup_costs(job: Job, fixed: dict[Setup, PhaseTimes]) -> dict[tuple[Setup, bool], float]:
    """A setup that takes no time is listed too, since a plan with fewer of them wins a tie."""
    costs = {(setup, False): 0.0 for setup, times in fixed.items() if not times}
    for setup, times in fixed.items():
        for key, ms in times.items():
            part = setup, is_overlapped(job, key)
            costs[part] = costs.get(part, 0.0) + ms[0]
    return costs
