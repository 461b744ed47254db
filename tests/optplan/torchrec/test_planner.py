"""The drop-in planner honours what the stock planner is told."""

import inspect

import pytest

from optplan import Infeasible, InvalidInput

torchrec = pytest.importorskip("torchrec")

import torch  # noqa: E402
from fbgemm_gpu.split_embedding_configs import EmbOptimType  # noqa: E402
from torchrec.distributed import types  # noqa: E402
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder  # noqa: E402
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology  # noqa: E402
from torchrec.distributed.planner.partitioners import GreedyPerfPartitioner  # noqa: E402
from torchrec.distributed.planner.perf_models import NoopPerfModel  # noqa: E402
from torchrec.distributed.planner.proposers import GreedyProposer  # noqa: E402
from torchrec.distributed.planner.stats import EmbeddingStats  # noqa: E402
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation  # noqa: E402
from torchrec.distributed.planner.types import CustomTopologyData, PerfModel, PlannerError  # noqa: E402

from optplan.torchrec import (  # noqa: E402
    OptimalShardingPlanner,
)
from tests.optplan.torchrec.small_models import GIB, META, SHAPES, bags, shardings, traffic  # noqa: E402


def test_it_takes_the_stock_planners_arguments_in_their_order():
    theirs, ours = (list(inspect.signature(c).parameters) for c in (EmbeddingShardingPlanner, OptimalShardingPlanner))

    assert ours[: len(theirs)] == theirs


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


def test_a_replan_keeps_row_shards_even_and_may_balance_memory(planner):
    by_rows = traffic("a", sharding_types=["row_wise"])
    old = planner(Topology(2, "cuda"), by_rows)
    old.plan(bags({"a": (1000, 64)}))
    new = planner(Topology(2, "cuda"), by_rows, previous=old.last_plan, balance_memory=True)

    found = shardings(new.plan(bags({"a": (1002, 64)})))

    assert [shard.shard_sizes[0] for shard in found["a"].sharding_spec.shards] == [501, 501]
    assert new.last_plan.job.balance_memory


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
    made = planner(constraints=constraints)
    with pytest.warns(UserWarning, match=r"(?s)returns TorchRec's own.*'d' has no sharding that can run.*Beware"):
        assert shardings(made.plan(model))["d"].sharding_type == "table_wise"
    assert made.last_plan.lower_bound_ms == 0


@pytest.mark.parametrize("dim", [128, 512])
def test_sequence_tables_of_a_collection_share_one_column_width(planner, dim):
    model = torchrec.EmbeddingCollection([torchrec.EmbeddingConfig(1000, dim, name) for name in "ab"], META)
    constraints = {
        name: ParameterConstraints(["column_wise"], pooling_factors=[n]) for name, n in (("a", 1.0), ("b", 99.0))
    }

    found = shardings(planner(constraints=constraints).plan(model))

    assert {shard.shard_sizes[1] for each in found.values() for shard in each.sharding_spec.shards} == {128}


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
    made = planner(topology, performance_model=NoopPerfModel(topology), solver="lp", cost_model="torchrec")
    made.plan(bags())

    assert made.last_plan.critical_path_ms == pytest.approx(NoopPerfModel(topology).rate(made._best_plan))
    with pytest.raises(InvalidInput, match="greedy"):
        planner(performance_model=Prefers("row_wise"), solver="lp")
