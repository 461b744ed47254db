"""The bounds that need no placing, each held below an optimum that another method finds."""

import math
import random
from itertools import product
from types import SimpleNamespace

import highspy
import numpy as np
import pytest

from optplan import Constraints, Table, Topology, optimize
from optplan.models.costs.registry import cost_model_of
from optplan.models.encoding.encoding import encode
from optplan.models.inputs.job import Job
from optplan.solvers.bounds import modules, parts
from optplan.solvers.control.budget import Budget
from optplan.solvers.control.incumbent import Incumbent
from optplan.solvers.engines import highs
from optplan.solvers.presolve.reductions import candidate_bounds, quick_bound
from optplan.solvers.presolve.without_memory import without_memory
from optplan.solvers.program.counts import add_counts, counts_worth_trying
from optplan.solvers.program.cuts import whole_unit_cuts
from optplan.solvers.program.formulation import Formulation
from optplan.solvers.program.program import EngineLimits
from optplan.solvers.search.searcher import Searcher
from tests.solvers.test_brute_force import SEEDS, known_optimum
from tests.solvers.tiny import optimum, tiny_job

FEASIBLE = [seed for seed in SEEDS if known_optimum(seed) < math.inf]
WHOLE = {"*": Constraints(sharding_types=["table_wise"], compute_kernels=["fused"])}


def problem_of(job):
    return encode(cost_model_of(job)).problem


def searcher_for(problem):
    incumbent, bounds = Incumbent(problem), candidate_bounds(problem)
    incumbent.prove(quick_bound(problem, bounds))
    return Searcher(incumbent, bounds, Budget(20), [0])


def by_modules(problem):
    searcher = searcher_for(problem)
    modules.solve_by_modules(searcher, searcher.reduced(), 2)
    return searcher.incumbent.bound


def solved(formulation):
    solution = highs.solve(formulation.program, EngineLimits(5, 1e-6), lambda _: None)
    return solution.bound * formulation.scale, solution.values


def pooled(problem, scale):
    formulation = Formulation(problem, scale, 2 * scale)
    formulation.phases_outlast_their_pieces(formulation.footprint.peak > 0)
    return formulation


def several_modules(seed):
    rng = random.Random(seed)
    tables = [
        Table(
            f"t{i}",
            rng.choice([10**4, 10**6, 10**7]),
            rng.choice([32, 128]),
            pooling_factors=rng.uniform(1, 99),
            module=f"m{i % 4}",
        )
        for i in range(12)
    ]
    hbm = int(sum(table.rows * table.dim * 4 for table in tables) / 8 * rng.choice([0.7, 1.3, 9])) + 2**28
    return Job(Topology(8, local_world_size=4, hbm=hbm, ddr="64 GiB", reserved_fraction=0), tables, batch_size=1024)


@pytest.mark.parametrize("seed", FEASIBLE)
def test_the_bound_by_modules_stays_below_the_optimum(seed):
    assert by_modules(problem_of(tiny_job(seed))) <= known_optimum(seed) * (1 + 1e-9)


@pytest.mark.parametrize("seed", range(6))
def test_the_bound_by_modules_is_between_the_quick_bound_and_an_engine_s(seed):
    problem = problem_of(several_modules(seed))
    quick = (searcher := searcher_for(problem)).incumbent.bound
    formulation = pooled(searcher.reduced().problem, 2 * quick)
    for cut, units in product(whole_unit_cuts(formulation), (1, 2, 4, 8)):
        formulation.chunks_are_whole(cut._replace(size=units * cut.size), problem.ranks)
    assert 1.01 * quick < by_modules(problem) <= solved(formulation)[0] * (1 + 1e-5)


@pytest.mark.parametrize("seed", FEASIBLE)
def test_ignoring_memory_cuts_off_no_optimum(seed):
    best = known_optimum(seed)
    formulation = pooled(without_memory(searcher_for(problem_of(tiny_job(seed))).reduced()).problem, best)
    formulation.place_pieces(1)
    assert solved(formulation)[0] <= best * (1 + 1e-6)


@pytest.mark.parametrize("most_cells", [1, 8])
@pytest.mark.parametrize("seed", FEASIBLE[:12])
def test_counting_large_pieces_cuts_off_no_optimum(seed, most_cells, monkeypatch):
    monkeypatch.setattr("optplan.solvers.program.counts.MOST_CELLS", most_cells)
    best = known_optimum(seed)
    formulation = pooled(searcher_for(problem_of(tiny_job(seed))).reduced().problem, best)
    loose, values = solved(formulation)
    if counts := counts_worth_trying(formulation, values, np.zeros(0, np.int64)):
        add_counts(formulation, [count for count in counts if count.span == counts[0].span][:3])
    assert loose * (1 - 1e-5) <= solved(formulation)[0] <= best * (1 + 1e-6)


def test_counting_sees_that_three_tables_do_not_halve():
    job = Job(Topology(2), [Table(name, 1000, 64) for name in "abc"], constraints=WHOLE, cost_model="torchrec")
    best = optimize(job, work_limit=0.2).critical_path_ms
    formulation = pooled(problem_of(job), best)
    loose, values = solved(formulation)
    add_counts(formulation, counts_worth_trying(formulation, values, np.zeros(0, np.int64))[:1])
    assert (loose, solved(formulation)[0]) == pytest.approx((0.75 * best, best), rel=1e-4)


@pytest.mark.parametrize(("cutoff", "bound"), [(math.inf, -math.inf), (2.0, 2.0)])
def test_infeasible_is_no_proof_while_highs_holds_a_solution_below_the_cutoff(cutoff, bound):
    found = highspy.SolutionStatus.kSolutionStatusFeasible
    engine = SimpleNamespace(
        getInfo=lambda: SimpleNamespace(primal_solution_status=found, objective_function_value=3.0),
        getModelStatus=lambda: highspy.HighsModelStatus.kInfeasible,
        getSolution=lambda: SimpleNamespace(col_value=[1.0]),
    )
    assert highs._decode(engine, cutoff).bound == bound


def on_a_base(seed):
    """Two tables that must be split by rows, and leave little room for a third that would fit whole."""
    rng = random.Random(seed)
    rows = [rng.randrange(6, 9) * 10**6, rng.randrange(6, 9) * 10**6, rng.randrange(3, 6) * 10**6]
    tables = [Table(f"t{i}", each, 128, pooling_factors=2) for i, each in enumerate(rows)]
    tables += [Table(f"small{i}", 1000, 128, pooling_factors=2) for i in range(2)]
    either = Constraints(sharding_types=["table_wise", "row_wise"], compute_kernels=["fused"], exchanges=["outputs"])
    topology = Topology(4, local_world_size=1, hbm=int(5.9e6 * 512), ddr=0, reserved_fraction=0)
    return Job(topology, tables, batch_size=4096, optimizer="sgd", constraints={"*": either})


def test_a_piece_must_fit_on_top_of_what_all_ranks_hold(monkeypatch):
    cases = [(problem_of(job), optimum(job)) for job in map(on_a_base, range(4))]
    ratios = [by_modules(problem) / best for problem, best in cases]
    monkeypatch.setattr(parts, "_LARGE_PIECE", 2)
    without_bases = [by_modules(problem) / best for problem, best in cases]
    assert max(ratios) <= 1 + 1e-7 and np.mean(ratios) > 1.03 * np.mean(without_bases)
