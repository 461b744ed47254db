"""Who costs the drop-in planner's options, and that TorchRec's figures are its own, whoever works them out."""

import copy
import random
from dataclasses import replace

import pytest

import optplan
from optplan import examples
from optplan.models.costs.hardware_model import HardwareModel
from optplan.models.costs.pricing import price

torchrec = pytest.importorskip("torchrec")

import torch  # noqa: E402
from fbgemm_gpu.split_embedding_configs import EmbOptimType  # noqa: E402
from torchrec.distributed import fbgemm_qcomm_codec as codecs  # noqa: E402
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
from optplan.torchrec.costs.estimates import estimate  # noqa: E402
from tests.optplan.torchrec.small_models import GIB, META, QUICK, SHAPES, bags, shardings, traffic  # noqa: E402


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

    assert made.last_plan.costs is None
    assert made.last_plan.critical_path_ms == pytest.approx(_calculate_critical_path(made._best_plan).total(), rel=1e-6)


class OwnEstimator(EmbeddingPerfEstimator):
    pass


def with_own_estimator():
    topology = Topology(4, "cuda")
    estimators = [OwnEstimator(topology), EmbeddingStorageEstimator(topology)]
    return {"enumerator": EmbeddingEnumerator(topology, 512, traffic(), estimators)}


def planned(fused_params=None, wire=None, topology=None, **options):
    config = wire and codecs.QCommsConfig(*(codecs.CommType[name] for name in wire))
    registry = config and codecs.get_qcomm_codecs_registry(config, device=torch.device("cuda"))
    made = OptimalShardingPlanner(topology or Topology(4, "cuda"), 512, **{"constraints": traffic()} | QUICK | options)
    made.plan(bags(), [EmbeddingBagCollectionSharder(fused_params, registry)])
    return made


ONLY_TORCHREC_TIMES = {
    "compute multipliers": {"topology": Topology(4, "cuda", bwd_compute_multiplier=5)},
    "mtia device": {"topology": Topology(4, "mtia")},
    "mixed widths": {"wire": ("FP16", "FP32")},
    "8 bits": {"wire": ("FP8", "FP8")},
    "own estimates": with_own_estimator(),
}
HARDWARE_TIMES = [
    {"fused_params": {"prefetch_pipeline": True}},
    {"fused_params": {"optimizer": EmbOptimType.LAMB}},
    {"wire": ("FP16", "BF16")},
    {"constraints": traffic(output_dtype=torchrec.DataType.FP16)},
    {"constraints": traffic(compute_kernels=["key_value"])},
    {"enumerator": EmbeddingEnumerator(Topology(4, "cuda"), 512, traffic())},
]


@pytest.mark.parametrize("cause", ONLY_TORCHREC_TIMES)
def test_what_only_torchrec_can_time_gets_its_times_unless_a_model_is_named(cause):
    made = planned(**ONLY_TORCHREC_TIMES[cause])
    with pytest.warns(UserWarning, match=f"the hardware model's, which leaves out .*{cause}"):
        named = planned(**ONLY_TORCHREC_TIMES[cause], cost_model="hardware")

    assert (made.last_plan.cost_model, named.last_plan.cost_model) == ("torchrec", "hardware")
    assert made.last_plan.critical_path_ms == pytest.approx(_calculate_critical_path(made._best_plan).total(), rel=1e-6)


@pytest.mark.parametrize("change", HARDWARE_TIMES)
def test_all_else_gets_the_hardware_models_times(change):
    plan = planned(**change).last_plan

    job = plan.job.but(perf_model=optplan.CriticalPath())
    assert plan.critical_path_ms == pytest.approx(price(HardwareModel(job), plan.placements).critical_path_ms)


def test_quantised_collectives_halve_the_outputs_that_are_sent():
    whole = {"constraints": traffic(sharding_types=["table_wise"]), "topology": Topology(4, "cuda", local_world_size=1)}

    plain, narrow = (planned(wire=wire, **whole).last_plan for wire in (None, ("BF16", "BF16")))

    outputs = sum(dim for _, dim in SHAPES.values()) * 512 * 3 * 2  # to three other ranks, and their gradients back
    assert narrow.job.wire == "bf16"
    assert sum(plain.network_bytes) - sum(narrow.network_bytes) == pytest.approx(2 * outputs, abs=8)
    assert narrow.critical_path_ms < plain.critical_path_ms


@pytest.mark.parametrize("change", [{}, *ONLY_TORCHREC_TIMES.values(), *HARDWARE_TIMES])
def test_every_plan_is_explained_and_a_saved_one_says_what_it_lacks(change, tmp_path):
    plan = planned(**change).last_plan
    plan.save(tmp_path / "plan.json")

    live, saved = plan.explain("b"), optplan.Plan.load(tmp_path / "plan.json").explain("b")

    assert live.current.critical_path_ms == pytest.approx(plan.critical_path_ms)
    assert live.alternatives and saved.alternatives and live.current.fits and saved.current.fits
    assert not live.caveat
    assert ("not saved with it" in " ".join(str(saved).split())) == (plan.costs is not None)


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
