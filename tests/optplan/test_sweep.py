import json
from dataclasses import replace
from pathlib import Path

import pytest
from matplotlib.figure import Figure

from optplan import Constraints, Infeasible, InvalidInput, NoPlanFound, Plan, Table, Topology, optimize, sweep
from optplan.cli.main import main
from optplan.models.inputs.job import Job
from optplan.planning.capacity import search
from optplan.planning.capacity.clusters import preset_of, resized
from tests.optplan.sample_plans import TABLES, solved

QUICK = {"solver": "greedy", "work_limit": 0.05}
# It has 102.4 GB of weights. A rank has 34 GB for them on an a100-40, 68 on an h100, and 60 on its host.
LARGE = Job(Topology.preset("a100-40", 8, ddr="60 GB"), [Table("big", 200_000_000, 128)], optimizer="sgd")


def test_the_smallest_clusters_are_marked_and_one_that_cannot_fit_is_a_row():
    result = sweep(LARGE, presets=["a100-40", "h100"], world_sizes=[4, 1, 2], global_batch=1024, **QUICK)
    rows = result.figures()

    assert [(row["preset"], row["world_size"], row["batch_size"]) for row in rows] == [
        (preset, size, 1024 // size) for preset in ("a100-40", "h100") for size in (1, 2, 4)
    ]
    assert [row["status"] == "infeasible" for row in rows] == [True, False, False] * 2
    assert [row["smallest"] for row in rows] == [False, True, False] * 2
    assert [row["smallest_without_offloading"] for row in rows] == [False, False, True, False, True, False]
    assert (rows[1]["offloaded"], rows[1]["offloaded_bytes"]) == (["big"], 200_000_000 * 128 * 4)
    assert "+ a100-40: 4 ranks fit without offloading; proved not to: 1, 2" in str(result)
    alone = optimize(Topology.preset("h100", 2, ddr="60 GB"), LARGE.tables, optimizer="sgd", **QUICK)
    assert result.rows[4].plan.fingerprint == alone.fingerprint
    throughput = result.plot(Figure()).axes[1].lines[0]
    assert list(throughput.get_ydata()) == pytest.approx(
        [1024 / r["world_size"] / r["critical_path_ms"] for r in rows[1:3]]
    )


@pytest.mark.filterwarnings("error")
def test_a_sweep_in_which_nothing_fits_still_prints_and_plots():
    result = sweep(LARGE, world_sizes=1, **QUICK)
    assert "none was found to fit; proved not to: 1" in str(result)
    result.plot(Figure()).draw_without_rendering()


def test_only_what_was_found_or_proved_is_claimed(monkeypatch):
    def scripted(job, **options):
        size, may_offload = job.topology.world_size, not job.constraints
        if size == 1:
            raise Infeasible("full")
        if (size, may_offload) in ((2, True), (2, False), (4, False), (16, True)):
            raise NoPlanFound("no time")
        kernels = {"*": Constraints(compute_kernels="fused_uvm" if may_offload else "fused")}
        plan = optimize(job, constraints=kernels, **options)
        return replace(plan, job=plan.job.but(constraints=job.constraints), lower_bound_ms=plan.critical_path_ms / 100)

    monkeypatch.setattr(search, "optimize", scripted)
    result = sweep(LARGE, world_sizes=[1, 2, 4, 8, 16], **QUICK)

    assert [row.status for row in result.rows] == ["infeasible", "no_plan_found", *["feasible"] * 3]
    assert [row.fits_without_offloading for row in result.rows] == [False, None, None, True, True]
    assert "* a100-40: 4 ranks fit; proved not to: 1; not settled: 2" in str(result)
    assert "8 ranks fit without offloading; proved not to: 1; not settled: 2, 4" in str(result)
    assert [row.offloaded for row in result.rows[2:]] == [["big"], [], []]  # the second solve's plans were faster
    assert result.rows[4].plan.lower_bound_ms == 0 and not result.rows[4].plan.job.constraints


def test_ctrl_c_keeps_the_rows_so_far(monkeypatch):
    monkeypatch.setattr(search, "optimize", lambda job, **_: solved(optimize(job, **QUICK), termination="interrupted"))
    result = sweep(LARGE, world_sizes=[2, 4])
    assert [(row.fits, row.fits_without_offloading) for row in result.rows] == [(True, None)]
    assert "interrupted after 1 of 2" in str(result)


def test_what_belongs_to_a_ranks_batch_follows_it_and_padding_is_no_throughput():
    job = Job(Topology(2), [Table("t", 1000, 8, batch_sizes=[100, 25])], batch_size=100, dense_ms=10)
    [row] = (result := sweep(job, world_sizes=3, **QUICK)).rows
    assert (row.batch_size, row.plan.job.tables[0].batch_sizes) == (67, (67, 17))
    assert row.plan.job.dense_ms == pytest.approx(6.7)
    assert row.samples_per_gpu_second == pytest.approx(200 / 3 * 1000 / (row.plan.critical_path_ms + 6.7))
    assert "does not divide among 3 ranks" in str(result) and "own batch size and dense_ms" in str(result)


def test_ranks_constraints_and_replicas_rule_out_only_the_clusters_that_they_must():
    job = Job(Topology(8), TABLES, constraints={"user": Constraints(ranks=[2, 7])})
    rows = sweep(job, world_sizes=[2, 4, 16], **QUICK).rows
    assert rows[0].status == "infeasible" and "only on ranks from 2" in rows[0].reason
    assert [row.plan.job.constraints["user"].ranks for row in rows[1:]] == [(2,), (2, 7)]
    rows = sweep(Job(Topology(8), TABLES, replicas=2), world_sizes=[3, 4], **QUICK).rows
    assert (rows[0].status, rows[1].plan.replicas) == ("infeasible", 2)


@pytest.mark.parametrize(
    ("hbm", "preset", "size", "expected"),
    [
        ([30, 40, 40, 40], None, 6, [30, 40, 40, 40, 40, 40]),
        ([30, 40, 30, 40], None, 6, [30, 40, 30, 40, 30, 40]),
        ([30, 40, 40, 40], None, 1, [30]),
        ([30, 40, 40, 40], "h100", 2, [70, 80]),
        ([30, 30, 30, 30], "h200", 2, [141, 141]),
    ],
)
def test_another_cluster_keeps_what_is_the_jobs_own(hbm, preset, size, expected):
    kept = {"ddr": 5 * 10**9, "ssd": 7 * 10**9, "reserved_fraction": 0.5, "ssd_bandwidth": 3e9}
    own = Topology(4, local_world_size=2, hbm=[each * 10**9 for each in hbm], inter_host_bandwidth=7e9, **kept)
    other = resized(own, preset, size)
    assert other.capacity("hbm").tolist() == [each * 10**9 for each in expected]
    assert {key: getattr(other, key) for key in kept} == kept
    assert (other.inter_host_bandwidth, other.local_world_size) == (50e9 if preset else 7e9, min(size, 2))


def test_a_preset_is_recognised_and_a_calibration_stays_with_its_own_hardware():
    assert preset_of(Topology.preset("gb200", 4, ddr=0)) == "gb200"
    assert preset_of(Topology.preset("h100", 8, local_world_size=4)) is None
    machine = Topology.load(Path(__file__).parents[1] / "models" / "fixtures" / "machine_v1.toml")
    job = Job(machine, TABLES, cost_model="calibrated")
    own, other = sweep(job, world_sizes=4, **QUICK), sweep(job, presets="h100", **QUICK)
    assert (own.rows[0].plan.cost_model, other.rows[0].plan.cost_model) == ("calibrated", "hardware")
    assert "extrapolate" in str(own) and "the calibration is not used" in str(other)


def test_a_mistake_in_the_job_is_an_error_and_no_row():
    job = Job(Topology(8), TABLES, constraints={"user": Constraints(compute_kernels="quant")})
    with pytest.raises(InvalidInput, match="allow no sharding"):
        sweep(job, world_sizes=[2, 4])


def test_the_command_prints_saves_and_plots(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    command = "sweep --example criteo-1tb --preset H100 --world-size 1,8 --solver greedy --work-limit 0.05 --json"
    assert main([*command.split(), "-o", "rows.json", "--plot", "plot.svg", "--save-plans", "."]) == 0
    small, large = rows = json.loads(capsys.readouterr().out)
    assert rows == json.loads(Path("rows.json").read_text()) and "<svg" in Path("plot.svg").read_text()
    assert (small["status"], small["critical_path_ms"], small["batch_size"]) == ("infeasible", None, 65_536)
    assert Plan.load("h100-8.json").critical_path_ms == large["critical_path_ms"] >= large["lower_bound_ms"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--preset a100,h10", "did you mean 'h100'"),
        ("--world-size 8,0", "world_size must be between"),
        ("--global-batch 0", "global_batch must be between"),
        ("--time-limit 0", "time_limit must be above 0"),
        ("--plot job.toml", "must end in one of"),
        ("--save-plans lost", "there is no folder"),
    ],
)
def test_a_bad_flag_is_refused_before_solving(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(search, "optimize", None)
    assert main(["sweep", "--example", "criteo-1tb", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
