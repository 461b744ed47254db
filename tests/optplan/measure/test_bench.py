import re
from dataclasses import replace
from pathlib import Path

import pytest

from optplan import Plan, ShardingType, Table, Topology
from optplan.cli.main import main
from optplan.measure.bench.twin import twin_job, twin_plan
from optplan.models.step.phases import Stage
from optplan.runtime.synthetic import random_batch
from tests.optplan.runtime.plans import assorted_tables, plan_of
from tests.optplan.sample_plans import place

SMALL = ["--memory", "2MiB", "--batch-size", "16", "--steps", "1", "--solver", "greedy", "--time-limit", "0.5"]


def bench(capsys, *arguments):
    code = main(["bench", *SMALL, *map(str, arguments)])
    return code, "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("arguments", "plan"),
    [
        ("--sharding-types row_wise --kernels fused", "26 row_wise (fused)"),
        ("--kernels dense --world-size 1", "26 data_parallel (dense)"),
        ("--kernels quant --dtype int4 --sharding-types table_wise", "26 table_wise (quant)"),
        ("--solver torchrec --sharding-types table_wise --world-size 1", "26 table_wise (fused)"),
    ],
)
def test_flags_choose_the_plan_and_its_times_and_memory_are_printed(capsys, arguments, plan):
    if "torchrec" in arguments:
        pytest.importorskip("torchrec")
    code, text = bench(capsys, *arguments.split())
    assert code == 0 and f"Plan: {plan}\n" in text
    assert re.search(r"step +measured ms\n.*\nembeddings +[\d.]+\n", text)  # and no GPU's modelled time beside it
    assert re.search(r"\n +0 +([\d.]+ .iB) +\1 ", text)  # the modelled state is the measured one


def test_each_phase_of_a_calibrated_plan_is_modelled_and_measured(capsys):
    machine = Path(__file__).parents[2] / "models" / "fixtures" / "machine_v1.toml"
    code, text = bench(capsys, "--topology", machine, "--sharding-types", "row_wise")
    rows = re.findall(r"^((?:input|forward|backward) .*?) +([\d.]+) +([\d.]+)$", text, re.MULTILINE)
    assert code == 0 and "not calibrated" not in text
    assert [name.partition(" (")[0] for name, *_ in rows] == [
        stage for stage in Stage if stage not in (Stage.PREFETCH, Stage.REPLICA_SYNC)
    ]
    assert all(float(modelled) > 0 and float(measured) > 0 for _, modelled, measured in rows)


def test_a_saved_plan_runs_as_its_twin(capsys, tmp_path):
    plan_of(4, assorted_tables()).save(tmp_path / "plan.json")
    code, text = bench(capsys, "--plan", tmp_path / "plan.json", "--pipelined", "--dense-ms", 2)
    assert code == 0 and text.startswith("13 tables") and "and about 2 ms of dense layers" in text


def test_a_plan_that_sends_less_runs_and_shows_its_averaging(capsys, tmp_path):
    plan_of(4, assorted_tables(), replicas=2, sync_every=5, wire="bf16", distinct=0.5).save(tmp_path / "plan.json")
    code, text = bench(capsys, "--plan", tmp_path / "plan.json")
    assert code == 0 and re.search(r"\nreplica sync +[\d.]+\n", text)
    assert "leaves out the averaging" in text and "Ids here are uniform" in text


def test_a_twin_keeps_every_option_that_is_not_of_the_real_ranks_or_rows():
    options = {"cost_model": "torchrec", "pipelined": True, "dense_ms": 3, "wire": "bf16", "sync_every": 5}
    table = Table("t", 1000, 8)
    placement = replace(place(table), exchange="distinct_rows")
    plan = Plan.from_placements(Topology(8), [table], [placement], replicas=4, **options)
    twin = twin_plan(plan, twin_job(plan.job, Topology(2), 4, 2**20))
    assert {key: getattr(twin.job, key) for key in options} == options
    assert (twin.replicas, twin["t"].exchange) == (2, "distinct_rows")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--kernels quant fused", "cannot mix"),
        ("--kernels key_value", "takes dense, fused, quant"),
        ("--sharding-types rowwise", "did you mean 'row_wise'"),
        ("--steps 0", "--steps must be"),
        ("--batch-size 0", "batch_size must be"),
        ("--world-size 1000", "local ranks must be"),
        ("--plan plan.json --kernels dense", "--plan fixes"),
    ],
)
def test_bad_flags_are_named(capsys, arguments, message):
    code, text = bench(capsys, *arguments.split())
    assert code == 2 and message in text


@pytest.mark.parametrize("sharding_type", ShardingType)
@pytest.mark.parametrize("world_size", [1, 2, 4])
def test_a_twin_keeps_types_and_columns_in_less_memory(sharding_type, world_size):
    tables = [replace(table, rows=table.rows * 10_000) for table in assorted_tables(sharding_type)]
    plan = plan_of(8, tables, sharding_type, optimizer="adam")
    twin = twin_plan(plan, twin_job(plan.job, Topology(world_size, local_world_size=min(2, world_size)), 4, 2**22))
    copies = world_size if sharding_type == "data_parallel" else 1
    assert sum(twin.state_bytes) == pytest.approx(2**22 * copies, rel=0.05)
    for name in plan:
        assert twin[name].sharding_type == sharding_type
        assert {s.offset[1] for s in twin[name].shards} == {s.offset[1] for s in plan[name].shards}


def test_synthetic_batches_have_the_declared_traffic():
    tables = [
        Table("a", 10, 4, feature_names=["x", "y"], pooling_factors=[2.5, 0.1], batch_sizes=[1000, 4000]),
        Table("b", 3, 4, num_poolings=2),
    ]
    batch = random_batch(tables, 500)
    assert batch.batch_sizes == [1000, 4000, 1000]
    means = [lengths.float().mean().item() for lengths in batch.lengths.split(batch.batch_sizes)]
    assert means == pytest.approx([2.5, 0.1, 1], rel=0.1)
    assert batch.ids[-1000:].unique().tolist() == [0, 1, 2]
