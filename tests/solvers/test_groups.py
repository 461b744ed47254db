"""Groups too large to list every mix of kernels, in which each table has a choice of its own."""

import math
import random

import pytest

from optplan import Constraints, Infeasible, NoPlanFound, Table, Topology, examples, optimize
from optplan.models.costs.registry import cost_model_of
from optplan.models.encoding import groups
from optplan.models.encoding.encoding import encode
from optplan.models.inputs.job import Job
from tests.solvers.conftest import HEURISTICS
from tests.solvers.test_literal_program import literal_optimum
from tests.solvers.tiny import MIB, optimum


@pytest.fixture
def every_group_is_large(monkeypatch):
    monkeypatch.setattr(groups, "_MOST_MIXES", 1)


def grouped_job(seed):
    rng = random.Random(seed)
    tables = [
        Table(f"t{i}", rng.choice([900, 9_000, 40_000]), 32, pooling_factors=rng.choice([1, 80])) for i in range(4)
    ]
    kernels = ["fused", "fused_uvm"]
    constraints = {name: Constraints(compute_kernels=kernels, group="g") for name in ("t0", "t2")}
    constraints["t3"] = Constraints(compute_kernels=kernels, group="g", ranks=rng.choice([None, [1], [0, 2]]))
    need = sum(table.rows * 33 * 4 + 3e5 for table in tables)
    hbm = [int(need * rng.choice([0.3, 0.5, 0.7, 2])) for _ in range(3)]
    topology = Topology(3, hbm=hbm, ddr=rng.choice([0, 2 * MIB, 6 * MIB]), reserved_fraction=0)
    constraints["*"] = Constraints(prefer_fast_memory=False)
    return Job(topology, tables, batch_size=64, constraints=constraints, pipelined=seed % 2 == 1)


@pytest.mark.parametrize("seed", range(8))
def test_the_plan_is_the_optimum_of_brute_force(every_group_is_large, solver, seed):
    job = grouped_job(seed)
    if (best := optimum(job)) == math.inf:
        with pytest.raises((Infeasible, NoPlanFound) if solver in HEURISTICS else Infeasible):
            optimize(job, solver=solver, work_limit=1)
        return
    plan = optimize(job, solver=solver, work_limit=1)
    assert plan.lower_bound_ms <= best * (1 + 1e-9) <= plan.critical_path_ms * (1 + 2e-9)
    assert plan.status == "optimal" or solver in HEURISTICS


@pytest.mark.parametrize("seed", range(6))
def test_the_exported_program_has_the_same_optimum(every_group_is_large, seed, tmp_path):
    assert literal_optimum(grouped_job(seed), tmp_path) == pytest.approx(optimum(grouped_job(seed)), rel=1e-5)


def test_a_group_offloads_its_small_tables_where_ddr_has_no_room_for_the_large_one(solver):
    tables = [Table("big", 60_000_000, 128), *(Table(f"t{index}", 4_000_000, 128) for index in range(7))]
    topology = Topology.preset("a100", 2, hbm="40 GB", ddr="16 GB", reserved_fraction=0)
    together = {"*": Constraints(group="g")}
    plan = optimize(topology, tables, constraints=together, cost_model="torchrec", solver=solver, work_limit=1)
    assert plan["big"].compute_kernel == "fused"
    assert plan.critical_path_ms < 0.3275 or solver in HEURISTICS


def test_two_groups_of_thirteen_are_planned_to_proof():
    job = examples.load("mlperf-dlrm")
    halves = {table.name: Constraints(group=f"g{index // 13}") for index, table in enumerate(job.tables)}
    topology = Topology.preset("a100", 2, hbm="64 GiB")
    plan = optimize(topology, job.tables, batch_size=4096, constraints=halves, work_limit=2)
    assert any(placement.compute_kernel != "fused" for placement in plan.placements)
    assert plan.report.termination == "proof"
    assert plan.gap < 1e-4


def test_a_replan_keeps_a_large_group_together():
    tables = [Table(f"t{index}", 10**6, 64, pooling_factors=1 + index) for index in range(12)]
    topology = Topology(4, ddr="64 GiB")
    before = optimize(topology, tables, work_limit=0.2)
    together = {f"t{index}": Constraints(group="g") for index in range(9)}
    after = optimize(topology, tables, constraints=together, previous=before, work_limit=0.3)
    assert len({shard.rank for name in together for shard in after[name].shards}) == 1


def test_a_large_group_has_candidates_in_proportion_to_its_tables():
    tables = [Table(f"t{index}", 10**6, 64, pooling_factors=1 + index) for index in range(400)]
    groups_of_eight = {table.name: Constraints(group=f"g{index // 8}") for index, table in enumerate(tables)}
    problem = encode(cost_model_of(Job(Topology(16, ddr="64 GiB"), tables, constraints=groups_of_eight))).problem
    assert len(problem.candidates.kind) <= 5 * len(tables)
