"""Each part of a solver on its own, so that the search cannot hide a wrong bound or an idle engine."""

import random

import numpy as np
import pytest

from optplan import Constraints, Table, Topology, examples, optimize
from optplan.models.costs.registry import cost_model_of
from optplan.models.encoding.encoding import encode
from optplan.models.inputs.job import Job
from optplan.models.problem.problem import Assignment
from optplan.planning.last_resorts import offloading_candidates
from optplan.planning.run import Run
from optplan.planning.task import Task
from optplan.solvers.bounds import placed, pooled
from optplan.solvers.bounds.neighbourhood import improve_neighbourhood
from optplan.solvers.bounds.placed import solve_placed
from optplan.solvers.bounds.subsolver import Subsolver
from optplan.solvers.control.budget import Budget
from optplan.solvers.control.incumbent import Incumbent
from optplan.solvers.control.settings import Settings
from optplan.solvers.engines import processes
from optplan.solvers.heuristics.bring_back import bring_back, needless
from optplan.solvers.heuristics.tidy import tidy
from optplan.solvers.presolve.reductions import candidate_bounds, quick_bound
from optplan.solvers.search.searcher import Searcher
from optplan.solvers.solve import solve
from tests.solvers.test_brute_force import known_optimum
from tests.solvers.tiny import tiny_job

WHOLE = {"*": Constraints(sharding_types=["table_wise"], compute_kernels=["fused"])}


@pytest.fixture(params=list(processes.Engine))
def subsolver_for(request):
    process = processes.borrow(request.param)
    yield lambda problem: Subsolver(
        Searcher(Incumbent(problem), candidate_bounds(problem), Budget(20), [0]), process, request.param
    )
    processes.give_back(process)


def all_on_rank_zero(problem):
    return Assignment(problem.first_candidate[problem.item_kind], np.zeros(problem.first_slot[-1], np.int64))


def without_search(subsolver, monkeypatch):
    monkeypatch.setattr(subsolver.searcher, "search", lambda start, *_: (np.inf, start))
    return subsolver.searcher.incumbent


def needs_an_engine(seed):
    problem = encode(cost_model_of(tiny_job(seed))).problem
    return quick_bound(problem, candidate_bounds(problem)) < np.inf


@pytest.mark.parametrize("seed", list(filter(needs_an_engine, range(24))))
def test_relaxations_stay_below_the_optimum_and_the_whole_program_meets_it(subsolver_for, seed, monkeypatch):
    best = known_optimum(seed)
    subsolver = subsolver_for(encode(cost_model_of(tiny_job(seed))).problem)
    incumbent = without_search(subsolver, monkeypatch)
    incumbent.prove(min(best / 2, 1))  # only sets the scale
    monkeypatch.setattr(pooled, "_FEW_KINDS", 1 + seed % 4)
    monkeypatch.setattr(placed, "_FEW_VARIABLES", 0)
    pooled.solve_pooled(subsolver, 5)
    solve_placed(subsolver, 5, by_rank=False)
    assert incumbent.bound <= best
    solve_placed(subsolver, 5, by_rank=True)
    assert best * (1 - 1e-4) <= incumbent.bound <= best


@pytest.mark.parametrize("seed", range(3))
def test_ordering_the_hosts_cuts_off_no_optimum(subsolver_for, seed, monkeypatch):
    rng = random.Random(seed)
    tables = [Table(f"t{index}", 80_000, 64, pooling_factors=rng.uniform(1, 300)) for index in range(4)]
    sharded = {"*": Constraints(sharding_types=["grid_shard", "column_wise"], compute_kernels=["fused"])}
    job = Job(Topology(6, local_world_size=2, inter_host_bandwidth="200 GB/s"), tables, constraints=sharded)
    found = optimize(job, work_limit=0.3).critical_path_ms
    subsolver = subsolver_for(encode(cost_model_of(job)).problem)
    incumbent = without_search(subsolver, monkeypatch)
    incumbent.prove(found / 2)
    solve_placed(subsolver, 5, by_rank=False)
    assert 0.6 * found < incumbent.bound <= found


def test_rounding_cuts_see_that_three_tables_do_not_halve(subsolver_for, monkeypatch):
    job = Job(Topology(2), [Table(name, 1000, 64) for name in "abc"], constraints=WHOLE, cost_model="torchrec")
    subsolver = subsolver_for(problem := encode(cost_model_of(job)).problem)
    incumbent = without_search(subsolver, monkeypatch)
    incumbent.offer(all_on_rank_zero(problem))
    pooled.solve_pooled(subsolver, 5)
    assert incumbent.bound == pytest.approx(incumbent.objective * 2 / 3, rel=1e-4)


def test_neighbourhoods_alone_balance_a_bad_plan(subsolver_for):
    tables = [Table(f"t{index}", 1000, 64, pooling_factors=1 + index % 3) for index in range(24)]
    subsolver = subsolver_for(
        problem := encode(cost_model_of(Job(Topology(4), tables, constraints=WHOLE, cost_model="torchrec"))).problem
    )
    incumbent = subsolver.searcher.incumbent
    incumbent.offer(all_on_rank_zero(problem))
    worst = incumbent.objective
    for _ in range(6):
        improve_neighbourhood(subsolver, 0.05)
    assert incumbent.objective < 0.32 * worst


def test_among_equal_plans_fewer_shards_and_less_memory_win():
    tables = [Table("busy", 1000, 32, pooling_factors=5000), Table("a", 10**6, 128), Table("b", 10**6, 128)]
    columns = {"*": Constraints(sharding_types=["column_wise"], compute_kernels=["fused"])}
    encoded = encode(cost_model_of(Job(Topology(4), tables, constraints=columns, perf_model="busiest_rank")))
    problem = encoded.problem
    starts = np.ones(problem.first_slot[-1], np.int64)
    starts[problem.first_slot[2]] = 0
    slivers = Assignment(problem.first_candidate[problem.item_kind + 1] - 1, starts)
    assert sum(len(placement.shards) for placement in encoded.decode(slivers)) == 9
    placements = encoded.decode(tidy(problem, slivers, 0.02, Budget(1)))
    assert [len(placement.shards) for placement in placements] == [1, 1, 1]
    assert len({placement.shards[0].rank for placement in placements}) == 3
    assert {placement.sharding_type for placement in placements} == {"column_wise"}


def test_greedy_trades_its_tolerance_for_memory():
    job = examples.load("nvidia-medium")
    strict, default, loose = (optimize(job, solver="greedy", tolerance=value) for value in (0, 0.02, 0.5))
    assert default.critical_path_ms <= 1.02 * strict.critical_path_ms
    assert loose.critical_path_ms <= 1.5 * strict.critical_path_ms
    assert max(loose.hbm_bytes) < max(strict.hbm_bytes)


def test_greedy_follows_a_black_box_rating():
    problem = encode(cost_model_of(examples.load("mlperf-dlrm"))).problem

    def pieces(assignment):
        return float(problem.candidates.pieces[assignment.choice].sum())

    few, many = (solve(problem, Settings("greedy", rating=lambda a, s=sign: s * pieces(a))) for sign in (1, -1))
    assert pieces(few.assignment) < pieces(many.assignment)


def test_tables_that_fit_are_not_offloaded_just_because_their_rank_has_time():
    tables = [Table("busy", 1000, 32, pooling_factors=5000), *(Table(name, 10**7, 32) for name in "abc")]
    columns = {"*": Constraints(sharding_types=["column_wise"])}
    plan = optimize(Topology(4), tables, constraints=columns, perf_model="busiest_rank", work_limit=1)
    assert {placement.compute_kernel for placement in plan.placements} == {"fused"}


def test_an_engine_s_answer_places_the_pieces_that_fill_every_rank(subsolver_for):
    tables = [Table(name, 10**6, 64, pooling_factors=50) for name in "abc"]
    either = {"*": Constraints(sharding_types=["table_wise", "row_wise"], compute_kernels=["fused"])}
    subsolver = subsolver_for(problem := encode(cost_model_of(Job(Topology(2), tables, constraints=either))).problem)
    incumbent = subsolver.searcher.incumbent
    incumbent.offer(all_on_rank_zero(problem))
    improve_neighbourhood(subsolver, 1)
    assert (problem.candidates.span[incumbent.assignment.choice] == 2).any()
    assert problem.pieces_of(incumbent.assignment)[1].min() == 0


def test_whole_column_wise_tables_join_a_table_wise_collective():
    tables = [Table(name, 1000, 32) for name in "ab"]
    job = Job(Topology(2), tables, constraints={"a": Constraints(sharding_types=["table_wise"])}, runtime="torchrec")
    encoded = encode(cost_model_of(job))
    candidates = range(*encoded.problem.first_candidate[1:3])
    by_columns = next(c for c in candidates if encoded.splits_for(1, c)[0][1].sharding_type == "column_wise")
    assignment = Assignment(np.array([0, by_columns]), np.array([0, 1]))
    plan = Run(Task(encoded.model, Settings())).checked(encoded, assignment)
    assert {placement.sharding_type for placement in plan.placements} == {"table_wise"}
    assert plan.critical_path_ms < encoded.problem.objective(assignment)


def test_a_table_that_comes_back_makes_the_others_on_its_rank_give_way():
    """Only rank 1 has room for `cold`, and it starts with as much work as rank 0."""
    topology = Topology(2, hbm=("0.4 GiB", "2 GiB"), reserved_fraction=0)
    tables = [Table("cold", 2_000_000, 128), *(Table(f"t{index}", 1000, 128) for index in range(5))]
    whole = {"*": Constraints(sharding_types=["table_wise"], exchanges="outputs")}
    encoded = encode(cost_model_of(Job(topology, tables, constraints=whole)))
    problem, offloads = encoded.problem, offloading_candidates(encoded)
    choice = problem.first_candidate[problem.item_kind].copy()
    choice[0] = np.flatnonzero(offloads)[0]
    start = Assignment(choice, np.array([0, 0, 0, 1, 1, 1]))
    found = bring_back(problem, start, offloads, Budget(0.5, np.inf))
    assert not offloads[found.choice].any() and found.starts[0] == 1
    assert np.bincount(found.starts).tolist() == [3, 3]
    assert problem.objective(found) < problem.objective(start)


@pytest.mark.parametrize(("large", "banned"), [(1, 24), (0, 0)], ids=["beside a large one", "alone"])
def test_the_search_keeps_small_tables_in_fast_memory_unless_they_must_leave(large, banned):
    tables = [Table(f"t{index}", 10**6 + index, 128, pooling_factors=20) for index in range(24)]
    tables += [Table("large", 10**8, 128)] * large
    whole = {"*": Constraints(sharding_types=["table_wise"], exchanges="outputs")}
    topology = Topology(2, hbm="8 GiB" if large else "4 GiB", reserved_fraction=0)
    encoded = encode(cost_model_of(Job(topology, tables, constraints=whole)))
    unused = needless(encoded.problem, offloading_candidates(encoded))
    assert len(set(encoded.problem.candidates.kind[unused])) == banned


def test_the_work_of_a_later_attempt_does_not_depend_on_how_long_an_earlier_one_took(monkeypatch):
    limits = []

    def noted(problem, settings, **options):
        if settings.solver == "auto":
            limits.append((settings.time_limit, options["spent"]))
        return solve(problem, settings, **options)

    monkeypatch.setattr("optplan.planning.run.solve", noted)
    job = Job(Topology(2, hbm="1 GiB"), [Table("large", 10**7, 128)], batch_size=8)
    first, second = (optimize(job, time_limit=600) and limits[-1] for _ in range(2))
    assert first[0] == second[0] and first[1] != second[1]
