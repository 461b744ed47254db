"""The drop-in planner, without running its plans."""

import copy
import inspect
import random
import warnings
from dataclasses import replace

import pytest

import optplan
from optplan import Infeasible, InvalidInput, Plan, PlanMismatch, PlanStore, examples
from optplan.models.profile import Profile, TableProfile

torchrec = pytest.importorskip("torchrec")

import torch  # noqa: E402
from fbgemm_gpu.split_embedding_configs import EmbOptimType  # noqa: E402
from torchrec.distributed import types  # noqa: E402
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder  # noqa: E402
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology  # noqa: E402
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator  # noqa: E402
from torchrec.distributed.planner.partitioners import GreedyPerfPartitioner  # noqa: E402
from torchrec.distributed.planner.perf_models import NoopPerfModel  # noqa: E402
from torchrec.distributed.planner.proposers import GreedyProposer  # noqa: E402
from torchrec.distributed.planner.shard_estimators import EmbeddingPerfEstimator, EmbeddingStorageEstimator  # noqa: E402
from torchrec.distributed.planner.stats import EmbeddingStats, _calculate_critical_path  # noqa: E402
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation  # noqa: E402
from torchrec.distributed.planner.types import CustomTopologyData, PerfModel, PlannerError  # noqa: E402

from optplan.torchrec import (  # noqa: E402
    DefaultTrafficWarning,
    JobModel,
    OptimalShardingPlanner,
    stock_plan,
    to_sharding_plan,
)
from optplan.torchrec.costs import EnumeratorCosts, OwnCosts  # noqa: E402
from optplan.torchrec.estimates import estimate  # noqa: E402

GIB = 2**30
META = torch.device("meta")
SHAPES = {"a": (2_000_000, 256), "b": (500_000, 128), "c": (40_000, 64), "d": (10, 16)}


def bags(shapes=SHAPES, **config):
    configs = [
        torchrec.EmbeddingBagConfig(*shape, name, feature_names=[name], **config) for name, shape in shapes.items()
    ]
    return torchrec.EmbeddingBagCollection(configs, device=META)


def traffic(names=SHAPES, **fields):
    return {name: ParameterConstraints(pooling_factors=[20.0], **fields) for name in names}


@pytest.fixture(params=["own costs", "enumerator's costs"])
def planner(request):
    """Makes planners. In the second kind, the constraints are inside an enumerator, and TorchRec costs the options."""

    def make(topology=None, constraints=None, **options):
        topology, constraints = topology or Topology(4, "cuda", local_world_size=2), constraints or traffic()
        if request.param == "own costs":
            options["constraints"] = constraints
        else:
            options["enumerator"] = EmbeddingEnumerator(topology, 512, constraints)
        defaults = {"storage_reservation": FixedPercentageStorageReservation(0), "solver": "greedy", "work_limit": 0.05}
        return OptimalShardingPlanner(topology, 512, **defaults | options)

    return make


def shardings(sharding_plan):
    return {name: sharding for module in sharding_plan.plan.values() for name, sharding in module.items()}


def test_it_takes_the_stock_planners_arguments_in_their_order():
    theirs, ours = (list(inspect.signature(c).parameters) for c in (EmbeddingShardingPlanner, OptimalShardingPlanner))

    assert ours[: len(theirs)] == theirs


@pytest.mark.parametrize("own_enumerator", [False, True])
def test_it_beats_the_stock_planner_by_torchrecs_own_measure(own_enumerator):
    job = examples.load("hugectr-7")
    job = replace(job, constraints={"*": optplan.Constraints(sharding_types=list(optplan.ShardingType))})
    model = JobModel(job)
    arguments = model.planner_arguments()
    if own_enumerator:
        arguments["enumerator"] = EmbeddingEnumerator(
            arguments["topology"], job.batch_size, arguments.pop("constraints")
        )
    ours = OptimalShardingPlanner(**arguments, solver="greedy", work_limit=0.2)

    ours.plan(model, model.sharders())

    measured = _calculate_critical_path(ours._best_plan).total()
    assert measured == pytest.approx(ours.last_plan.critical_path_ms, rel=1e-6)
    assert measured < stock_plan(examples.load("hugectr-7")).critical_path_ms / 3


@pytest.mark.parametrize("seed", range(4))
def test_both_kinds_of_costs_give_the_same_phases(seed):
    rng = random.Random(seed)
    shapes = {f"t{n}": (rng.randint(1, 10**7), rng.choice([16, 128, 512])) for n in range(8)}
    configs = [
        torchrec.EmbeddingBagConfig(*shape, name, feature_names=[f"{name}_{n}" for n in range(rng.randint(1, 3))])
        for name, shape in shapes.items()
    ]
    model = torchrec.EmbeddingBagCollection(configs, is_weighted=seed % 2 == 1, device=META)
    every_type = [kind.value for kind in types.ShardingType]
    given = {name: ParameterConstraints(every_type, pooling_factors=[rng.uniform(0, 30)]) for name in shapes}
    made = OptimalShardingPlanner(
        Topology(8, "cuda", 4 * GIB, local_world_size=4), 512, constraints=given, solver="greedy", work_limit=0.05
    )

    made.plan(model)

    assert type(made._costs(model, [EmbeddingBagCollectionSharder()])) is OwnCosts
    assert made.last_plan.critical_path_ms == pytest.approx(_calculate_critical_path(made._best_plan).total(), rel=1e-6)


@pytest.mark.parametrize(
    "change",
    [
        {"topology": Topology(4, "cuda", bwd_compute_multiplier=5)},
        {"topology": Topology(4, "mtia")},
        {"sharder": {"prefetch_pipeline": True}},
        {"sharder": {"optimizer": EmbOptimType.LAMB}},
        {"constraints": traffic(output_dtype=torchrec.DataType.FP16)},
        {"constraints": traffic(compute_kernels=["key_value"])},
    ],
)
def test_what_we_do_not_model_is_costed_by_torchrec(change):
    sharders = [EmbeddingBagCollectionSharder(fused_params=change.get("sharder"))]
    topology, constraints = change.get("topology", Topology(4, "cuda")), change.get("constraints", traffic())
    made = OptimalShardingPlanner(topology, 512, constraints=constraints, solver="greedy", work_limit=0.05)

    made.plan(bags(), sharders)

    assert type(made._costs(bags(), sharders)) is EnumeratorCosts
    assert made.last_plan.critical_path_ms == pytest.approx(_calculate_critical_path(made._best_plan).total(), rel=1e-6)


def test_costing_without_repeats_gives_torchrecs_own_figures():
    topology, model, sharders = Topology(8, "cuda", local_world_size=4), bags(), [EmbeddingBagCollectionSharder()]
    enumerator = EmbeddingEnumerator(topology, 512, traffic(sharding_types=[kind.value for kind in types.ShardingType]))
    expected = enumerator.enumerate(model, sharders)
    options = copy.deepcopy(expected)
    for shard in (shard for option in options for shard in option.shards):
        shard.perf = shard.storage = None

    estimate(enumerator, options)

    assert [option.shards for option in options] == [option.shards for option in expected]


def test_tables_that_differ_only_in_a_constraint_are_costed_apart(planner):
    constraints = traffic("abc", sharding_types=["table_wise"], output_dtype=torchrec.DataType.FP16)
    constraints["b"].num_poolings = [9.0]
    made = planner(Topology(2, "cuda"), constraints)

    ranks = {name: each.ranks for name, each in shardings(made.plan(bags(dict.fromkeys("abc", (1000, 64))))).items()}

    assert ranks["a"] == ranks["c"] != ranks["b"]


def test_a_users_estimator_decides_the_plan():
    class ShunsAllButRowWise(EmbeddingPerfEstimator):
        def estimate(self, sharding_options, sharder_data_map):
            super().estimate(sharding_options, sharder_data_map)
            for option in sharding_options:
                for shard in option.shards:
                    shard.perf.fwd_compute += 1000 * (option.sharding_type != "row_wise")

    topology = Topology(4, "cuda")
    estimators = [ShunsAllButRowWise(topology), EmbeddingStorageEstimator(topology)]
    enumerator = EmbeddingEnumerator(topology, 512, traffic(), estimators)

    plan = OptimalShardingPlanner(topology, enumerator=enumerator, solver="greedy", work_limit=0.05).plan(bags())

    assert {sharding.sharding_type for sharding in shardings(plan).values()} == {"row_wise"}


def test_constraints_are_honoured_and_carried_over(planner):
    cache = types.CacheParams(load_factor=0.4, algorithm=types.CacheAlgorithm.LFU)
    constraints = traffic(bounds_check_mode=types.BoundsCheckMode.FATAL, stochastic_rounding=False, enforce_hbm=True)
    constraints["a"] = ParameterConstraints(["column_wise"], ["fused_uvm_caching"], 128, [90.0], cache_params=cache)

    made = planner(constraints=constraints)
    found = shardings(made.plan(bags()))

    assert (found["a"].sharding_type, found["a"].compute_kernel) == ("column_wise", "fused_uvm_caching")
    assert [shard.shard_sizes for shard in found["a"].sharding_spec.shards] == [[2_000_000, 128]] * 2
    assert (found["a"].cache_params, made.last_plan["a"].cache_load_factor) == (cache, 0.4)
    assert (found["b"].bounds_check_mode, found["b"].stochastic_rounding, found["b"].enforce_hbm) == (
        types.BoundsCheckMode.FATAL,
        False,
        True,
    )


def test_a_sharders_limits_are_honoured(planner):
    class TableWiseInManagedMemory(EmbeddingBagCollectionSharder):
        def sharding_types(self, compute_device_type):
            return ["table_wise"]

        def compute_kernels(self, sharding_type, compute_device_type):
            return ["fused_uvm"]

    found = shardings(planner().plan(bags(), [TableWiseInManagedMemory()]))

    assert {(each.sharding_type, each.compute_kernel) for each in found.values()} == {("table_wise", "fused_uvm")}
    with pytest.raises(InvalidInput, match="constraints for a"):
        planner(constraints=traffic(sharding_types=["row_wise"])).plan(bags(), [TableWiseInManagedMemory()])


@pytest.mark.parametrize(
    ("fused", "applied", "dtype", "gib"),
    [
        (None, None, "FP32", 10),
        (EmbOptimType.ADAM, None, "FP32", 30),
        (EmbOptimType.LAMB, None, "FP32", 30),
        (None, torch.optim.Adam, "FP16", 25),
        (EmbOptimType.ADAM, torch.optim.Adagrad, "FP32", 20),
    ],
)
def test_optimizer_state_counts_however_the_optimizer_is_set(planner, fused, applied, dtype, gib):
    model = bags({"a": (20_971_520, 128)}, data_type=torchrec.DataType[dtype])
    if applied:
        torchrec.optim.apply_optimizer_in_backward(applied, model.parameters(), {"lr": 0.1})
    sharders = [EmbeddingBagCollectionSharder(fused_params=fused and {"optimizer": fused})]
    made = planner(Topology(1, "cuda", 40 * GIB), traffic("a", compute_kernels=["fused"]))

    made.plan(model, sharders)

    assert made.last_plan.hbm_bytes[0] / GIB == pytest.approx(gib, abs=0.01)


def test_the_storage_reservation_is_honoured(planner):
    topology, model = Topology(1, "cuda", 4 * GIB), bags({"a": SHAPES["a"]})
    kernels = [
        shardings(planner(topology, storage_reservation=FixedPercentageStorageReservation(part)).plan(model))[
            "a"
        ].compute_kernel
        for part in (0.5, 0.6)
    ]

    assert kernels == ["fused", "fused_uvm_caching"]


def test_a_model_that_cannot_fit_raises_an_error_of_both_kinds(planner):
    with pytest.raises(PlannerError) as caught:
        planner(Topology(2, "cuda", GIB // 2, ddr_cap=GIB // 4)).plan(bags())

    assert isinstance(caught.value, Infeasible)


def test_row_shards_stay_even_on_unequal_ranks(planner):
    topology = Topology(2, "cuda", custom_topology_data=CustomTopologyData({"hbm_cap": [8 * GIB, 2 * GIB]}, 2))

    found = shardings(planner(topology, traffic(sharding_types=["row_wise"])).plan(bags()))

    assert [shard.shard_sizes[0] for shard in found["a"].sharding_spec.shards] == [1_000_000] * 2


def test_mean_tables_are_split_by_rows_only_if_their_whole_collection_is(planner):
    model, constraints = (
        bags(pooling=torchrec.PoolingType.MEAN),
        traffic(sharding_types=["row_wise", "grid_shard", "table_wise"]),
    )
    free = shardings(planner(constraints=constraints).plan(model))
    constraints["c"].sharding_types = ["row_wise"]
    forced = shardings(planner(constraints=constraints).plan(model))
    constraints["d"].sharding_types = ["table_wise"]

    assert {each.sharding_type for each in free.values()} == {"table_wise"}
    assert {each.sharding_type for each in forced.values()} == {"row_wise"}
    with pytest.raises(InvalidInput, match=r"'d' has no sharding that can run: beside a mean table"):
        planner(constraints=constraints).plan(model)


@pytest.mark.parametrize("dim", [128, 512])
def test_sequence_tables_of_a_collection_share_one_column_width(planner, dim):
    model = torchrec.EmbeddingCollection([torchrec.EmbeddingConfig(1000, dim, name) for name in "ab"], META)
    constraints = {
        name: ParameterConstraints(["column_wise"], pooling_factors=[n]) for name, n in (("a", 1.0), ("b", 99.0))
    }

    found = shardings(planner(constraints=constraints).plan(model))

    assert {shard.shard_sizes[1] for each in found.values() for shard in each.sharding_spec.shards} == {128}


def test_embedding_towers_are_refused(planner):
    from torchrec.distributed.embedding_tower_sharding import EmbeddingTowerSharder
    from torchrec.modules.embedding_tower import EmbeddingTower

    with pytest.raises(InvalidInput, match="tower"):
        planner().plan(EmbeddingTower(bags(), torch.nn.Identity()), [EmbeddingTowerSharder()])


def test_a_quantised_model_is_planned_for_inference():
    from torchrec.distributed.quant_embeddingbag import QuantEmbeddingBagCollectionSharder
    from torchrec.quant import EmbeddingBagCollection as QuantBags

    configs = [torchrec.EmbeddingBagConfig(5000, 64, name, torchrec.DataType.INT8, [name]) for name in "ab"]
    made = OptimalShardingPlanner(Topology(2, "cuda"), 512, constraints=traffic("ab"), solver="greedy", work_limit=0.05)

    found = shardings(made.plan(QuantBags(configs, False, META), [QuantEmbeddingBagCollectionSharder()]))

    assert [found[name].compute_kernel for name in "ab"] == ["quant", "quant"]
    assert {rank for each in found.values() for rank in each.ranks} == {0, 1}


def test_callbacks_shape_the_plan_and_stats_see_it(planner):
    def all_on_rank_1(options):
        for option in options:
            option.shards[0].rank = 1
        return options

    stats = EmbeddingStats()
    plan = planner(constraints=traffic(sharding_types=["table_wise"]), callbacks=[all_on_rank_1], stats=stats).plan(
        bags()
    )

    assert [sharding.ranks for sharding in shardings(plan).values()] == [[1]] * 4
    assert any("TW: 4" in line for line in stats._stats_table)


@pytest.mark.parametrize("setting", [{"proposer": GreedyProposer()}, {"partitioner": GreedyPerfPartitioner()}])
def test_search_settings_warn(setting):
    with pytest.warns(UserWarning, match=f"{next(iter(setting))} is ignored"):
        OptimalShardingPlanner(Topology(2, "cuda"), **setting)


class Prefers(PerfModel):
    def __init__(self, sharding_type):
        self.sharding_type = sharding_type

    def rate(self, plan):
        return sum(option.total_perf + 1000 * (option.sharding_type != self.sharding_type) for option in plan)


@pytest.mark.parametrize(("solver", "sharding_type"), [("greedy", "row_wise"), ("auto", "table_wise")])
def test_greedy_rates_plans_with_a_torchrec_perf_model(planner, solver, sharding_type):
    found = shardings(planner(performance_model=Prefers(sharding_type), solver=solver, work_limit=0.3).plan(bags()))

    assert {sharding.sharding_type for sharding in found.values()} == {sharding_type}


def test_exact_solvers_take_only_the_perf_models_that_they_can_see_into(planner):
    topology = Topology(4, "cuda")
    made = planner(topology, performance_model=NoopPerfModel(topology), solver="lp")
    made.plan(bags())

    assert made.last_plan.critical_path_ms == pytest.approx(NoopPerfModel(topology).rate(made._best_plan))
    with pytest.raises(InvalidInput, match="greedy"):
        planner(performance_model=Prefers("row_wise"), solver="lp")


def test_default_traffic_warns_and_says_how_to_pass_a_profile():
    with pytest.warns(DefaultTrafficWarning, match=r"No batch_size.* 3 of 4 tables.*`optplan profile`.*profile="):
        OptimalShardingPlanner(Topology(2, "cuda"), constraints=traffic("a"), solver="greedy", work_limit=0.05).plan(
            bags()
        )


def test_a_pooling_factor_of_one_is_not_taken_for_the_default(planner):
    with warnings.catch_warnings():
        warnings.simplefilter("error", DefaultTrafficWarning)
        assert (
            planner(constraints={name: ParameterConstraints(pooling_factors=[1.0]) for name in SHAPES})
            .plan(bags())
            .plan
        )


def test_a_profile_gives_each_feature_its_pooling_factor(planner):
    model = torchrec.EmbeddingBagCollection(
        [torchrec.EmbeddingBagConfig(1000, 64, "a", feature_names=["x", "y"])], device=META
    )
    profiled = planner(
        constraints={"a": ParameterConstraints()},
        profile=Profile([TableProfile("a", 1000, pooling_factors={"x": 30, "y": 5})]),
    )
    told = planner(constraints={"a": ParameterConstraints(pooling_factors=[30.0, 5.0])})

    with warnings.catch_warnings():
        warnings.simplefilter("error", DefaultTrafficWarning)
        assert profiled.plan(model) == told.plan(model)
    assert profiled.last_plan.critical_path_ms == pytest.approx(told.last_plan.critical_path_ms)


def test_a_stored_plan_is_replayed_without_solving_in_any_table_order(planner, tmp_path, monkeypatch):
    first = planner(store=tmp_path / "plans.db")
    plan = first.plan(bags())
    monkeypatch.setattr("optplan.planning.plan_job", lambda *_, **__: pytest.fail("it solved"))

    again = planner(store=PlanStore(tmp_path / "plans.db"))

    assert again.plan(bags(dict(reversed(SHAPES.items())))) == plan
    assert again.last_plan == first.last_plan == PlanStore(tmp_path / "plans.db").get(1)


def test_other_costs_are_other_inputs_to_the_store(planner, tmp_path):
    for multiplier in (3, 4):
        planner(Topology(4, "cuda", bwd_compute_multiplier=multiplier), store=tmp_path / "plans.db").plan(bags())

    assert len({record.fingerprint for record in PlanStore(tmp_path / "plans.db").records()}) == 2


@pytest.mark.parametrize("form", ["ShardingPlan", "Plan", "file"])
def test_a_replan_within_no_budget_moves_nothing(planner, form, tmp_path):
    stock = EmbeddingShardingPlanner(Topology(4, "cuda", local_world_size=2), 512, constraints=traffic())
    theirs = stock.plan(bags(), [EmbeddingBagCollectionSharder()])
    old = planner().from_sharding_plan(theirs, bags())
    old.save(tmp_path / "old.json")
    previous = {"ShardingPlan": theirs, "Plan": old, "file": tmp_path / "old.json"}[form]
    made = planner(constraints=traffic([*SHAPES, "new"]), previous=previous, max_moved=0)

    made.plan(bags(SHAPES | {"new": (10_000, 128)}))

    change = optplan.diff(old, made.last_plan)
    assert (change.added, change.moved_bytes) == (("new",), 0)


def test_plans_convert_both_ways(planner, tmp_path):
    model = torch.nn.ModuleDict({"first": bags(), "second": bags({"a": (100, 32)})})
    made = planner()
    sharding_plan = made.plan(model)
    made.last_plan.save(tmp_path / "plan.json")

    assert list(made.last_plan) == ["b", "c", "d", "first.a", "second.a"]
    assert to_sharding_plan(Plan.load(tmp_path / "plan.json"), model) == sharding_plan
    assert made.from_sharding_plan(sharding_plan, model) == made.last_plan


def test_plans_for_other_tables_do_not_convert(planner):
    made = planner()
    sharding_plan = made.plan(bags())
    other = bags({"a": (3_000_000, 256), "b": SHAPES["b"], "c": SHAPES["c"], "e": (4, 4)})

    with pytest.raises(
        PlanMismatch,
        match=r"'a' is 3,000,000 x 256, not 2,000,000 x 256.*'e' is not in the plan.*'d' is not in the model",
    ):
        to_sharding_plan(made.last_plan, other)
    with pytest.raises(PlanMismatch, match="'a' is 3,000,000 x 256"):
        made.from_sharding_plan(sharding_plan, other)


def test_a_model_without_tables_gets_an_empty_plan(planner):
    assert planner().plan(torch.nn.Linear(2, 2)).plan == {}


def test_a_jobs_model_takes_names_that_torch_refuses():
    tables = [optplan.Table(name, 100, 8, module="a.b") for name in ("items", "user.id", "user_id")]
    job = optplan.api.as_job(optplan.Topology(2), tables)

    plan = stock_plan(job)

    assert list(plan) == ["items", "user.id", "user_id"]
    assert set(shardings(to_sharding_plan(plan, JobModel(job)))) == {"items_", "user_id", "user_id_"}
