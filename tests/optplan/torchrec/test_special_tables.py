"""Cached, virtual, tower and managed-collision tables are planned for what they are."""

import random
import warnings

import pytest

torchrec = pytest.importorskip("torchrec")

import torch  # noqa: E402
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder  # noqa: E402
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology  # noqa: E402
from torchrec.distributed.planner.proposers import EmbeddingOffloadScaleupProposer  # noqa: E402
from torchrec.distributed.planner.types import PlannerError  # noqa: E402
from torchrec.distributed.types import CacheParams, KeyValueParams  # noqa: E402
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingCollection  # noqa: E402

from optplan.models.costs import cache, shard_batch  # noqa: E402
from optplan.models.inputs.profile import MissCurve, Profile, TableProfile  # noqa: E402
from optplan.torchrec import DefaultTrafficWarning, OptimalShardingPlanner, profile_batches, to_sharding_plan  # noqa: E402
from tests.optplan.torchrec.module_kinds import KINDS, Mixed, id_maps, tower  # noqa: E402
from tests.optplan.torchrec.small_models import GIB, META, QUICK, bags, shardings, statistics, traffic  # noqa: E402
from tests.optplan.torchrec.training import random_features  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:optplan has no plan")
CACHED_ROWS = 20_000_000
DISTINCT_IDS = {"hot": 400_000, "warm": 40_000, "cold": 400}


def cached_job(gib, pooling_factor=100.0):
    known = {"pooling_factors": [pooling_factor]} if pooling_factor else {}
    constraints = {
        name: ParameterConstraints(
            ["row_wise"],
            ["fused_uvm_caching"],
            cache_params=CacheParams(load_factor=0.05, stats=statistics(CACHED_ROWS, ids)),
            **known,
        )
        for name, ids in DISTINCT_IDS.items()
    }
    arguments = {"topology": Topology(2, "cuda", gib * GIB), "batch_size": 4096, "constraints": constraints}
    return bags(dict.fromkeys(DISTINCT_IDS, (CACHED_ROWS, 128))), arguments


def missed_rows(sharding_plan):
    caches = [each.cache_params for each in shardings(sharding_plan).values() if each.compute_kernel != "fused"]
    return sum(cache.stats.expected_lookups * cache.stats.expected_miss_rate(cache.load_factor) for cache in caches)


@pytest.mark.filterwarnings("ignore::optplan.torchrec.DefaultTrafficWarning")
@pytest.mark.parametrize(("pooling_factor", "cost_model"), [(100.0, None), (100.0, "torchrec"), (None, None)])
def test_caches_are_sized_from_their_statistics(pooling_factor, cost_model):
    model, arguments = cached_job(6, pooling_factor)
    scaled_up = EmbeddingShardingPlanner(**arguments, proposer=EmbeddingOffloadScaleupProposer())
    theirs = scaled_up.plan(model, [EmbeddingBagCollectionSharder()])

    planner = OptimalShardingPlanner(**arguments, cost_model=cost_model, work_limit=0.2)

    ours = planner.plan(model)

    ours_ms, theirs_ms = (planner.from_sharding_plan(plan, model).critical_path_ms for plan in (ours, theirs))
    sizes = {name: each.cache_params.load_factor for name, each in shardings(ours).items()}
    assert sizes["hot"] > sizes["cold"] >= 0.05
    assert missed_rows(ours) < missed_rows(theirs) or cost_model == "torchrec"  # which has other reasons for a size too
    assert ours_ms <= theirs_ms
    assert arguments["constraints"]["hot"].cache_params.load_factor == 0.05


def test_the_misses_that_are_priced_are_those_of_the_statistics():
    model, arguments = cached_job(6)
    planner = OptimalShardingPlanner(**arguments, **QUICK)

    sharding_plan = planner.plan(model)

    plan = planner.last_plan
    [(_, batch)] = shard_batch.batches(plan.job, shard_batch.shard_columns(plan.job, plan.placements)[1])
    assert cache.missed_rows(batch).sum() == pytest.approx(missed_rows(sharding_plan), rel=0.25)


def test_a_cached_table_moves_to_hbm_only_under_the_proposer_that_does_so():
    model, arguments = cached_job(40)
    with pytest.warns(UserWarning, match="proposer is ignored"):
        promoting = OptimalShardingPlanner(**arguments, proposer=EmbeddingOffloadScaleupProposer(), **QUICK)

    kernels = [
        shardings(each.plan(model))["hot"].compute_kernel
        for each in (OptimalShardingPlanner(**arguments, **QUICK), promoting)
    ]

    assert kernels == ["fused_uvm_caching", "fused"]


def test_a_profile_never_gives_a_cache_every_row_which_torchrec_refuses():
    profile = Profile([TableProfile("a", 10**6, miss_curves=[MissCurve([0], [1.0])])])
    constraints = traffic("a", compute_kernels=["fused_uvm_caching"])
    planner = OptimalShardingPlanner(Topology(2, "cuda"), 512, constraints=constraints, profile=profile, **QUICK)

    assert 0.9 < shardings(planner.plan(bags({"a": (10**6, 64)})))["a"].cache_params.load_factor < 1


@pytest.mark.filterwarnings("ignore::optplan.torchrec.DefaultTrafficWarning")
@pytest.mark.parametrize("traffic_from", ["constraints", "profile", None])
def test_a_virtual_table_is_planned_by_the_rows_that_it_holds(traffic_from):
    virtual = torchrec.EmbeddingConfig(
        2**50, 64, "virtual", feature_names=["virtual"], use_virtual_table=True, total_num_buckets=8
    )
    model = torchrec.EmbeddingCollection(
        [virtual, torchrec.EmbeddingConfig(1000, 64, "plain", feature_names=["plain"])], META
    )
    constraints = (
        traffic(["virtual", "plain"]) if traffic_from == "constraints" else {"virtual": ParameterConstraints()}
    )
    constraints["virtual"].compute_kernels = ["dram_virtual_table"]
    constraints["virtual"].key_value_params = KeyValueParams(l2_cache_size=2, max_l1_cache_size=128)
    batch = random_features({"virtual": 2**50, "plain": 1000}, 3000, seed=0)
    profile = profile_batches(model, [batch]) if traffic_from == "profile" else None
    arguments = {"topology": Topology(3, "cuda"), "batch_size": 512, "constraints": constraints}
    planner = OptimalShardingPlanner(**arguments, profile=profile, **QUICK)

    sharding_plan = planner.plan(model)

    plan, found = planner.last_plan, shardings(sharding_plan)["virtual"]
    assert [shard.shard_sizes for shard in found.sharding_spec.shards] == [[n * 2**47, 64] for n in (3, 3, 2)]
    assert (found.compute_kernel, found.key_value_params.l2_cache_size) == ("dram_virtual_table", 2)
    assert plan.job.table("virtual").rows == 3 * 2 * GIB // 256
    assert 2**27 < min(plan.hbm_bytes) <= max(plan.hbm_bytes) < 2**28
    assert bool(plan.lower_bound_ms) == bool(traffic_from)
    assert to_sharding_plan(plan, model, constraints=constraints) == sharding_plan
    assert planner.from_sharding_plan(sharding_plan, model) == plan


def towers_and_bags(count):
    names = {f"tower{index}": [f"tower{index}_{n}" for n in range(3)] for index in range(count)}
    parts = {key: tower(random.Random(0), tables, META) for key, tables in names.items()}
    return torch.nn.ModuleDict(parts | {"bags": bags()}), traffic(
        [*"abcd", *(n for each in names.values() for n in each)]
    )


def hosts_of_towers(sharding_plan):
    modules = {path: module for path, module in sharding_plan.plan.items() if path.startswith("tower")}
    return [{rank // 4 for each in modules[path].values() for rank in each.ranks} for path in sorted(modules)]


@pytest.mark.parametrize("count", [1, 3])
def test_each_tower_is_on_one_host_and_the_rest_is_planned(count):
    model, constraints = towers_and_bags(count)
    planner = OptimalShardingPlanner(Topology(12, "cuda", local_world_size=4), 512, constraints=constraints, **QUICK)

    hosts = hosts_of_towers(planner.plan(model, Mixed.sharders()))

    assert hosts == [{host} for host in range(count)]
    assert 0 < planner.last_plan.lower_bound_ms <= planner.last_plan.critical_path_ms
    assert {rank // 4 for name in "abcd" for rank in planner.last_plan[name].shards.ranks} == {0, 1, 2}


def test_a_replan_leaves_a_tower_on_its_host():
    model, constraints = towers_and_bags(1)
    arguments = {"topology": Topology(8, "cuda", local_world_size=4), "batch_size": 512, "constraints": constraints}

    def to_the_second_host(options):
        for shard in (shard for option in options if option.dependency for shard in option.shards):
            shard.rank += 4
        return options

    previous = OptimalShardingPlanner(**arguments, callbacks=[to_the_second_host], **QUICK).plan(
        model, Mixed.sharders()
    )

    assert hosts_of_towers(
        OptimalShardingPlanner(**arguments, previous=previous, max_moved=0, **QUICK).plan(model, Mixed.sharders())
    ) == [{1}]


@pytest.mark.filterwarnings("ignore::optplan.torchrec.DefaultTrafficWarning")
@pytest.mark.parametrize("known", [True, False])
def test_a_managed_collision_tables_id_map_is_counted(known):
    configs = [torchrec.EmbeddingConfig(10**8, 8, "a", feature_names=["a"])]
    model = ManagedCollisionEmbeddingCollection(torchrec.EmbeddingCollection(configs, META), id_maps(configs, META))
    constraints = (
        traffic("a", compute_kernels=["fused"]) if known else {"a": ParameterConstraints(compute_kernels=["fused"])}
    )
    planner = OptimalShardingPlanner(Topology(2, "cuda"), 512, constraints=constraints, **QUICK)

    planner.plan(model)

    assert sum(planner.last_plan.hbm_bytes) / 10**8 == pytest.approx(8 * 4 + 32, rel=0.01)
    with pytest.raises(PlannerError, match="short of hbm"):
        OptimalShardingPlanner(Topology(2, "cuda", 2 * GIB), 512, constraints=constraints, **QUICK).plan(model)


def test_a_profile_of_its_batches_gives_every_kind_of_module_its_traffic():
    model = Mixed([kind for kind in KINDS if kind != "plain_bag"], seed=0)  # which takes no KeyedJaggedTensor
    profile = profile_batches(model, [random_features(model.features, 600, seed=0)], sharders=model.sharders())
    planner = OptimalShardingPlanner(Topology(4, "cuda", local_world_size=2), 512, profile=profile, **QUICK)

    with warnings.catch_warnings():
        warnings.simplefilter("error", DefaultTrafficWarning)
        planner.plan(model, model.sharders())

    assert [table.pooling_factors[0] for table in planner.last_plan.job.tables] == pytest.approx(
        [2] * len(model.features), rel=0.1
    )
