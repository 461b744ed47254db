"""The planner's side of distinct rows, a narrow wire and replicas."""

import json
import pickle
import random
from dataclasses import replace

import numpy as np
import pytest

from optplan import Constraints, Infeasible, InvalidInput, Placement, Plan, Table, Topology, diff, optimize, plots
from optplan.cli.main import main
from optplan.models.costs.registry import cost_model_of
from optplan.models.encoding.encoding import encode
from optplan.models.encoding.matching import nearest_assignment
from optplan.models.encoding.move_costs import move_costs
from optplan.models.inputs.job import Job
from optplan.profiling import Profiler
from tests.solvers.tiny import optimum, tiny_job

SLOW = Topology(8, local_world_size=4, inter_host_bandwidth="1 GB/s")
HISTORY = Table("history", 10**6, 64, pooling_factors=100, pooling="none")
ONE_HOT = [Table(f"t{index}", 10**6 + index, 128) for index in range(8)]
QUICK = {"batch_size": 256, "work_limit": 0.3}


def batches(kind):
    draw = np.random.default_rng(0)
    ids = draw.zipf(1.2, (40, 25_600)) * 7919 if kind == "zipf" else draw.integers(0, 10**6, (40, 25_600))
    return ids % 10**6


def profile_of(ids):
    profiler = Profiler([HISTORY])
    for each in ids:
        profiler.add({"history": (each, np.full(256, 100))})
    return profiler.profile()


@pytest.fixture(scope="module")
def skewed():
    return optimize(SLOW, [HISTORY], profile=profile_of(batches("zipf")), **QUICK)


def test_the_solver_asks_for_distinct_rows_where_ids_repeat(skewed):
    plain = optimize(skewed.job, constraints={"*": Constraints(exchanges="outputs")}, work_limit=0.3)
    distinct = np.mean([len(np.unique(each)) for each in batches("zipf")])
    assert (skewed["history"].exchange, plain["history"].exchange) == ("distinct_rows", "outputs")
    assert sum(skewed.network_bytes) / sum(plain.network_bytes) == pytest.approx(distinct / 25_600, rel=0.1)
    assert "distinct rows" in str(skewed)
    assert "outputs" in {each.placement.exchange for each in skewed.explain("history").alternatives}


def test_it_keeps_outputs_for_uniform_ids_and_without_a_profile():
    plan = optimize(
        replace(SLOW, inter_host_bandwidth=25e9), [HISTORY], profile=profile_of(batches("uniform")), **QUICK
    )
    small = replace(HISTORY, rows=20_000)
    assert plan["history"].exchange == optimize(SLOW, [small], **QUICK)["history"].exchange == "outputs"
    named = {"*": Constraints(exchanges=["outputs", "distinct_rows"], sharding_types=["row_wise"])}
    assert optimize(SLOW, [small], constraints=named, **QUICK)["history"].exchange == "distinct_rows"


def test_a_data_parallel_table_cannot_ask_for_rows():
    with pytest.raises(InvalidInput, match="no rows to ask for"):
        optimize(
            SLOW, ONE_HOT, constraints={"*": Constraints(exchanges="distinct_rows", sharding_types="data_parallel")}
        )


@pytest.mark.parametrize("cost_model", ["hardware", "torchrec"])
def test_a_narrow_wire_halves_the_vectors_and_not_the_ids(cost_model):
    plain = optimize(
        SLOW, ONE_HOT, cost_model=cost_model, constraints={"*": Constraints(sharding_types="table_wise")}, **QUICK
    )
    narrow = Plan.from_placements(SLOW, ONE_HOT, plain.placements, batch_size=256, wire="bf16", cost_model=cost_model)
    assert sum(narrow.network_bytes) / sum(plain.network_bytes) == pytest.approx((512 + 8) / (1024 + 8))
    assert narrow.critical_path_ms < 0.7 * plain.critical_path_ms
    leaving = sum(2 * 256 * table.dim for table in ONE_HOT[1:]) * (cost_model == "hardware")  # gradients, in 16 bits
    assert max(np.subtract(narrow.hbm_bytes, plain.hbm_bytes)) == pytest.approx(leaving, rel=0.05)


def test_replicas_send_only_their_averages_between_hosts():
    table = Table("t", 1000, 64, pooling_factors=500)  # every row is touched
    placement = Placement("t", "table_wise", "fused", [(1, (0, 0), (1000, 64))])
    plan = Plan.from_placements(SLOW, [table], [placement], replicas=2, sync_every=10, optimizer="adagrad")
    assert plan.network_bytes == (0, 51_200, 0, 0) * 2
    assert plan.hbm_bytes[1] == plan.hbm_bytes[5] > plan.hbm_bytes[0] == plan.hbm_bytes[7]
    assert plan.phases[-1].name == "replica sync" and len(plan.phases[-1].rank_ms) == 8
    sparse = Plan.from_placements(
        SLOW, [replace(table, pooling_factors=0.001)], [placement], replicas=2, optimizer="sgd"
    )
    assert sparse.network_bytes[1] == pytest.approx(8 * 0.512 * 256, rel=0.02)
    with pytest.raises(InvalidInput, match="rank 5 is outside"):
        Plan.from_placements(SLOW, [table], [replace(placement, shards=[(5, (0, 0), (1000, 64))])], replicas=2)


def test_an_averaging_sends_ids_to_each_copy_on_another_host_and_data_parallel_tables_whole():
    table, shards = Table("t", 10**9, 6), [(rank, (0, 0), (10**9, 6)) for rank in range(2)]
    roomy, job = replace(SLOW, hbm="1 TB"), {"replicas": 4, "batch_size": 10, "optimizer": "rowwise_adagrad"}
    sharded = Plan.from_placements(roomy, [table], [Placement("t", "table_wise", "fused", shards[:1])], **job)
    copied = Plan.from_placements(roomy, [table], [Placement("t", "data_parallel", "dense", shards)], **job)
    assert sharded.network_bytes[0] == pytest.approx(80 * 28 / 2 + 2 * 20 * 4)
    assert copied.network_bytes[0] == 10**9 * 28 / 2


@pytest.mark.parametrize("replicas", [3, 0, "many", 16, 1.5])
def test_replicas_must_divide_the_cluster(replicas):
    with pytest.raises(InvalidInput, match="replicas"):
        optimize(SLOW, ONE_HOT, replicas=replicas)


def test_every_replica_must_fit_its_own_ranks():
    lopsided = replace(SLOW, hbm=["2 GB"] * 4 + ["0.5 GB"] * 4, ddr=0)
    with pytest.raises(Infeasible):
        optimize(lopsided, ONE_HOT, replicas=2, **QUICK)
    assert optimize(lopsided, ONE_HOT, replicas="auto", sync_every=100, **QUICK).replicas == 1


@pytest.mark.parametrize("seed", [2, 4, 5, 7, 8, 10])
def test_auto_finds_the_best_number_and_its_bound_covers_all(seed):
    job = tiny_job(seed)
    either = Constraints(exchanges=["outputs", "distinct_rows"], sharding_types=["table_wise", "row_wise"])
    topology = replace(job.topology, hbm=10**9)
    job = replace(
        job, topology=topology, constraints={"*": Constraints(compute_kernels=["fused", "dense"]), "t0": either}
    )
    job = replace(job, replicas="auto", sync_every=random.Random(seed).choice([1, 4, 100]), wire="fp16")
    best = min(optimum(replace(job, replicas=count)) for count in job.replica_counts())
    plan = optimize(job, work_limit=4)
    assert plan.lower_bound_ms <= best * (1 + 1e-9) <= plan.critical_path_ms * (1 + 2e-9) <= best * (1 + 2e-4)
    assert plan.report.termination == "proof"


@pytest.fixture(scope="module")
def replicated(skewed):
    return optimize(
        skewed.job,
        replicas="auto",
        sync_every=50,
        wire="bf16",
        constraints={"*": Constraints(ranks=[0, 1, 2, 3])},
        work_limit=0.5,
    )


def test_plans_with_all_three_are_saved_stored_and_drawn(skewed, replicated, tmp_path):
    assert replicated.replicas == 2 and "2 replicas of 4 ranks" in str(replicated)
    for plan in (skewed, replicated):
        plan.save(tmp_path / "plan.json")
        assert Plan.load(tmp_path / "plan.json") == plan == pickle.loads(pickle.dumps(plan))
        assert Plan.load(tmp_path / "plan.json").explain("history").current.critical_path_ms == pytest.approx(
            plan.critical_path_ms
        )
        first, again = (optimize(plan.job, store=tmp_path / "plans.db", work_limit=0.5) for _ in range(2))
        assert (again.replayed, again, again.network_bytes) == (True, plan, first.network_bytes)
        assert main(["report", str(tmp_path / "plan.json")]) == 0
        assert plots.memory(plan).get_legend_handles_labels()[1] != ["used"]


@pytest.mark.parametrize(("before", "after"), [(1, 2), (2, 1), (2, 2), (4, 2), (2, 8)])
def test_the_solver_counts_the_bytes_that_diff_does(before, after):
    tables = [*ONE_HOT[:3], Table("small", 10, 8)]
    old, new = (
        optimize(SLOW, tables, replicas=n, solver="greedy", batch_size=b) for n, b in ((before, 64), (after, 9000))
    )
    encoded = encode(cost_model_of(new.job), merge_identical=False)
    moves = move_costs(encoded, old.job, old.placements, None)
    change = diff(old, new)
    assert moves.moved(encoded.problem, nearest_assignment(encoded, new.placements)) == change.moved_bytes
    assert all(each.source != each.destination and max(each[1:3]) < 8 for each in change.transfers)
    assert change.moved_bytes >= sum(new.state_bytes) - sum(old.state_bytes)


def test_a_replan_keeps_its_number_of_replicas_while_that_is_good_enough():
    job = Job(SLOW, [replace(table, rows=2000) for table in ONE_HOT], replicas="auto", sync_every=100, batch_size=256)
    old = optimize(job, replicas=2, work_limit=0.3)
    assert optimize(job, work_limit=1).replicas > 2
    assert not diff(old, optimize(job, previous=old, max_moved=0, work_limit=1)).moved_bytes
    assert optimize(job, previous=old, tolerance=10, work_limit=1).placements == old.placements


def test_the_flags(capsys):
    flags = ["--wire", "bf16", "--replicas", "2", "--sync-every", "8", "--pipelined", "--dense-ms", "3"]
    assert main(["plan", "--example", "nvidia-tiny", "--solver", "greedy", "--json", *flags]) == 0
    inputs = json.loads(capsys.readouterr().out)["inputs"]
    assert [inputs[key] for key in ("wire", "replicas", "sync_every", "pipelined", "dense_ms")] == [
        "bf16",
        2,
        8,
        True,
        3,
    ]


def test_no_shard_on_a_gpu_is_wider_than_its_tbe_takes():
    wide = [Table("t", 1000, 4096)]
    whole = {"*": Constraints(sharding_types="table_wise")}
    assert optimize(Topology(1), wide, **QUICK)["t"].shards.widths.max() == 2048
    with pytest.raises(InvalidInput, match="over the 2048"):
        optimize(Topology(1), wide, constraints=whole)
    on_cpu = optimize(Topology(1, device="cpu"), wide, constraints=whole, **QUICK)
    assert Plan.from_placements(Topology(1), wide, on_cpu.placements)["t"].shards.widths.max() == 4096
