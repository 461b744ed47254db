"""The bound by patterns, held below optima that brute force finds."""

import itertools
import random
from dataclasses import replace

import numpy as np
import pytest

from optplan import Constraints, Table, Topology
from optplan.models.inputs.job import Job
from optplan.solvers.control.budget import Budget
from optplan.solvers.control.settings import Settings
from optplan.solvers.heuristics.dive import Diver
from optplan.solvers.patterns import nodes, tree
from optplan.solvers.search.annealing import Schedule
from optplan.solvers.solve import solve
from tests.solvers.test_brute_force import known_optimum
from tests.solvers.test_relaxations import FEASIBLE, WHOLE, by_modules, problem_of, searcher_for
from tests.solvers.tiny import optimum, tiny_job


def by_patterns(problem, cutoff):
    grown = tree.Tree(nodes.Nodes(searcher_for(problem).reduced().problem, cutoff, Budget(1)))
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
    monkeypatch.setattr(nodes, "_STEPS", steps)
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


def beside_small_tables(seed):
    """One table fills a host with lookups, which leaves no time there for the small ones that are cheap to send."""
    rng = random.Random(seed)
    tables = [Table(f"t{i}", 10**6, 128, pooling_factors=rng.uniform(15, 20)) for i in range(7)]
    tables.append(Table("busy", 10**6, 32, pooling_factors=rng.uniform(150, 200)))
    constraints = WHOLE | {"busy": Constraints(sharding_types=["table_row_wise"], compute_kernels=["fused"])}
    return Job(Topology(4, local_world_size=2), tables, batch_size=4096, optimizer="sgd", constraints=constraints)


def test_it_sees_that_a_host_which_is_full_in_one_phase_cannot_take_its_share_of_another(monkeypatch):
    monkeypatch.setattr(tree, "_MOST_PATIENCE", 0)  # so that no shard ever needs a pattern
    for job in map(beside_small_tables, range(3)):
        problem, best = problem_of(job), optimum(job)
        assert 1.03 * by_modules(problem) < by_patterns(problem, 1.3 * best) <= best * (1 + 1e-7)


def crowded_hosts(seed, count=24):
    """Tables of all sizes that nearly fill four hosts, so that several must be split over one."""
    rng = random.Random(seed)
    shapes = [
        (int(10 ** rng.uniform(5, 7.3)), rng.choice([64, 128, 256]), 10 ** rng.uniform(0, 2)) for _ in range(count)
    ]
    tables = [Table(f"t{i}", rows, dim, pooling_factors=bag) for i, (rows, dim, bag) in enumerate(shapes)]
    hbm = int(1.2 * sum(rows * dim * 4 for rows, dim, _ in shapes) / 16) + 2**29
    topology = Topology(16, local_world_size=4, hbm=hbm, ddr=0, reserved_fraction=0)
    types = {"*": Constraints(sharding_types=["table_wise", "table_row_wise", "grid_shard"], compute_kernels=["fused"])}
    return problem_of(Job(topology, tables, batch_size=2048, optimizer="sgd", constraints=types))


@pytest.mark.parametrize("seed", range(4))
def test_no_node_that_holds_a_plan_has_a_bound_above_it(seed):
    """Each node narrows the lengths, the candidates and the hosts at random around a good plan."""
    problem, draw = crowded_hosts(seed), np.random.default_rng(seed)
    plan = solve(problem, Settings(work_limit=0.2)).assignment
    solver = nodes.Nodes(problem, 2 * problem.objective(plan), Budget(1))
    (item, start), root, size = problem.pieces_of(plan), solver.root(), solver.shards.size
    pieces, load = plan.choice[item], np.zeros((problem.ranks, size.shape[1]))
    for candidate, first in zip(pieces, start, strict=True):
        load[first : first + problem.candidates.span[candidate]] += size[candidate]
    lengths = np.maximum(load.max(axis=0), solver.shards.peak[plan.choice].max(axis=0))
    lengths = np.maximum(lengths, solver.shards.mean_loads(plan.choice))
    on_hosts, bounds = np.flatnonzero(solver.fills_host[pieces]), []
    for _ in range(25):
        homed = draw.permutation(on_hosts)[: draw.integers(1, len(on_hosts) + 1)]
        homes = zip(pieces[homed], np.unique(start[homed], return_inverse=True)[1], strict=True)
        allowed = (draw.random(len(size)) < draw.random()) & ~np.isin(
            solver.shards.kind, solver.shards.kind[pieces[homed]]
        )
        allowed[plan.choice] = True
        low, high = lengths * draw.uniform(0.7, 1, len(lengths)), lengths * draw.uniform(1, 1.05, len(lengths))
        node = root._replace(allowed=allowed, paid=solver.needs[plan.choice].any(axis=0), low=low, high=high)
        bounds.append(2 * solver.solved(node._replace(homes=tuple(homes), level=draw.integers(5))).bound)
    assert 0.95 < max(bounds) <= 1 + 1e-7


def test_a_dive_gives_every_piece_a_host_and_starts_better_searches_than_its_choice_alone():
    """A dive that cannot beat the plan in hand gives nothing."""
    with_hosts, without = [], []
    for seed in range(4):
        searcher = searcher_for(problem := crowded_hosts(seed, count=40))
        searcher.incumbent.offer(start := solve(problem, Settings(work_limit=0.1)).assignment)
        assert Diver.may_help(searcher)
        for dived in filter(None, map(Diver(searcher).dive, [start] * 4)):
            item, first = problem.pieces_of(dived)
            assert ((first >= 0) == (problem.candidates.span[dived.choice[item]] == 4)).all()
            unplaced = replace(dived, starts=np.full_like(dived.starts, -1))
            for results, each in (with_hosts, dived), (without, unplaced):
                results.append(searcher.search(each, Schedule(1e-2), 0.01)[0] / problem.objective(start))
    assert len(with_hosts) >= 8 and np.median(with_hosts) < 0.99 * np.median(without)
