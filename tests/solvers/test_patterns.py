"""The bound by patterns, held below optima that brute force finds."""

import itertools
import random

import numpy as np
import pytest

from optplan import Constraints, Table, Topology
from optplan.models.inputs.job import Job
from optplan.solvers.bounds.patterns import tree
from optplan.solvers.control.budget import Budget
from tests.solvers.test_brute_force import known_optimum
from tests.solvers.test_relaxations import FEASIBLE, WHOLE, by_modules, problem_of, searcher_for
from tests.solvers.tiny import optimum, tiny_job


def by_patterns(problem, cutoff):
    grown = tree.Tree(searcher_for(problem).reduced().problem, cutoff, Budget(1))
    grown.grow(0.3)
    return grown.bound * cutoff


@pytest.mark.parametrize("seed", FEASIBLE)
def test_it_cuts_off_no_optimum(seed):
    best = known_optimum(seed)
    assert by_patterns(problem_of(tiny_job(seed)), 1.3 * best) <= best * (1 + 1e-7)


def packing(seed):
    """Eight whole tables, some of them twins, that nearly fill three ranks. Returns the problem and its optimum."""
    rng = random.Random(seed)
    shapes = [(rng.randrange(10**6, 10**7), rng.choice([32, 64, 128]), rng.uniform(5, 99)) for _ in range(6)]
    shapes += rng.choices(shapes, k=2)
    tables = [Table(f"t{i}", rows, dim, pooling_factors=bag) for i, (rows, dim, bag) in enumerate(shapes)]
    sizes = [rows * dim * 4 for rows, dim, _ in shapes]
    topology = Topology(3, hbm=int(max(1.25 * sum(sizes) / 3, 1.1 * max(sizes))), ddr=0, reserved_fraction=0)
    problem = problem_of(Job(topology, tables, batch_size=4096, optimizer="sgd", constraints=WHOLE))
    each = np.zeros((len(problem.kind_count), problem.resources))
    each[problem.loads.candidate, problem.loads.resource] = problem.loads.amount
    ranks = np.array(list(itertools.product(range(3), repeat=8)))
    loads = np.einsum("ptr,td->pdr", ranks[:, :, None] == np.arange(3), each[problem.item_kind])
    fits = (loads[:, problem.phases :] <= problem.capacity).all(axis=(1, 2))
    return problem, loads[fits, : problem.phases].max(axis=2).sum(axis=1).min() + problem.setup_cost.sum()


@pytest.mark.parametrize("steps", [60_000, 10])
def test_it_sees_bin_packing_and_stays_true_when_its_searches_are_cut_short(steps, monkeypatch):
    monkeypatch.setattr(tree, "_STEPS", steps)
    cases = [packing(seed) for seed in range(10)]
    ratios = [by_patterns(problem, 1.3 * best) / best for problem, best in cases]
    assert max(ratios) <= 1 + 1e-7
    if steps > 10:
        assert np.mean([by_modules(problem) / best for problem, best in cases]) < 0.97 < 0.99 < np.mean(ratios)


def on_hosts(seed):
    """Five tables that fill a host each, one of them perhaps in two pieces, and one whole table, on two hosts."""
    rng = random.Random(seed)
    shapes = [(10**6, rng.choice([64, 128]), rng.uniform(20, 99)) for _ in range(6)]
    tables = [Table(f"t{i}", rows, dim, pooling_factors=bag) for i, (rows, dim, bag) in enumerate(shapes)]
    kinds = [["table_wise", "table_row_wise"], ["table_wise"], ["grid_shard"], *[["table_row_wise"]] * 3]
    constraints = {
        table.name: Constraints(sharding_types=each, compute_kernels=["fused"], min_partition=table.dim // 2)
        for table, each in zip(tables, kinds, strict=True)
    }
    return Job(Topology(4, local_world_size=2), tables, batch_size=4096, optimizer="sgd", constraints=constraints)


def test_it_sees_that_a_piece_fills_one_host(monkeypatch):
    cases = [(problem_of(job), optimum(job)) for job in map(on_hosts, range(6))]
    ratios = [by_patterns(problem, 1.02 * best) / best for problem, best in cases]
    monkeypatch.setattr(tree, "_HOMES", 0)
    without_hosts = [by_patterns(problem, 1.02 * best) / best for problem, best in cases]
    assert max(ratios) <= 1 + 1e-7
    assert min(without_hosts) < 0.95 < 0.99 < min(ratios)
