import math
from pathlib import Path

import numpy as np
import pytest

from optplan import Constraints, Infeasible, Placement, Plan, Profile, ShardingType, Table, Topology, optimize
from optplan.models.common.enums import Memory
from optplan.models.costs.pricing import price
from optplan.models.costs.registry import cost_model_of
from optplan.models.encoding.encoding import encode
from optplan.models.encoding.split_loads import memory_order
from optplan.models.inputs.job import Job
from optplan.models.problem.problem import Assignment
from optplan.models.sharding.splits import make_shards
from optplan.profiling import TableProfile, predicted_traffic

PROFILE = Profile.load(Path(__file__).parent / "fixtures" / "profile_v1.json")
ROWS = 10**6
CROWDED, EVEN = Table("crowded", ROWS, 64, pooling_factors=10), Table("even", ROWS, 64, pooling_factors=2)
GPUS = Topology(4, ssd="1 TB", ssd_bandwidth="2 GB/s")
CACHED_KERNELS = ["fused_uvm_caching", "key_value"]


def priced(table, sharding_type, kernel, load_factor=None, profile=PROFILE):
    shards = make_shards(table, ShardingType(sharding_type), GPUS)
    placement = Placement(table.name, sharding_type, kernel, shards, load_factor)
    return Plan.from_placements(GPUS, [table], [placement], profile=profile, cost_model="torchrec")


def times(plan, name):
    return next((phase.rank_ms for phase in plan.phases if phase.name == name), (0.0,) * 4)


@pytest.mark.parametrize(("kernel", "link", "row_bytes"), [("fused_uvm_caching", 32e9, 256), ("key_value", 2e9, 260)])
def test_misses_of_even_ids_follow_their_formula_and_are_on_the_critical_path(kernel, link, row_bytes):
    plan, in_memory = priced(EVEN, "table_wise", kernel, 0.25), priced(EVEN, "table_wise", "fused")
    distinct = ROWS * -math.expm1(-2 * 512 * 4 / ROWS)
    moved = 2 * distinct * 0.75 * row_bytes

    assert predicted_traffic(plan)["even"] == pytest.approx((distinct, distinct * 0.75, moved), rel=2e-3)
    assert 1000 * moved / link < times(plan, "prefetch")[0] < 1.05 * 1000 * moved / link
    assert plan.critical_path_ms == pytest.approx(in_memory.critical_path_ms + times(plan, "prefetch")[0])


@pytest.mark.parametrize("kernel", CACHED_KERNELS)
@pytest.mark.parametrize("sharding_type", ["table_wise", "row_wise"])
def test_a_larger_cache_is_never_slower_and_never_free(kernel, sharding_type):
    factors = np.geomspace(1e-6, 1, 40)
    prefetch = [max(times(priced(CROWDED, sharding_type, kernel, factor), "prefetch")) for factor in factors]

    assert (np.diff(prefetch) <= 1e-12).all()
    assert prefetch[0] > 10 * prefetch[-1] > 0


def test_a_crowded_row_shard_has_the_time_and_the_buffers_of_its_ids():
    sequence = Table("crowded", ROWS, 64, pooling_factors=10, pooling="none")
    skewed, assumed = (priced(sequence, "row_wise", "fused", profile=profile) for profile in (PROFILE, None))
    shares = np.array([0.9, 0.1 / 3, 0.1 / 3, 0.1 / 3])

    def buffers(plan):
        return np.subtract(plan.hbm_bytes, plan.state_bytes)

    for phase in assumed.phases:
        assert times(skewed, phase.name) == pytest.approx(4 * shares * phase.rank_ms, rel=1e-4)
    assert buffers(skewed) == pytest.approx(4 * shares * buffers(assumed), rel=1e-4)


@pytest.mark.parametrize("kernel", ["fused", "fused_uvm", *CACHED_KERNELS])
@pytest.mark.parametrize("sharding_type", ["table_wise", "row_wise"])
def test_a_table_without_a_curve_costs_what_it_does_without_a_profile(kernel, sharding_type):
    bare = Profile([TableProfile("even", ROWS, pooling_factors={"even": 2})])

    with_profile, without = (priced(EVEN, sharding_type, kernel, profile=profile) for profile in (bare, None))

    assert with_profile.price == without.price
    assert predicted_traffic(with_profile) == {}


@pytest.mark.parametrize("topology", [Topology(6, local_world_size=3, ssd="1 TB"), Topology(2, ssd=["1 TB", "2 TB"])])
def test_every_candidate_is_encoded_at_its_price(topology):
    """Solvers and bounds read the encoding, and the checker reads the price."""
    for table in (CROWDED, EVEN):
        job = Job(topology, [table], profile=PROFILE)
        encoding = encode(cost_model_of(job))
        problem = encoding.problem
        for candidate in range(0, len(problem.candidates.kind), 3):
            assignment = Assignment(np.array([candidate]), np.zeros(problem.first_slot[-1], np.int64))
            cost, load = price(cost_model_of(job), encoding.decode(assignment)), problem.load_of(assignment)
            assert problem.objective(assignment) == pytest.approx(cost.critical_path_ms, rel=1e-9)
            load[problem.phases] += encoding.model.common_bytes()
            assert load[problem.phases :].tolist() == [list(cost.used[memory]) for memory in memory_order(job)]


def test_tables_that_differ_only_in_their_profile_are_not_merged():
    tables = [Table(name, ROWS, 64) for name in ("crowded", "even", "unseen")]
    same_pooling = [TableProfile(**vars(table) | {"pooling_factors": {}}) for table in PROFILE.tables]

    assert len(encode(cost_model_of(Job(GPUS, tables, profile=Profile(same_pooling)))).problem.kind_count) == 3


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_solver_gives_each_cache_the_memory_that_it_gains_from(device):
    memory = {"ddr": "160 MB"} if device == "cpu" else {"hbm": "160 MB", "reserved_fraction": 0}
    topology = Topology(1, device=device, ssd="1 GB", **memory)
    job = {"profile": PROFILE, "time_limit": 5}

    plan = optimize(topology, [CROWDED, EVEN], **job)
    fixed = optimize(topology, [CROWDED, EVEN], constraints={"*": Constraints(cache_load_factor=0.2)}, **job)

    assert plan["crowded"].compute_kernel == ("key_value" if device == "cpu" else "fused_uvm_caching")
    assert 0.02 <= plan["crowded"].cache_load_factor < 0.2 < plan["even"].cache_load_factor  # just past its busy rows
    assert fixed["crowded"].cache_load_factor == 0.2
    assert plan.lower_bound_ms <= plan.critical_path_ms < fixed.critical_path_ms


def test_a_table_that_must_be_cached_may_cache_every_row():
    plan = optimize(GPUS, [EVEN], constraints={"*": Constraints(compute_kernels="key_value")}, profile=PROFILE)

    assert plan["even"].cache_load_factor == 1


def test_ssd_capacity_decides_which_table_is_offloaded():
    tables = [Table("crowded", ROWS, 16), EVEN]

    def plan_with(ssd):
        return optimize(Topology(1, device="cpu", ddr="342 MB", ssd=ssd), tables, profile=PROFILE, time_limit=5)

    roomy, tight = plan_with("1 GB"), plan_with("100 MB")

    assert (tight["crowded"].compute_kernel, tight["even"].compute_kernel) == ("key_value", "fused")
    assert tight.price.used[Memory.SSD][0] <= 10**8
    assert roomy.critical_path_ms <= tight.critical_path_ms
    with pytest.raises(Infeasible):
        plan_with("50 MB")


def test_a_saved_plan_holds_its_profile_and_its_fingerprint_depends_on_it(tmp_path):
    plan = priced(CROWDED, "row_wise", "key_value", 0.1)
    plan.save(tmp_path / "plan.json")

    loaded = Plan.load(tmp_path / "plan.json")
    loaded.validate(GPUS, [Table("crowded", ROWS, 64)])

    assert (loaded.job.profile, loaded.price) == (plan.job.profile, plan.price)
    assert loaded.fingerprint == plan.fingerprint != priced(CROWDED, "row_wise", "key_value", 0.1, None).fingerprint
