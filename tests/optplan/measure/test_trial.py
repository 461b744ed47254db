import json
import os
import subprocess
import sys

import numpy as np
import pytest

from optplan import Constraints, InvalidInput, OptplanError, Placement, Plan, Table, Topology, optimize, read_job
from optplan.cli.main import main
from optplan.measure.trial.entrants import BEST, STOCK, Entrant, choose_entrants, distance, most_unlike
from optplan.measure.trial.launched import LaunchedRanks
from optplan.measure.trial.result import resolution
from optplan.measure.trial.session import take_turns
from optplan.measure.trial.turn import Rules, Turn, take_turn
from optplan.models.common.enums import Device, Runtime
from optplan.models.inputs.job import Job
from tests.optplan.runtime.plans import four_types
from tests.optplan.sample_plans import mixed_plan, place, plan_of

RULES = Rules(Device.CPU, rounds=4, steps=1, warm_up=1, timeout=60)
JOB = """batch_size = 8
tables = [{name = "user", rows = 900, dim = 64}, {name = "item", rows = 400, dim = 64, pooling_factors = 9}]
topology = {world_size = 2, device = "cpu", ssd = "1 GiB"}
"""
QUICK = "--solver greedy --work-limit 0.05 --rounds 2 --steps 1 --warm-up 1"


def solve(job, share):
    return optimize(job, solver="greedy", work_limit=0.05 * share)


def scripted(dense_ms=0, **turns):
    """A trial in which each plan's turns give these milliseconds, or raise these errors."""
    plans = {STOCK if name == "stock" else name: mixed_plan(dense_ms=dense_ms) for name in turns}
    script = {id(plan): iter(each) for plan, each in zip(plans.values(), turns.values(), strict=True)}

    def on_ranks(function, plan, *_):
        outcome = next(script[id(plan)]) if function is take_turn else None
        if isinstance(outcome, BaseException):
            raise outcome
        return [Turn(outcome, 0)]

    return take_turns(on_ranks, [Entrant(*each) for each in plans.items()], [Runtime.TORCHREC], RULES, lambda *_: None)


def test_a_clear_winner_is_told_from_the_rest_although_the_machine_drifts():
    trial = scripted(dense_ms=30, stock=[20, 40, 10, 20], ours=[16, 32, 8, 16], near=[15.8, 32.4, 8.1, 16.1])
    rows = [(row["name"], round(row["measured_ms"], 1), row["slower_than_fastest"]) for row in trial.figures()["plans"]]
    assert rows == [("ours", 16, False), ("near", 16.1, False), (STOCK, 20, True)]
    assert "20.0% of the embeddings' time, and 8.0% of a whole step" in str(trial)
    assert 'cannot be told apart from "near" on torchrec.' in str(trial) and "8.000 to 32.000" in str(trial)


def test_torchrec_may_win_and_no_saving_is_claimed_within_the_noise():
    trial = scripted(ours=[11, 9, 12, 10], stock=[9, 11, 10, 10])
    assert trial.fastest.name == STOCK
    assert "saves" not in str(trial) and 'cannot be told apart from "ours"' in str(trial)


def test_equal_plans_are_seldom_told_apart_and_unequal_ones_mostly():
    random = np.random.default_rng(0)
    logs = random.normal(0, 0.02, (400, 4, 5)) + random.normal(0, 0.3, (400, 1, 5))
    limits = np.array([resolution(np.exp(each)) for each in logs])
    means = logs.mean(axis=2)
    assert 0.02 < np.mean(np.ptp(means, axis=1) > limits) < 0.08
    assert np.mean(means[:, 0] + 0.07 - means[:, 1] > limits) > 0.95
    assert resolution(np.array([[1.0], [9.0]])) == np.inf


def test_a_failure_loses_only_its_own_plan_and_ctrl_c_keeps_whole_rounds():
    stop = KeyboardInterrupt()
    trial = scripted(flaky=[1, MemoryError("full")], ours=[5, 5, 5, stop], stock=[7, 7, 7, 7])
    assert {entry.name: len(ms) for entry, ms in trial.turn_ms.items()} == {"ours": 3, STOCK: 3}
    assert trial.fastest.name == "ours" and '"flaky" on torchrec cannot run: MemoryError: full' in str(trial)
    assert scripted(ours=[OptplanError("no")]).fastest is None


def test_the_most_unlike_plans_are_picked_and_other_ranks_are_no_difference():
    pool = {
        "moved": plan_of(user=("column_wise", [2])),
        "small change": plan_of(country=("data_parallel",)),
        "large change": plan_of(user=("row_wise",)),
        "the same again": plan_of(user=("row_wise",), item=("table_wise", [3])),
    }
    assert distance(plan_of(), pool["moved"]) == 0
    picked = list(most_unlike([plan_of()], pool, 4))
    assert picked[0] in ("large change", "the same again") and picked[1:] == ["small change"]


@pytest.mark.parametrize("options", [{"wire": "fp16", "pipelined": True, "dense_ms": 1}, {"replicas": "auto"}])
def test_every_entrant_is_a_plan_for_the_job_itself(options):
    pytest.importorskip("torchrec")
    from optplan.measure.torchrec_step import sharding_plan_for
    from optplan.torchrec import JobModel

    tables = [Table(f"t{index}", 10**6, 128, pooling_factors=4**index, pooling="mean") for index in range(4)]
    job = Job(
        Topology(4),
        tables,
        constraints={"t0": Constraints(sharding_types="table_wise")},
        exact_training=False,
        **options,
    )
    found = choose_entrants(job, 3, solve, {"other": plan_of()}, [Runtime.TORCHREC])
    *ours, stock, other = found
    assert (ours[0].name, stock.name, other.plan) == (BEST, STOCK, None)
    assert {each.plan.fingerprint for each in (*ours, stock)} == {ours[0].plan.fingerprint}
    suited = [plan for _, plan, _ in ours]
    assert len(suited) >= 2 and all(sharding_plan_for(plan, JobModel(job), JobModel.sharders()) for plan in suited)
    assert all(distance(plan, other) for index, plan in enumerate(suited) for other in suited[:index])


def test_a_plan_that_sends_less_takes_its_turn_on_the_runtime(on_ranks):
    plan = four_types(4, replicas=2, sync_every=2, wire="bf16", distinct=["row_wise"], pipelined=True)
    [ms] = {turn.ms for turn in on_ranks(4, take_turn, plan, Runtime.OPTPLAN, RULES)}
    assert ms > 0


def steps_on_torchrec(plan):
    """Returns how many collections are pipelined, the types of vectors sent, and how many models outlive a turn."""
    import gc
    from unittest import mock

    import torch.distributed as dist
    from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist

    pipelines, sent, exchange, progress = [], set(), dist.all_to_all_single, TrainPipelineSparseDist.progress

    def counting(self, batches):
        progress(self, batches)
        pipelines.append(len(self._pipelined_modules))

    def recording(output, input, *args, **options):
        sent.add(str(input.dtype))
        return exchange(output, input, *args, **options)

    def models():
        return sum(type(each) is DistributedModelParallel for each in gc.get_objects())

    gc.collect()
    before = models()
    with (
        mock.patch.object(TrainPipelineSparseDist, "progress", counting),
        mock.patch.object(dist, "all_to_all_single", recording),
    ):
        assert take_turn(plan, Runtime.TORCHREC, RULES).ms > 0
    return set(pipelines), sent, models() - before


@pytest.mark.parametrize("pipelined", [False, True])
def test_torchrec_gets_its_pipeline_and_quantised_collectives_and_is_released(on_ranks, pipelined):
    pytest.importorskip("torchrec")
    tables = [
        Table("a.b", 100, 8, batch_sizes=None if pipelined else 3),
        Table("small", 10, 8, module="other"),
        Table("weighted", 100, 8, weighted=True),
        Table("history", 100, 8, pooling="none", pooling_factors=3),
    ]
    options = {"batch_size": 8, "pipelined": pipelined, "wire": "fp16" if pipelined else None}
    choices = {"small": ("data_parallel" if pipelined else "row_wise",), "history": ("table_wise", [1])}
    pipelines, sent, kept = on_ranks(2, steps_on_torchrec, plan_of(tables, Topology(2), options, **choices))[0]
    assert (pipelines, "torch.float16" in sent, kept) == ({4} if pipelined else set(), pipelined, 0)


def test_under_torchrun_a_plan_that_fails_on_one_rank_does_not_stop_the_others(tmp_path):
    (tmp_path / "job.toml").write_text(JOB)
    job = read_job(tmp_path / "job.toml")
    item, user = (place(table, ranks=[1], topology=job.topology) for table in job.tables)
    on_ssd = Placement("user", "table_wise", "key_value", user.shards)  # which needs a --storage-dir
    Plan.from_placements(job.topology, job.tables, [item, on_ssd]).save(tmp_path / "ssd.json")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    trial = f"trial job.toml {QUICK} --plans 1 --runtime optplan --against ssd.json --json -o best.json"
    command = [*torchrun, "--nproc-per-node", "2", "-m", "optplan", *trial.split()]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)

    assert result.returncode == 0, result.stderr
    rows = {row["name"]: row for row in json.loads(result.stdout)["plans"]}
    assert "needs a storage_dir" in rows["ssd.json"]["failure"]
    assert len(rows[BEST]["turns_ms"]) == 2
    [fastest] = [row for row in rows.values() if row["fastest"]]
    best = Plan.load(tmp_path / "best.json")
    assert best.critical_path_ms == fastest["modelled_ms"]
    best.validate(job.topology, job.tables, batch_size=8)


def test_a_launched_rank_outlives_the_death_of_its_worker(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    with LaunchedRanks(f"file://{tmp_path}/store", 0, 1) as ranks, pytest.raises(OptplanError, match="rank 0 died"):
        ranks.run(os._exit, 1, device=Device.CPU, timeout=60)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.toml").write_text(JOB)
    return lambda arguments: (main(["trial", *arguments.split()]), "".join(capsys.readouterr()))


def test_without_a_launcher_it_starts_the_ranks(run, tmp_path):
    flags = "--runtime optplan --pipelined --dense-ms 2 --storage-dir . -o best.json --report page.html"
    code, text = run(f"job.toml {QUICK} {flags}")
    assert code == 0 and "with about 2 ms of dense layers" in text and "The fastest is" in text
    assert "range of turns" in (tmp_path / "page.html").read_text(encoding="utf-8")
    assert sorted(os.listdir()) == ["best.json", "job.toml", "page.html"]


@pytest.mark.parametrize(
    ("arguments", "launch", "message"),
    [
        ("job.toml --rounds 0", "", "--rounds must be"),
        ("job.toml -o job.toml", "", "would be overwritten"),
        ("job.toml --storage-dir lost", "", "there is no folder"),
        ("job.toml --against job.toml", "", "not a plan file"),
        ("huge.toml", "", "`optplan bench` runs a job scaled down"),
        ("job.toml", "RANK=2 WORLD_SIZE=2", "RANK must be between 0 and 1"),
        ("job.toml", "RANK=0 WORLD_SIZE=2", "set MASTER_ADDR"),
        ("job.toml", "RANK=0 WORLD_SIZE=1 INIT_METHOD=file://{}/store", "is for 2 ranks, but the launcher started 1"),
    ],
)
def test_a_mistake_is_refused_before_any_planning(run, tmp_path, monkeypatch, arguments, launch, message):
    (tmp_path / "huge.toml").write_text(JOB.replace("900", "1000000000000").replace(', ssd = "1 GiB"', ""))
    monkeypatch.setitem(sys.modules, "optplan.planning.plan_job", None)
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    for setting in launch.format(tmp_path).split():
        monkeypatch.setenv(*setting.split("="))
    code, text = run(arguments)
    assert code == 2 and message in text


def test_without_a_job_file_the_job_is_the_first_plans(run, monkeypatch):
    def stop(job, *_, **__):
        raise InvalidInput(f"{len(job.tables)} tables, and a wire of {job.wire}")

    mixed_plan().save("ours.json")
    monkeypatch.setattr("optplan.measure.trial.session.run_trial", stop)
    assert f"{len(mixed_plan())} tables, and a wire of bf16" in run("--against ours.json --wire bf16")[1]
