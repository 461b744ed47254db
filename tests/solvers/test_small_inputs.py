"""Small inputs with known answers. Each stands for a fault that people have met with sharded embeddings."""

import json
import os
import random
import subprocess
import sys
import warnings

import pytest

from optplan import Constraints, Infeasible, InvalidInput, NoPlanFound, Table, Topology, optimize

GIB = 2**30
WHOLE = {"*": Constraints(sharding_types=["table_wise"])}


def cluster(world_size, hbm="80 GiB", **options):
    return Topology(world_size, **{"hbm": hbm, "ddr": 0, "reserved_fraction": 0} | options)


def gib_table(name, gib, **options):
    return Table(name, int(gib * GIB) // 512, 128, **options)


def plan_for(topology, tables, **options):
    return optimize(topology, tables, **{"batch_size": 8, "optimizer": "sgd", "work_limit": 1} | options)


def by_rank(plan, values):
    ranks = [placement.shards[0].rank for placement in plan.placements]
    return sorted(sorted(v for v, r in zip(values, ranks, strict=True) if r == rank) for rank in set(ranks))


def test_a_packing_that_largest_first_misses(solver):
    sizes = [3, 3, 2, 2, 2]
    tables = [gib_table(f"t{index}", size) for index, size in enumerate(sizes)]
    assert by_rank(plan_for(cluster(2, "6.1 GiB"), tables, constraints=WHOLE, solver=solver), sizes) == [
        [2, 2, 2],
        [3, 3],
    ]


def test_a_balance_that_largest_first_misses(exact_solver):
    lengths = [300, 300, 200, 200, 200]
    tables = [Table(f"t{index}", 10_000, 128, pooling_factors=length) for index, length in enumerate(lengths)]
    plan = plan_for(cluster(2), tables, constraints=WHOLE, solver=exact_solver)
    assert by_rank(plan, lengths) == [[200, 200, 200], [300, 300]]
    assert (plan.status, plan.report.termination) == ("optimal", "proof")


def test_a_table_too_large_for_its_constraint(solver):
    with pytest.raises(Infeasible, match=r"table 'big'.* 4\.00 GiB .*short of hbm.*without its sharding_types"):
        plan_for(cluster(8, "16 GiB"), [gib_table("big", 20)], constraints=WHOLE, solver=solver)


def test_tables_too_large_together(solver):
    with pytest.raises(Infeasible, match=r"at least 36\.00 GiB of hbm.* 4\.00 GiB .*short.*largest are table 'c'"):
        plan_for(cluster(2, "16 GiB"), [gib_table("a", 10), gib_table("b", 12), gib_table("c", 14)], solver=solver)


def test_tables_that_fit_in_total_but_do_not_pack(solver):
    tables = [gib_table(name, 10) for name in "abc"]
    with pytest.raises(NoPlanFound if solver == "greedy" else Infeasible, match=r"4\.00 GiB .*short of hbm on rank"):
        plan_for(cluster(2, "16 GiB"), tables, constraints=WHOLE, solver=solver)


@pytest.mark.parametrize(("dtype", "gib"), [("fp32", 30), ("fp16", 25)])
def test_adam_state_is_fp32(dtype, gib):
    plan = plan_for(cluster(1), [Table("t", 20_971_520, 128, dtype=dtype)], optimizer="adam", constraints=WHOLE)
    assert plan.state_bytes == (gib * GIB,)
    assert gib * GIB < plan.hbm_bytes[0] < gib * GIB + 2**20


def test_each_column_shard_has_its_own_row_state(solver):
    slivers = {"t": Constraints(sharding_types=["column_wise"], min_partition=4, max_partition=4)}
    plan = plan_for(
        cluster(4), [Table("t", 2**28, 16)], optimizer="rowwise_adagrad", constraints=slivers, solver=solver
    )
    assert plan.state_bytes == (5 * GIB,) * 4


@pytest.mark.parametrize(("dim", "padded"), [(1, 4), (10, 12)])
def test_padding_is_counted(dim, padded):
    plan = plan_for(cluster(1), [Table("t", 1000, dim)], constraints=WHOLE)
    assert plan.state_bytes == (1000 * padded * 4,)
    assert plan["t"].shards[0].size == (1000, dim)


def test_max_partition_splits_a_wide_table(solver):
    plan = plan_for(
        cluster(2), [Table("t", 40_960, 1280)], constraints={"t": Constraints(max_partition=512)}, solver=solver
    )
    widths = [shard.size[1] for shard in plan["t"].shards]
    assert max(widths) <= 512
    assert sum(shard.size[0] * shard.size[1] for shard in plan["t"].shards) == 40_960 * 1280


def test_thousands_of_tables_on_a_thousand_ranks():
    rng = random.Random(0)
    tables = [
        Table(
            f"t{index}",
            int(10 ** rng.uniform(2, 7.5)),
            rng.choice([16, 64, 128, 256]),
            pooling_factors=rng.uniform(1, 50),
        )
        for index in range(5384)
    ]
    plan = optimize(Topology.preset("h100", 1024), tables, time_limit=4)
    assert len(plan.placements) == 5384
    assert 0 < plan.lower_bound_ms <= plan.critical_path_ms


def test_the_order_of_tables_and_the_hash_seed_change_nothing():
    program = """
import json, random, sys
from optplan import Table, Topology, optimize
tables = [Table(f"t{index}", 1_000_000, 64, pooling_factors=20) for index in range(8)]
random.Random(sys.argv[1]).shuffle(tables)
plans = [optimize(Topology(4), tables, solver=solver, time_limit=60) for solver in ("greedy", "lp", "cpsat", "auto")]
print(json.dumps([[plan.report.termination, plan.fingerprint, repr(plan.placements)] for plan in plans]))
"""
    first, second = (
        subprocess.check_output([sys.executable, "-c", program, seed], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in ("1", "2")
    )
    assert first == second
    assert [result[0] for result in json.loads(first)] == ["finished", "proof", "proof", "proof"]


def test_rows_are_split_to_match_unequal_ranks(solver):
    by_rows = {"t": Constraints(sharding_types=["row_wise"])}
    plan = plan_for(cluster(2, ["40 GiB", "16 GiB"]), [gib_table("t", 48)], constraints=by_rows, solver=solver)
    assert [round(used / GIB, 1) for used in plan.hbm_bytes] == [34.3, 13.7]


def test_a_group_shares_one_rank(solver):
    tables, group = [gib_table(name, 4) for name in "abc"], {"*": Constraints(group="user")}
    plan = plan_for(cluster(2, "16 GiB"), tables, constraints=group, solver=solver)
    assert len({shard.rank for placement in plan.placements for shard in placement.shards}) == 1
    with pytest.raises(Infeasible, match=r"group 'user'.* 2\.00 GiB .*short.*without its group"):
        plan_for(cluster(2, "10 GiB"), tables, constraints=group, solver=solver)


def test_a_large_group_offloads_what_it_must(solver):
    tables, group = [gib_table(f"t{size}", size) for size in range(1, 13)], {"*": Constraints(group="all")}
    plan = plan_for(
        cluster(2, "72 GiB", ddr="64 GiB"),
        tables,
        constraints=group,
        solver=solver,
        work_limit=0.3,
        cost_model="torchrec",
    )
    assert [p.table for p in plan.placements if p.compute_kernel != "fused"] == ["t12"]
    roomy = plan_for(
        cluster(2, ddr="64 GiB"), tables, constraints=group, solver=solver, work_limit=0.3, cost_model="torchrec"
    )
    assert roomy.critical_path_ms < plan.critical_path_ms
    assert plan.status == roomy.status == "optimal" or solver == "greedy"
    with pytest.raises(Infeasible, match=r"group 'all'.* 6\.00 GiB"):
        plan_for(cluster(2, "72 GiB"), tables, constraints=group, solver=solver)


@pytest.mark.parametrize("sharding_type", ["table_wise", "column_wise", "row_wise", "grid_shard", "data_parallel"])
def test_each_feature_is_costed_by_its_own_batch_size(sharding_type):
    def cost(*batch_sizes):
        table = Table("t", 1000, 64, pooling_factors=3, batch_sizes=batch_sizes)
        only = {"t": Constraints(sharding_types=[sharding_type])}
        return plan_for(cluster(4, local_world_size=2), [table], constraints=only, solver="greedy").critical_path_ms

    assert cost(8, 4096) == pytest.approx(cost(4104))
    assert cost(8, 8) < cost(8, 4096) < cost(4096, 4096)


def test_a_phase_that_an_engine_makes_slightly_negative(exact_solver):
    memory = {"device": "cpu", "ddr": (12 * 10**9, 15 * 10**9), "ssd": (0, 683462162)}
    tables = [
        Table("t0", 32, 64, pooling_factors=[1, 5], pooling="none", module="a"),
        Table("t1", 881638, 64, pooling_factors=200, pooling="none", module="b"),
        Table("t2", 681642, 6, pooling_factors=200, dtype="fp16", module="a"),
        Table("t3", 1068545, 64, pooling_factors=[200, 200], pooling="none", module="a"),
    ]
    topology = Topology(2, preset="h100", local_world_size=1, **memory)
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        plan = optimize(topology, tables, batch_size=16384, optimizer="adam", solver=exact_solver, work_limit=1)
    assert 0 < plan.lower_bound_ms <= plan.critical_path_ms


def test_too_many_shards_are_refused_before_the_search(monkeypatch):
    monkeypatch.setattr("optplan.solvers.solve._Solve", None)
    with pytest.raises(InvalidInput, match="163,840,000 shards, and the limit is 50,000,000"):
        optimize(Topology.preset("h100", 16_384), [Table(f"t{index}", 100, 16) for index in range(10_000)])


def test_a_search_keeps_within_the_limit_on_shards(monkeypatch):
    job = {"topology": cluster(8), "tables": [Table("t", 10**7, 128, pooling_factors=100)], "batch_size": 4096}
    assert len(plan_for(**job)["t"].shards) > 2
    monkeypatch.setattr("optplan.models.problem.problem.MAX_SHARDS", 2)
    assert len(plan_for(**job, work_limit=0.1)["t"].shards) <= 2
