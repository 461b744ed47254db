"""Balanced rows and unequal widths, and what the bound claims of placements that are no candidates."""

import random
from dataclasses import replace

import numpy as np
import pytest

from optplan import Constraints, Infeasible, InvalidInput, Placement, Shard, Table, Topology, optimize
from optplan.models.costs.checker import check
from optplan.models.costs.registry import cost_model_of
from optplan.models.inputs.job import Job
from optplan.models.inputs.profile import Profile
from optplan.models.sharding.candidates import splits_of
from optplan.models.sharding.coverage import LeftOut, left_out
from optplan.models.sharding.splits import column_widths, even_rows, is_uneven, row_shards
from tests.solvers.test_small_inputs import cluster
from tests.solvers.tiny import sorted_by_frequency

BY_COLUMNS = Constraints(sharding_types=["column_wise"])


def skewed(rows, ranks, **options):
    table = Table("t", rows, 128, pooling_factors=100)
    profile = Profile([sorted_by_frequency(table)])
    return Job(Topology.preset("h100", ranks), [table], batch_size=8192, profile=profile, **options)


def test_rows_sorted_by_frequency_are_split_by_their_load_within_memory():
    job = skewed(400_000_000, 8)
    even = Placement("t", "row_wise", "fused", row_shards(job.tables[0], range(8), even_rows(400_000_000, 8)))
    assert optimize(job, work_limit=0.3).critical_path_ms < check(cost_model_of(job), [even]).critical_path_ms / 4


def test_torchrec_gets_no_balanced_rows():
    plan = optimize(skewed(1_000_000, 4, runtime="torchrec"), work_limit=0.1)
    assert not is_uneven(plan.job, plan["t"])


@pytest.mark.parametrize(
    ("dim", "ranks", "widths"),
    [(100, 2, [52, 48]), (100, 3, [36, 32, 32]), (136, 4, [36, 36, 32, 32]), (128, 3, [44, 44, 40])],
)
def test_a_table_that_fits_only_in_unequal_widths(dim, ranks, widths):
    topology, tables = cluster(ranks, int(10**6 * widths[0] * 4.1)), [Table("t", 10**6, dim)]
    options = {"batch_size": 8, "constraints": {"t": BY_COLUMNS}, "work_limit": 0.3}
    plan = optimize(topology, tables, optimizer="sgd", **options)
    assert (plan["t"].shards.widths.tolist(), plan.status) == (widths, "optimal")
    with pytest.raises(Infeasible):
        optimize(topology, tables, optimizer="sgd", runtime="torchrec", **options)


def test_unequal_widths_stay_where_they_are():
    job = Job(cluster(2, "230 MB"), [Table("t", 10**6, 100)], batch_size=8, constraints={"t": BY_COLUMNS})
    before = optimize(job, work_limit=0.1)
    assert optimize(job, work_limit=0.1, previous=before, max_moved=0).placements == before.placements
    assert optimize(job, work_limit=0.1, previous=before, keep_layout=True)["t"].shards.widths.tolist() == [52, 48]


def test_every_split_tiles_its_columns_within_the_constraints():
    for dim in range(4, 600, 4):
        table, limits = Table("t", 10, dim), replace(BY_COLUMNS, max_partition=256)
        for split in splits_of(Job(Topology(6), [table]), table, limits):
            widths = column_widths(dim, dim // split.width)
            assert widths.sum() == dim and widths.min() == split.width and widths.max() <= 256


def any_placement(job, table, rng):
    """Any type, widths, rows, exchange and ranks."""
    ranks, local = job.topology.world_size, job.topology.local_world_size
    kind = rng.choice(["column_wise", "column_wise", "grid_shard", "row_wise", "row_wise", "data_parallel"])
    if kind == "data_parallel":
        return Placement(table.name, kind, "dense", [Shard(r, (0, 0), (table.rows, table.dim)) for r in range(ranks)])
    if kind == "row_wise":
        holders = sorted(rng.sample(range(ranks), rng.choice([2, 3, ranks, ranks])))
        uneven = np.diff([0, *sorted(rng.choices(range(table.rows), k=len(holders) - 1)), table.rows])
        shards = row_shards(table, holders, rng.choice([uneven, even_rows(table.rows, len(holders))]))
    else:
        pieces, span, shards = rng.choice([1, 1, 2, 3, 4]), local if kind == "grid_shard" else 1, []
        uneven = np.diff([0, *sorted(rng.sample(range(4, table.dim, 4), pieces - 1)), table.dim])
        widths, rows = rng.choice([uneven, column_widths(table.dim, pieces)]), even_rows(table.rows, span)
        for left, width in zip(np.cumsum(widths) - widths, widths, strict=True):
            first = rng.randrange(0, ranks, span)
            shards += [Shard(first + n, (rows[:n].sum(), left), (rows[n], width)) for n in range(span)]
    return Placement(table.name, kind, "fused", shards, exchange=rng.choice(["outputs"] * 3 + ["distinct_rows"]))


def kinds_beyond(job, candidates, placement):
    """The ways in which a placement is none of its table's candidates."""
    dim, widths = (
        job.table(placement.table).dim,
        np.diff([*placement.shards.column_starts, job.table(placement.table).dim]),
    )
    is_offered = any(np.array_equal(widths, column_widths(dim, dim // split.width)) for split in candidates)
    has_exchange = any(split.exchange is placement.exchange for split in candidates)
    columns = LeftOut.WIDTHS if any(split.width < dim for split in candidates) else LeftOut.COLUMN_SPLITS
    beyond = {LeftOut.ROWS: is_uneven(job, placement), columns: not is_offered, LeftOut.DISTINCT_ROWS: not has_exchange}
    return {kind for kind, is_beyond in beyond.items() if is_beyond}


@pytest.mark.parametrize("seed", range(4))
def test_only_shapes_that_a_plan_names_can_beat_its_bound(seed):
    rng = random.Random(seed)
    shapes = [(int(10 ** rng.uniform(3, 7)), rng.choice([64, 100, 128]), rng.choice([1, 5, 40])) for _ in range(4)]
    tables = [Table(f"t{i}", rows, dim, pooling_factors=bag) for i, (rows, dim, bag) in enumerate(shapes)]
    topology = cluster(4, local_world_size=rng.choice([2, 4]))
    plan = optimize(topology, tables, batch_size=8192, optimizer=["sgd", "rowwise_adagrad"][seed % 2], work_limit=0.3)
    model, named = cost_model_of(plan.job), left_out(plan.job, plan.placements)
    candidates = [
        [s for s in own if seed % 2 == 0 or s.width == t.dim] for t, own in zip(tables, model.splits(), strict=True)
    ]
    assert f"The bound leaves out {', '.join(named)}" in str(plan)
    for may_be_beyond in (False, True):
        placements, best = list(plan.placements), plan.critical_path_ms * 1.2
        for _ in range(150):
            trial, index = placements.copy(), rng.randrange(len(tables))
            trial[index] = any_placement(plan.job, tables[index], rng)
            beyond = set().union(*(kinds_beyond(plan.job, *each) for each in zip(candidates, trial, strict=True)))
            if beyond and not may_be_beyond:
                continue
            try:
                ms = check(model, trial).critical_path_ms
            except InvalidInput:
                continue
            assert ms >= plan.lower_bound_ms * (1 - 1e-7) or (beyond and beyond <= set(named))
            placements, best = (trial, ms) if ms < best else (placements, best)
