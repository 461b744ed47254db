import random
from dataclasses import replace

import numpy as np
import pytest

from optplan import Constraints, Infeasible, NoPlanFound, Plan, Table, Topology, diff, optimize
from optplan.models.costs.pricing import price
from optplan.models.costs.registry import cost_model_of
from optplan.models.costs.transfers import moved_bytes
from optplan.models.encoding.encoding import encode
from optplan.models.encoding.matching import nearest_assignment
from optplan.models.encoding.move_costs import move_costs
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

    times, moves = every_plan(job, moved)
    if not len(times):
        with pytest.raises(Infeasible):
            optimize(job, previous=previous, work_limit=1)
        return
    plan = optimize(job, previous=previous, work_limit=1)
    assert plan.critical_path_ms <= 1.02 * times.min()
    assert diff(previous, plan).moved_bytes <= moves[times <= 1.0199 * times.min()].min()

    budget = int(np.quantile(moves, 0.1))
    plan = optimize(job, previous=previous, max_moved=budget, work_limit=1)
    assert diff(previous, plan).moved_bytes <= budget
    assert plan.critical_path_ms == pytest.approx(times[moves <= budget].min(), rel=1e-4)
    if moves.min() > 0:
        with pytest.raises((Infeasible, NoPlanFound), match="max_moved"):
            optimize(job, previous=previous, max_moved=int(moves.min()) - 1, work_limit=1)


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
    previous = optimize(topology, tables, solver=solver, work_limit=0.5)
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
    options = {"constraints": {"*": Constraints(sharding_types=["table_wise"])}, "optimizer": "sgd"}
    previous = optimize(Topology(4), tables, **options)
    plan = optimize(Topology(2), tables, previous=previous, **options)
    assert diff(previous, plan).moved_bytes == 2 * 1000 * 32 * 4
    with pytest.raises(Infeasible, match=r"every plan moves at least 250\.00 KiB"):
        optimize(Topology(2), tables, previous=previous, max_moved="100 KiB", **options)


def test_replanning_onto_one_rank():
    tables = many_tables(4, seed=3)
    plan = optimize(Topology(1), tables, previous=optimize(Topology(2), tables, work_limit=0.1), work_limit=0.1)
    assert {shard.rank for placement in plan.placements for shard in placement.shards} == {0}
