"""What a plan claims under the default settings: that it fits, offloads only if it must, and trains the same."""

import random
from dataclasses import replace

import pytest

from optplan import Constraints, Infeasible, InvalidInput, Placement, Plan, Table, Topology, examples, optimize, sweep
from optplan.cli.main import main
from optplan.models.inputs.job import Job
from optplan.models.inputs.profile import MissCurve, Profile, TableProfile

QUICK = {"solver": "greedy", "work_limit": 0.05}
MIB, GIB = 2**20, 2**30
BUSY = [Table("busy", 50_000, 128, pooling_factors=50)]


def offloaded(plan):
    return [each.table for each in plan.placements if each.compute_kernel.is_offloaded]


def is_cut(plan, name="busy"):
    return len(plan[name].shards.column_starts) > 1


def test_tables_that_fit_have_no_plan_if_a_step_does_not():
    pooled = [Table(f"t{index}", 20_000, 128) for index in range(16)]
    with pytest.raises(Infeasible, match="for its outputs and their gradients"):
        optimize(Topology(2, device="cpu", ddr="256 MiB"), pooled, batch_size=16_384, **QUICK)
    history = Table("history", 100_000, 128, pooling="none", pooling_factors=100)
    job = {
        "batch_size": 8192,
        "profile": Profile([TableProfile("history", 100_000, miss_curves=[MissCurve([0, 1], [1, 0.02])])]),
    }
    with pytest.raises(Infeasible, match="for its outputs and their gradients"):
        optimize(Topology(2, device="cpu", ddr="64 MiB"), [history], **job, **QUICK)

    expanded, compact = (optimize(Topology(2), [replace(history, compact=c)], **job, **QUICK) for c in (False, True))
    assert min(expanded.hbm_bytes) > 2 * 400 * MIB > 5 * max(compact.hbm_bytes)
    assert compact.critical_path_ms < expanded.critical_path_ms / 2


def test_dense_bytes_and_the_reserve_are_kept_free_on_either_device():
    tables = [Table("t", 2 * GIB // 512, 128)]
    for device, memory in (("cuda", {"hbm": "4 GiB", "ddr": 0}), ("cpu", {"ddr": "4 GiB"})):
        assert optimize(Topology(1, device=device, **memory), tables, dense_bytes="1 GiB", **QUICK)
        with pytest.raises(Infeasible):
            optimize(Topology(1, device=device, **memory), tables, dense_bytes="1.5 GiB", **QUICK)
        with pytest.raises(Infeasible):
            optimize(Topology(1, device=device, reserved_fraction=0.5, **memory), tables, **QUICK)


def test_torchrecs_runtime_holds_the_outputs_and_a_whole_dense_gradient():
    table = Table("t", GIB // 512, 128)
    everywhere = Placement("t", "data_parallel", "dense", [(rank, (0, 0), (table.rows, 128)) for rank in range(2)])
    plan = Plan.from_placements(Topology(2), [table], [everywhere], optimizer="sgd", runtime="torchrec")
    assert plan.hbm_bytes[0] > 2 * GIB
    alone = Placement("t", "table_wise", "fused", [(0, (0, 0), (table.rows, 128))])
    assert Plan.from_placements(Topology(2), [table], [alone], runtime="torchrec").hbm_bytes[1] >= 512 * 512


@pytest.mark.parametrize("ranks", [16, 32, 64, 80])
def test_criteo_stays_in_hbm_where_it_fits(ranks):
    tables, options = examples.load("criteo-1tb").tables, {"optimizer": "sgd", "pipelined": True, "work_limit": 0.2}
    assert not offloaded(optimize(Topology.preset("a100-40", ranks), tables, batch_size=65_536 // ranks, **options))


@pytest.mark.parametrize("seed", range(6))
def test_no_offloaded_table_fits_in_the_room_that_is_left(seed):
    rng = random.Random(seed)
    tables = [Table(f"t{i}", int(10 ** rng.uniform(2, 7)), 64, pooling_factors=rng.choice([1, 20])) for i in range(12)]
    topology = Topology(2, hbm=int(sum(table.rows * 256 for table in tables) * 0.35), reserved_fraction=0)
    plan = optimize(topology, tables, **QUICK)
    assert offloaded(plan)
    for name in offloaded(plan):
        assert not [each for each in plan.explain(name).alternatives if each.fits and is_plain(each.placement)]


def is_plain(placement):
    return not placement.compute_kernel.is_offloaded and len(placement.shards.column_starts) == 1


def test_a_constraint_may_ask_for_offloading():
    cached = {"busy": Constraints(compute_kernels="fused_uvm_caching")}
    assert offloaded(optimize(Topology(2), BUSY, constraints=cached, **QUICK)) == ["busy"]


def test_columns_stay_whole_under_rowwise_adagrad_unless_asked():
    assert not is_cut(optimize(Topology(4, device="cpu"), [Table("busy", 50_000, 128)], **QUICK))
    wide = [Table("busy", 50_000, 1024, pooling_factors=2)]
    for options, constraints, expected in (
        ({}, {}, False),
        ({"exact_training": False}, {}, True),
        ({"optimizer": "adagrad"}, {}, True),
        ({}, {"min_partition": 128}, True),
        ({}, {"sharding_types": ["table_wise", "column_wise"]}, True),
    ):
        job = Job(Topology(4), wide, batch_size=8192, constraints={"busy": Constraints(**constraints)}, **options)
        assert is_cut(found := optimize(job, **QUICK)) == expected
        assert "changes training" not in str(found)


def test_columns_are_split_where_nothing_else_fits_and_the_plan_says_so():
    table = Table("busy", GIB // 512, 128, pooling="mean")
    options = {"constraints": {"busy": Constraints(ranks=[0, 1])}, "runtime": "torchrec", **QUICK}
    plan = optimize(Topology(4, hbm="0.8 GiB", ddr=0), [table], **options)
    assert is_cut(plan) and "('busy') are split, as nothing else was found to fit" in str(plan)
    with_host_memory = optimize(Topology(4, hbm="0.8 GiB"), [table], **options)
    assert offloaded(with_host_memory) and not is_cut(with_host_memory)


def test_one_hot_tables_send_distinct_rows_without_a_profile_only_on_our_runtime():
    tables = [Table("t", 10**7, 128)]
    ours, theirs = (optimize(Topology(8), tables, batch_size=8192, runtime=r, **QUICK) for r in ("optplan", "torchrec"))
    assert (ours["t"].exchange, theirs["t"].exchange) == ("distinct_rows", "outputs")
    assert ours.critical_path_ms < theirs.critical_path_ms
    assert "on the optplan runtime" in str(ours) and "on the torchrec runtime" in str(theirs)


def test_our_runtime_pays_for_one_collective_and_torchrecs_for_each():
    def plan(runtime, modules):
        tables = [Table(f"t{i}", 1000, 64, module=module) for i, module in enumerate(modules)]
        placements = [Placement(t.name, "table_wise", "fused", [(i, (0, 0), (1000, 64))]) for i, t in enumerate(tables)]
        return Plan.from_placements(Topology(4), tables, placements, runtime=runtime)

    assert plan("optplan", "abc").price == plan("optplan", "aaa").price
    assert plan("torchrec", "abc").critical_path_ms > 2 * plan("torchrec", "aaa").critical_path_ms


def test_a_shape_that_torchrec_gets_wrong_is_illegal_only_on_its_runtime():
    uneven = [Placement("busy", "row_wise", "fused", [(0, (0, 0), (10, 128)), (1, (10, 0), (49_990, 128))])]
    assert Plan.from_placements(Topology(2), BUSY, uneven)
    with pytest.raises(InvalidInput, match="wrong numbers for uneven"):
        Plan.from_placements(Topology(2), BUSY, uneven, runtime="torchrec")


def test_what_would_save_more_is_printed_with_figures_that_can_be_had():
    job = Job(Topology(4), [Table("busy", 10**6, 1024, pooling_factors=2)], batch_size=8192)
    plan = optimize(job, work_limit=0.5)
    figures = {option.keyword: option.ms for option in plan.report.options}
    assert figures.keys() == {"wire", "exact_training", "profile"}
    assert optimize(job, wire="bf16", work_limit=0.5).critical_path_ms <= figures["wire"] * (1 + 1e-9)
    assert optimize(job, exact_training=False, work_limit=0.5).critical_path_ms <= figures["exact_training"] * 1.001
    assert [line.startswith("To save more") for line in str(plan).splitlines() if line][-4:] == [
        False,
        True,
        True,
        True,
    ]
    assert not optimize(Topology(1), [Table("t", 10, 4)], **QUICK).report.options


def test_a_sweep_says_what_it_leaves_for_the_dense_part():
    job = Job(
        Topology.preset("h100", 8),
        [Table("history", 10**6, 32, pooling="none", pooling_factors=200)],
        batch_size=65_536,
    )
    assert "assumed to fit in 15% of each rank's hbm" in str(sweep(job, **QUICK))
    result = sweep(job, dense_bytes="62 GiB", **QUICK)
    assert "left 62.00 GiB (dense_bytes)" in str(result) and result.rows[0].fits is False


def test_the_new_keywords_are_keys_and_flags(tmp_path):
    keys = 'runtime = "torchrec"\nexact_training = false\nfeatures_by_name = true\ndense_bytes = "1 GiB"\n'
    flags = ["--runtime", "torchrec", "--no-exact-training", "--features-by-name", "--dense-bytes", "1GiB"]
    for text, arguments in ((keys, []), ("", flags)):
        (tmp_path / "job.toml").write_text(
            text + 'topology = {world_size = 2}\ntables = [{name = "t", rows = 9, dim = 4}]'
        )
        assert not main(
            ["plan", str(tmp_path / "job.toml"), "--solver", "greedy", "-o", str(tmp_path / "p.json"), *arguments]
        )
        job = Plan.load(tmp_path / "p.json").job
        assert (job.runtime, job.exact_training, job.features_by_name, job.dense_bytes) == (
            "torchrec",
            False,
            True,
            GIB,
        )
