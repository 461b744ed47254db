"""The drop-in planner's figures are TorchRec's, whoever costs the options."""

import copy
import random
from dataclasses import replace

import pytest

import optplan
from optplan import examples

torchrec = pytest.importorskip("torchrec")

from fbgemm_gpu.split_embedding_configs import EmbOptimType  # noqa: E402
from torchrec.distributed import types  # noqa: E402
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder  # noqa: E402
from torchrec.distributed.planner import ParameterConstraints, Topology  # noqa: E402
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator  # noqa: E402
from torchrec.distributed.planner.shard_estimators import EmbeddingPerfEstimator, EmbeddingStorageEstimator  # noqa: E402
from torchrec.distributed.planner.stats import _calculate_critical_path  # noqa: E402

from optplan.torchrec import (  # noqa: E402
    JobModel,
    OptimalShardingPlanner,
    stock_plan,
)
from optplan.torchrec.costs.enumerator_model import EnumeratorModel  # noqa: E402
from optplan.torchrec.costs.estimates import estimate  # noqa: E402
from tests.optplan.torchrec.small_models import GIB, META, bags, shardings, traffic  # noqa: E402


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
    ours = OptimalShardingPlanner(**arguments, cost_model="torchrec", solver="greedy", work_limit=0.2)

    ours.plan(model, model.sharders())

    measured = _calculate_critical_path(ours._best_plan).total()
    assert measured == pytest.approx(ours.last_plan.critical_path_ms, rel=1e-6)
    assert measured < stock_plan(examples.load("hugectr-7").naming("torchrec")).critical_path_ms / 3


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
        Topology(8, "cuda", 4 * GIB, local_world_size=4),
        512,
        constraints=given,
        cost_model="torchrec",
        solver="greedy",
        work_limit=0.05,
    )

    made.plan(model)

    assert not isinstance(made._costs(model, [EmbeddingBagCollectionSharder()]).model, EnumeratorModel)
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

    assert type(made._costs(bags(), sharders).model) is EnumeratorModel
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
