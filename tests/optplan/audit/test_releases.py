"""Each file in `logs/` is what the TorchRec release in its name logged, with runs of spaces shortened.

All are for four 40 GiB GPUs on two hosts, with 897 GiB/s of HBM and 25 GiB/s between hosts, and a batch size of 1,024.
"""

import re
from pathlib import Path

import pytest

from optplan import Plan, Topology
from optplan.audit import read_logged_plan
from optplan.cli.main import main

LOGS = Path(__file__).with_name("logs")
NO_STATE = LOGS / "1.8_one_pooling_factor.txt"
GIB = 2**30
MIXED = {  # rows, dim, ids in a sample, sharding type, kernel
    "user": (20_000_000, 128, 24, "table_row_wise", "fused"),
    "item": (3_000_000, 256, 5, "column_wise", "fused"),
    "ad": (2_000_000, 64, 8, "row_wise", "fused"),  # the only one in FP16
    "country": (250, 16, 1, "data_parallel", "dense"),
    "shop": (1_000_000, 128, 2, "table_column_wise", "fused_uvm"),
    "query": (4_000_000, 64, 3, "table_wise", "fused_uvm_caching"),
    "history": (1_000_000, 32, 30, "row_wise", "fused"),
    "clicks": (500_000, 32, 12, "table_wise", "fused"),
}


def half_precision(job):
    return [table.name for table in job.tables if table.dtype == "fp16"]


@pytest.mark.parametrize(
    "name", ["0.5_mixed", "0.7_mixed", "1.0_mixed", "1.1_mixed_adam", "1.7_mixed_adagrad", "1.9_mixed_adam"]
)
def test_every_release_gives_the_same_job(name):
    plan = read_logged_plan(LOGS / f"{name}.txt").plan
    job, topology = plan.job, plan.job.topology

    assert {
        table.name: (
            table.rows,
            table.dim,
            sum(table.pooling_factors) * table.num_poolings[0],
            plan[table.name].sharding_type,
            plan[table.name].compute_kernel,
        )
        for table in job.tables
    } == MIXED
    assert [shard.size for shard in plan["item"].shards] == [(3_000_000, 128)] * 2
    assert job.table("clicks").weighted and job.table("history").is_sequence
    assert job.optimizer == (name.partition("mixed_")[2] or "rowwise_adagrad")
    assert (topology.world_size, topology.local_world_size) == (4, 2)
    assert (topology.hbm, topology.reserved_fraction) == pytest.approx((40 * GIB, 0.15), rel=0.01)
    assert (topology.hbm_bandwidth, topology.inter_host_bandwidth) == pytest.approx((897 * GIB, 25 * GIB), rel=0.1)
    if not name.startswith("0.5"):  # it prints neither a table's storage nor its load factor
        assert (half_precision(job), plan["query"].cache_load_factor) == (["ad"], 0.3)


@pytest.mark.parametrize(
    ("name", "optimizer"),
    [
        ("1.1_mixed_adam", "adam"),
        ("1.7_mixed_adagrad", "adagrad"),
        ("1.0_mixed", "adam"),  # as with `fused_params`, these two count no state
        ("1.0_mixed", "adagrad"),
    ],
)
def test_a_given_optimizer_explains_the_storage_whether_or_not_the_log_counts_its_state(name, optimizer):
    job = read_logged_plan(LOGS / f"{name}.txt", optimizer=optimizer).plan.job

    assert (job.optimizer, half_precision(job)) == (optimizer, ["ad"])


def test_a_given_optimizer_decides_where_the_log_cannot(tmp_path):
    """Without the outputs, FP16 with Adagrad's state and FP32 without any look alike."""
    text = re.sub(r"# Compute Kernels Embedding.*?(?=# Compute Kernels Total)", "", NO_STATE.read_text(), flags=re.S)
    (tmp_path / "job.log").write_text(re.sub(r"[0-9.]+(?=  DP: )", "0.0", text))

    assert half_precision(read_logged_plan(tmp_path / "job.log", optimizer="adagrad").plan.job) == [
        "country",
        "item",
        "user",
    ]
    assert half_precision(read_logged_plan(tmp_path / "job.log").plan.job) == []


def test_without_storage_the_outputs_show_the_type():
    assert half_precision(read_logged_plan(LOGS / "0.5_fp16.txt").plan.job) == ["country", "item", "user"]


def test_storage_that_leaves_out_the_ssd_does_not_pass_for_fp16():
    plan = read_logged_plan(LOGS / "1.5_key_value.txt").plan

    assert (plan["user"].compute_kernel, half_precision(plan.job)) == ("key_value", [])


@pytest.mark.parametrize("kernel", ["dram_virtual_table", "ssd_virtual_table", "dram_ssd_virtual_table"])
@pytest.mark.parametrize("topology", [None, Topology(4, hbm_bandwidth=897 * GIB, intra_host_bandwidth=25 * GIB)])
def test_a_virtual_table_fits_and_costs_what_torchrec_says(tmp_path, kernel, topology):
    text = (LOGS / "1.9_virtual.txt").read_text().replace("dram_virtual_table", kernel)
    (tmp_path / "job.log").write_text(text.replace(str(2**36), str(2**50)))

    logged = read_logged_plan(tmp_path / "job.log", topology)

    assert logged.overflow is None
    assert logged.plan.critical_path_ms == pytest.approx(logged.printed_critical_path_ms, rel=0.05)
    assert f"Tables on {kernel} (1) are priced as key_value." in logged.assumptions


def test_a_virtual_table_stays_where_it_is(tmp_path):
    log, output = LOGS / "1.9_virtual.txt", tmp_path / "new.json"

    assert main(["audit", str(log), "--solver", "greedy", "--work-limit", "0.1", "-o", str(output)]) == 0
    assert Plan.load(output)["big"] == read_logged_plan(log).plan["big"]


def test_a_quantised_table_in_managed_memory_is_read():
    logged = read_logged_plan(LOGS / "1.8_quantised.txt")

    assert logged.plan.job.inference
    assert "Tables on quant_uvm (1) are priced as quant." in logged.assumptions
