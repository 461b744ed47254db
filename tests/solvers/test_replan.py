import random
from dataclasses import replace

import numpy as np
import pytest

from optplan import (
    Constraints,
    Infeasible,
    NoPlanFound,
    Placement,
    Plan,
    Shard,
    ShardingType,
    Table,
    Topology,
    diff,
    optimize,
)
from optplan.models.costs.pricing import price
from optplan.models.costs.registry import cost_model_of
from optplan.models.costs.transfers import moved_bytes
from optplan.models.encoding.encoding import encode
from optplan.models.encoding.matching import nearest_assignment
from optplan.models.encoding.move_costs import move_costs
from optplan.models.inputs.job import Job
from optplan.models.sharding.splits import make_shards
from tests.solvers.tiny import every_plan, placements_of, tiny_job


def random_plan(job, seed):
    """Of a legal shape, though it may not fit."""
    rng = random.Random(seed)
    placements = tuple(rng.choice(list(placements_of(job, table))) for table in job.tables)
    return Plan(job, placements, price(cost_model_of(job), placements))


def earlier_plan(job, seed):
    """On another number of ranks, with one table smaller, one missing and one more."""
    first, _, *others = job.tables
    tables = [replace(first, rows=first.rows // 2 + 1), *others, Table("dropped", 100, 8)]
    return random_plan(replace(job, topology=Topology(2 + seed % 3), tables=tables, constraints={}), seed)


@pytest.mark.parametrize("seed", range(16))
def test_the_solver_counts_the_bytes_that_diff_counts(seed):
    job = tiny_job(seed)
    previous, encoded = earlier_plan(job, seed), encode(cost_model_of(job), merge_identical=False)
    moves = move_costs(encoded, previous.job, previous.placements, None)
    checked = 0
    for draw in range(8):
        assignment = nearest_assignment(encoded, random_plan(job, draw).placements)
        if assignment.choice.min() >= 0 and encoded.problem.pieces_of(assignment)[1].min() >= 0:
            placements = tuple(encoded.decode(assignment))
            plan = Plan(job, placements, price(cost_model_of(job), placements))
            assert moves.moved(encoded.problem, assignment) == diff(previous, plan).moved_bytes
            checked += 1
    assert checked


@pytest.mark.parametrize("seed", range(10))
def test_replans_match_brute_force(seed):
    job = tiny_job(seed)
    previous = earlier_plan(job, seed)

    def moved(new):
        return moved_bytes(previous.job, previous[new.table], job, new) if new.table in previous else 0

    times, moves, _ = every_plan(job, moved)
    if not len(times):
        with pytest.raises(Infeasible):
            optimize(job, previous=previous, work_limit=0.4)
        return
    plan = optimize(job, previous=previous, work_limit=0.4)
    assert plan.critical_path_ms <= 1.02 * times.min()
    assert diff(previous, plan).moved_bytes <= moves[times <= 1.0199 * times.min()].min()

    budget = int(np.quantile(moves, 0.1))
    plan = optimize(job, previous=previous, max_moved=budget, work_limit=0.4)
    assert diff(previous, plan).moved_bytes <= budget
    assert plan.critical_path_ms == pytest.approx(times[moves <= budget].min(), rel=1e-4)
    if moves.min() > 0:
        with pytest.raises((Infeasible, NoPlanFound), match="max_moved"):
            optimize(job, previous=previous, max_moved=int(moves.min()) - 1, work_limit=0.4)


def many_tables(count, seed):
    rng = random.Random(seed)
    return [
        Table(
            f"{seed}_{index}",
            int(10 ** rng.uniform(3, 7)),
            rng.choice([32, 64, 128]),
            pooling_factors=rng.choice([1, 5, 40]),
        )
        for index in range(count)
    ]


@pytest.mark.parametrize("solver", ["greedy", "auto"])
def test_a_few_new_tables_move_a_tenth_of_what_a_fresh_plan_would(solver):
    topology, tables = Topology(16), many_tables(300, seed=0)
    previous = optimize(topology, tables, work_limit=0.5)  # a greedy plan may be too slow to be worth keeping
    tables += many_tables(6, seed=1)
    fresh = optimize(topology, tables, solver=solver, work_limit=0.5)
    plan = optimize(topology, tables, solver=solver, work_limit=0.8, previous=previous)
    assert plan.critical_path_ms <= 1.02 * fresh.critical_path_ms
    assert diff(previous, plan).moved_bytes <= diff(previous, fresh).moved_bytes / 10


def test_unchanged_inputs_change_nothing():
    topology, tables = Topology(8), many_tables(30, seed=2)
    previous = optimize(topology, tables, work_limit=0.3)
    assert optimize(topology, tables, work_limit=0.3, seed=1, previous=previous).placements == previous.placements


def test_losing_ranks_must_move_their_tables():
    tables = [Table(f"t{index}", 1000, 32) for index in range(4)]
    options = {"constraints": {"*": Constraints(sharding_types=["table_wise"])}, "optimizer": "sgd", "work_limit": 0.3}
    previous = optimize(Topology(4), tables, **options)
    plan = optimize(Topology(2), tables, previous=previous, **options)
    assert diff(previous, plan).moved_bytes == 2 * 1000 * 32 * 4
    with pytest.raises(Infeasible, match=r"every plan moves at least 250\.00 KiB"):
        optimize(Topology(2), tables, previous=previous, max_moved="100 KiB", **options)


def test_replanning_onto_one_rank():
    tables = many_tables(4, seed=3)
    plan = optimize(Topology(1), tables, previous=optimize(Topology(2), tables, work_limit=0.1), work_limit=0.1)
    assert {shard.rank for placement in plan.placements for shard in placement.shards} == {0}


def row_wise_plan(world_size, rows=500_000_000, previous=None, **options):
    by_rows = {"t": Constraints(sharding_types=["row_wise"])}
    topology, tables = Topology(world_size, hbm="40 GB", ddr=0), [Table("t", rows, 32)]
    return optimize(
        topology, tables, constraints=by_rows, optimizer="sgd", work_limit=0.2, previous=previous, **options
    )


@pytest.mark.parametrize(
    ("world_size", "millions", "held"),
    [
        (8, 500, [125, 125, 125, 125]),
        (4, 550, [125, 125, 125, 175]),
        (4, 300, [125, 125, 50, 0]),
        (8, 900, [125, 125, 125, 125, 100, 100, 100, 100]),
    ],
)
def test_row_shards_may_stay_as_they_are(world_size, millions, held):
    previous = row_wise_plan(4)
    plan = row_wise_plan(world_size, millions * 10**6, previous, max_moved=0)
    assert diff(previous, plan).moved_bytes == 0
    assert (plan["t"].shards.rows // 10**6).tolist() == held


def test_only_the_rows_of_a_lost_rank_must_move():
    previous = row_wise_plan(4)
    assert diff(previous, row_wise_plan(3, previous=previous, max_moved="16 GB")).moved_bytes == 16 * 10**9
    with pytest.raises(Infeasible, match=r"^every plan moves at least 14\.90 GiB"):
        row_wise_plan(3, previous=previous, max_moved="15 GB")


@pytest.mark.parametrize(("kind", "width"), [("column_wise", 8), ("table_row_wise", 64)])
def test_other_shards_may_stay_when_their_table_grows(kind, width):
    topology, old = Topology(4, local_world_size=2), Table("t", 1000, 64)
    shards = make_shards(old, ShardingType(kind), topology, [2, 0, 1, 3] * 2 if width == 8 else [2])
    previous = Plan.from_placements(topology, [old], [Placement("t", kind, "fused", shards)])
    plan = optimize(topology, [replace(old, rows=1200)], previous=previous, max_moved=0, work_limit=0.2)
    assert diff(previous, plan).moved_bytes == 0


def test_a_bound_on_the_candidates_alone_says_so():
    topology, table = Topology(2), Table("t", 1000, 128)
    shards = [Shard(0, (0, 0), (1000, 100)), Shard(1, (0, 100), (1000, 28))]
    previous = Plan.from_placements(topology, [table], [Placement("t", "column_wise", "fused", shards)])
    with pytest.raises(Infeasible, match=r"^every plan made of the candidates moves at least"):
        optimize(topology, [replace(table, rows=1001)], previous=previous, max_moved=0, work_limit=0.2)


def test_a_replan_that_gives_up_time_does_not_end_by_proof():
    previous = row_wise_plan(4)
    assert row_wise_plan(8).report.termination == "proof"
    plan = row_wise_plan(8, previous=previous, tolerance=10)
    assert plan.placements == previous.placements
    assert (plan.status, plan.report.termination) == ("feasible", "finished")


def test_a_replan_with_no_time_to_count_moves_leaves_a_hopeless_plan(monkeypatch):
    topology, tables = Topology(4), [Table(f"t{index}", 1000, 64, pooling_factors=500) for index in range(4)]
    previous = optimize(topology, tables, constraints={"*": Constraints(ranks=[0])}, solver="greedy", batch_size=8192)
    monkeypatch.setattr("optplan.planning.replanning._SECONDS_PER_TABLE", 1000)
    options = {"previous": previous, "solver": "greedy", "batch_size": 8192}
    assert optimize(topology, tables, **options).report.termination == "time_limit"
    assert optimize(topology, tables, max_moved=0, time_limit=0.3, **options).placements == previous.placements


def test_what_stays_of_a_row_wise_plan_does_not_grow_with_the_ranks():
    def stays(world_size):
        job = Job(Topology(world_size), [Table("t", 10**8, 256)])
        shards = make_shards(job.tables[0], ShardingType.ROW_WISE, job.topology)
        encoded = encode(cost_model_of(job), merge_identical=False)
        return len(move_costs(encoded, job, [Placement("t", "row_wise", "fused", shards)], None).stays.kept)

    assert stays(1024) < 3 * stays(16)
