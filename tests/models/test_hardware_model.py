"""The hardware model against figures worked out by hand, and against what was published."""

import itertools
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from optplan import InvalidInput, Placement, Plan, PlanStore, ShardingType, Table, Topology, optimize, read_job
from optplan.models.costs.hardware_model import CACHE_UPKEEP_PER_ID
from optplan.models.inputs.profile import MissCurve, Profile, TableProfile
from optplan.models.sharding.splits import make_shards
from tests.models.calibrations import random_calibration
from tests.optplan.sample_plans import TABLES, TOPOLOGY, ComputeOnly

FIXTURES = Path(__file__).parents[1] / "optplan" / "fixtures"
TABLE = Table("t", 10**6, 128, pooling_factors=10)
TWO_HOSTS = Topology(8, local_world_size=4)


def plan_of(kind="table_wise", ranks=(0,), table=TABLE, topology=TWO_HOSTS, kernel=None, **options):
    kernel = kernel or ("dense" if kind == "data_parallel" else "fused")
    placement = Placement(table.name, kind, kernel, make_shards(table, ShardingType(kind), topology, ranks))
    return Plan.from_placements(topology, [table], [placement], **{"batch_size": 100} | options)


def ms(plan, stage):
    return sum(phase.ms for phase in plan.phases if phase.stage == stage)


@pytest.mark.parametrize(
    ("kind", "ranks", "expected"),
    [
        # A rank's batch has 1,000 ids, 100 lengths and 100 vectors.
        ("table_wise", [0], [4 * 51_200, 0, 0, 0] + [4400 + 51_200] * 4),
        ("column_wise", [0, 4], [4 * 25_600 + 30_000] + [30_000] * 3 + [4 * 25_600 + 30_000] + [30_000] * 3),
        ("table_row_wise", [0], [51_200] * 4 + [4 * (1000 + 400) + 51_200] * 4),
        ("row_wise", [0], [4 * (500 + 400) + 2 * 51_200] * 8),
        ("data_parallel", [0], [10**6 * 512 / 4] * 8),
    ],
)
def test_network_bytes_are_what_leaves_a_host(kind, ranks, expected):
    assert plan_of(kind, ranks).network_bytes == tuple(expected)
    assert plan_of(kind, ranks, replace(TABLE, dtype="fp16")).network_bytes == tuple(expected)
    assert not any(plan_of(kind, ranks, topology=Topology(8, local_world_size=4, pod_size=2)).network_bytes)


def test_a_sequence_table_sends_a_vector_for_each_id_and_no_lengths():
    assert plan_of("row_wise", table=replace(TABLE, pooling="none")).network_bytes == (500 * (4 + 2 * 512),) * 8


def test_an_all_to_all_pays_the_network_only_for_what_leaves_the_host():
    slow = replace(TWO_HOSTS, inter_host_bandwidth=1e8)
    assert ms(plan_of(topology=slow), "forward comms") == pytest.approx(0.063 + 4 * 51_200 / 0.84e5, rel=1e-3)
    assert ms(plan_of(topology=slow), "input dist") == pytest.approx(0.126 + 4 * 4400 / 0.84e5, rel=1e-2)


def test_row_wise_across_hosts_uses_every_nic():
    slow = replace(TWO_HOSTS, inter_host_bandwidth=1e6)
    by_rows, whole = (ms(plan_of(kind, topology=slow), "forward comms") for kind in ("row_wise", "table_wise"))
    assert by_rows == pytest.approx(whole / 4, rel=1e-2)


@pytest.mark.parametrize(("hosts", "passes"), [(2, 1), (4, 2 * 15 / 16)])
def test_an_all_reduce_is_a_tree_on_two_hosts_and_a_ring_on_more(hosts, passes):
    slow = Topology(4 * hosts, local_world_size=4, inter_host_bandwidth=1e8)
    on_each_nic = passes * 10**6 * 512 / 4
    assert ms(plan_of("data_parallel", topology=slow), "backward comms") == pytest.approx(
        on_each_nic / 0.87e5, rel=1e-3
    )


def test_an_nvlink_domain_is_priced_as_nvlink():
    pod = Topology.preset("gb200", 72)
    assert (
        plan_of(topology=pod).critical_path_ms
        == plan_of(topology=replace(pod, inter_host_bandwidth=1e9)).critical_path_ms
    )
    assert plan_of(topology=pod).critical_path_ms < plan_of(topology=replace(pod, pod_size=1)).critical_path_ms


@pytest.mark.parametrize(
    ("preset", "kind", "microseconds"),  # of 64 MiB on a host: NVIDIA's aiconfigurator 0.12.0 (Apache-2.0)
    [("a100", "table_wise", 348), ("h100", "table_wise", 221), ("gb200", "table_wise", 125), ("h100", "row_wise", 201)],
)
def test_collectives_take_what_nccl_was_measured_to(preset, kind, microseconds):
    ranks = 4 if preset == "gb200" else 8
    plan = plan_of(kind, topology=Topology.preset(preset, ranks), batch_size=2**17 // ranks)
    assert 1000 * ms(plan, "forward comms") == pytest.approx(microseconds, rel=0.15)


def test_every_column_shard_gets_the_ids_and_sorts_them():
    busy = replace(TABLE, pooling_factors=5000)
    whole, stacked = plan_of(table=busy), plan_of("column_wise", [0] * 4, busy)
    assert ms(stacked, "input dist") - 0.126 == pytest.approx(4 * (ms(whole, "input dist") - 0.126), rel=1e-2)
    assert ms(stacked, "backward compute") > 3 * ms(whole, "backward compute")


def test_backward_follows_the_optimizer():
    times = [ms(plan_of(optimizer=name), "backward compute") for name in ("sgd", "rowwise_adagrad", "adagrad", "adam")]
    assert all(less < more for less, more in itertools.pairwise(times))


def test_managed_memory_pays_the_host_link_only_for_rows():
    fused, managed = plan_of(), plan_of(kernel="fused_uvm")
    assert ms(managed, "forward compute") - ms(fused, "forward compute") == pytest.approx(8000 * 512 / 32e6)
    assert ms(managed, "backward comms") == ms(fused, "backward comms")


def test_a_cache_never_holds_the_state_of_adam():
    def added(optimizer):
        plans = (plan_of(kernel=kernel, optimizer=optimizer) for kernel in ("fused_uvm_caching", "fused"))
        cached, fused = (ms(plan, "backward compute") for plan in plans)
        return cached - fused

    assert added("rowwise_adagrad") == pytest.approx(0)
    assert added("adam") == pytest.approx(8000 * 2 * 1024 / 32e6, rel=1e-2)


def test_the_outputs_of_an_fp16_table_take_fp32_buffers():
    half = replace(TABLE, dtype="fp16")
    narrow, wide = plan_of(table=half), plan_of()
    assert narrow.hbm_bytes[0] - narrow.state_bytes[0] == wide.hbm_bytes[0] - wide.state_bytes[0]


@pytest.mark.parametrize("perf_model", [None, "busiest_rank"])
def test_a_pipelined_step_counts_ids_only_as_far_as_they_outlast_it(perf_model):
    job = {"table": replace(TABLE, pooling_factors=2000), "topology": replace(TWO_HOSTS, inter_host_bandwidth=1e8)}
    ids, total = ms(plan_of(**job), "input dist"), plan_of(**job).critical_path_ms
    assert ids > 3 * (total - ids)
    for dense_ms, expected in ((0, ids), (5, ids - 5), (1000, total - ids)):
        plan = plan_of(**job, pipelined=True, dense_ms=dense_ms, perf_model=perf_model)
        assert plan.critical_path_ms == pytest.approx(expected) == sum(phase.ms for phase in plan.phases)
        assert plan.samples_per_second == pytest.approx(800_000 / (expected + dense_ms))
        assert plan.explain("t").current.critical_path_ms == pytest.approx(expected)


def test_only_the_misses_that_a_profile_gives_are_overlapped():
    profile = Profile([TableProfile("t", TABLE.rows, miss_curves=[MissCurve([0], [1])])])
    job = {"pipelined": True, "dense_ms": 100}
    fused = plan_of(**job).critical_path_ms
    upkeep = 8000 * CACHE_UPKEEP_PER_ID / TWO_HOSTS.hbm_bandwidth * 1000
    cached = plan_of(kernel="fused_uvm_caching", profile=profile, **job)
    assert cached.critical_path_ms == pytest.approx(fused + upkeep)
    assert plan_of(kernel="fused_uvm_caching", **job).critical_path_ms > fused + 0.2


def test_a_name_beats_a_calibration_which_beats_the_default(tmp_path):
    calibrated = replace(TWO_HOSTS, calibration=random_calibration(0))
    assert (plan_of().cost_model, plan_of(topology=calibrated).cost_model) == ("hardware", "calibrated")
    for name in ("hardware", "torchrec"):
        plan = plan_of(topology=calibrated, cost_model=name)
        plan.save(tmp_path / "plan.json")
        assert plan.critical_path_ms == plan_of(cost_model=name).critical_path_ms
        assert Plan.load(tmp_path / "plan.json").cost_model == name
        assert plan.fingerprint != plan_of(topology=calibrated).fingerprint


def test_an_unknown_cost_model_is_named_with_its_line(tmp_path):
    tables = '[topology]\nworld_size = 2\n[[tables]]\nname = "t"\nrows = 9\ndim = 8\n'
    (tmp_path / "job.toml").write_text(f'pipelined = true\ncost_model = "hardwear"\n{tables}')
    with pytest.raises(InvalidInput, match=r"line 2: .*did you mean 'hardware'"):
        read_job(tmp_path / "job.toml")
    with pytest.raises(InvalidInput, match="optplan calibrate"):
        plan_of(cost_model="calibrated")


def test_a_job_that_names_no_model_replays_its_plan_from_a_released_store(tmp_path):
    store = PlanStore(shutil.copyfile(FIXTURES / "store_v1.db", tmp_path / "plans.db"))
    had = store.get("prod")
    had.validate(TOPOLOGY, TABLES, cost_model=None)
    for _ in range(2):  # before and after someone tries the new model on the same store
        plan = optimize(TOPOLOGY, TABLES, store=store)
        assert (plan.replayed, plan, plan.critical_path_ms) == (True, had, pytest.approx(had.critical_path_ms))
        assert optimize(TOPOLOGY, TABLES, store=store, cost_model="hardware", work_limit=0.1).cost_model == "hardware"


def test_a_plan_that_was_asked_of_torchrecs_model_is_not_replayed_for_the_default(tmp_path):
    asked = optimize(TOPOLOGY, TABLES, store=tmp_path / "plans.db", cost_model="torchrec", work_limit=0.1)
    default = optimize(TOPOLOGY, TABLES, store=tmp_path / "plans.db", work_limit=0.1)
    assert (default.replayed, default.cost_model) == (False, "hardware")
    assert asked.fingerprint == "d806fe1b11906d2ca817dc47060e3d73" != default.fingerprint
    assert optimize(TOPOLOGY, TABLES, perf_model=ComputeOnly(), pipelined=True, work_limit=0.1).gap < 0.01


def test_the_kernels_are_priced_near_their_timings_on_an_h100():
    """NVIDIA/recsys-examples 43465aea timed 1,048,570 ids of sequence tables with rows of 512 bytes."""

    def forward_ms(kernel, dim=128):
        table = Table("t", 10**7, dim, pooling="none")
        options = {"topology": Topology.preset("h100", 1), "batch_size": 1_048_570, "optimizer": "sgd"}
        return ms(plan_of(table=table, kernel=kernel, **options), "forward compute")

    assert forward_ms("fused") == pytest.approx(0.345, rel=0.1)
    assert forward_ms("fused_uvm") == pytest.approx(7.93, rel=0.15)
    assert forward_ms("fused_uvm", dim=32) > 7.93
    assert forward_ms("fused_uvm_caching") > 3.36
