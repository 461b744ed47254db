"""A job that does not give its traffic is no slower than under TorchRec's planner, and a restart gets the same plan."""

import random
import time
import warnings
from dataclasses import replace

import pytest

import optplan
from optplan import PlanStore, examples

torchrec = pytest.importorskip("torchrec")

from fbgemm_gpu.split_embedding_configs import EmbOptimType  # noqa: E402
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder  # noqa: E402
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology  # noqa: E402
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator  # noqa: E402
from torchrec.distributed.planner.proposers import UniformProposer  # noqa: E402

from optplan.torchrec import DefaultTrafficWarning, JobModel, OptimalShardingPlanner  # noqa: E402
from tests.optplan.torchrec.small_models import GIB, QUICK, SHAPES, bags, shardings, traffic  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::optplan.torchrec.DefaultTrafficWarning")
SHARDERS = [EmbeddingBagCollectionSharder()]
TOPOLOGY = Topology(4, "cuda", local_world_size=2)


def dlrm(ranks):
    model = JobModel(replace(examples.load("mlperf-dlrm"), topology=optplan.Topology.preset("a100-40", ranks)))
    return model, model.planner_arguments()


def worst_ratio(model, truth, known, search=QUICK):
    """Our critical path over that of TorchRec's plan with the true traffic, by the worse of two models."""
    told = truth | {"constraints": known}
    planner = OptimalShardingPlanner(**told, **search)
    plans = planner.plan(model, SHARDERS), EmbeddingShardingPlanner(**told).plan(model, SHARDERS)
    assert planner.last_plan.lower_bound_ms == 0
    ratios = []
    for cost_model in ("hardware", "torchrec"):
        judge = OptimalShardingPlanner(**truth, cost_model=cost_model)
        ours, theirs = (judge.from_sharding_plan(plan, model).critical_path_ms for plan in plans)
        ratios.append(ours / theirs)
    return max(ratios)


@pytest.mark.parametrize("ranks", [16, 64])
def test_mlperf_dlrm_without_pooling_factors_is_no_slower(ranks):
    assert worst_ratio(*dlrm(ranks), known=None) <= 1.05


def test_a_job_that_gives_only_its_multi_hot_tables_still_gains():
    model, truth = dlrm(8)
    multi_hot = {name: given for name, given in truth["constraints"].items() if given.pooling_factors != [1]}

    assert worst_ratio(model, truth, multi_hot) <= 1.05
    assert worst_ratio(model, truth, multi_hot, search={"work_limit": 1}) < 0.95


def test_a_job_that_hides_its_busiest_tables_is_no_slower():
    model, truth = dlrm(8)
    one_hot = {name: given for name, given in truth["constraints"].items() if given.pooling_factors == [1]}

    assert worst_ratio(model, truth, one_hot) <= 1.05


@pytest.mark.parametrize("seed", range(6))
def test_the_pruned_search_ends_in_torchrecs_plan(seed):
    rng = random.Random(seed)
    shapes = {f"t{n}": (int(10 ** rng.uniform(1, 7)), rng.choice([16, 128, 512])) for n in range([2, 7][seed > 0])}
    share = sum(rows * dim * 4 for rows, dim in shapes.values()) / 4
    topology = Topology(
        4, "cuda", int(share * rng.choice([0.6, 1.4, 9])) + GIB // 8, local_world_size=rng.choice([2, 4])
    )

    ours = OptimalShardingPlanner(topology, 512).plan(bags(shapes), SHARDERS)

    assert ours == EmbeddingShardingPlanner(topology, 512).plan(bags(shapes), SHARDERS)


def test_torchrecs_search_is_bounded_by_work_and_says_so(monkeypatch):
    monkeypatch.setattr("optplan.torchrec.fallback.proposer._WORK_PER_SHARD", 1.0)
    planner = OptimalShardingPlanner(TOPOLOGY, 512)

    with pytest.warns(DefaultTrafficWarning, match="best within the work_limit"):
        planner.plan(bags({f"t{n}": (1000 + n, 128) for n in range(12)}))

    assert planner.last_plan.report.termination == "work_limit"


def test_torchrecs_plan_is_that_of_the_users_proposer():
    model = bags(dict.fromkeys("abcde", (10**6, 128)) | {"f": (4, 128)})
    theirs = EmbeddingShardingPlanner(TOPOLOGY, 512, proposer=UniformProposer()).plan(model, SHARDERS)
    with pytest.warns(UserWarning, match="proposer is ignored, unless"):
        planner = OptimalShardingPlanner(TOPOLOGY, 512, proposer=UniformProposer())

    assert planner.plan(model, SHARDERS) == theirs != OptimalShardingPlanner(TOPOLOGY, 512).plan(model, SHARDERS)


def test_torchrecs_plan_does_not_depend_on_the_order_of_a_set(monkeypatch):
    tied = {name: ParameterConstraints(["table_wise", "column_wise", "table_column_wise"]) for name in SHAPES}
    first, listed = (
        OptimalShardingPlanner(TOPOLOGY, 512, constraints=tied).plan(bags()),
        EmbeddingEnumerator._filter_sharding_types,
    )
    monkeypatch.setattr(EmbeddingEnumerator, "_filter_sharding_types", lambda *given: listed(*given)[::-1])

    assert OptimalShardingPlanner(TOPOLOGY, 512, constraints=tied).plan(bags()) == first


def test_torchrecs_plan_is_not_taken_if_it_gives_wrong_numbers():
    model = bags(pooling=torchrec.PoolingType.MEAN)
    theirs = {
        each.sharding_type
        for each in shardings(EmbeddingShardingPlanner(Topology(4, "cuda", GIB), 512).plan(model, SHARDERS)).values()
    }

    with pytest.warns(DefaultTrafficWarning, match="among those that it runs correctly"):
        ours = shardings(OptimalShardingPlanner(Topology(4, "cuda", GIB), 512).plan(model))

    assert theirs & {"row_wise", "table_row_wise"} and theirs - {"row_wise", "table_row_wise"}
    assert not {each.sharding_type for each in ours.values()} & {"row_wise", "table_row_wise"}


def test_torchrecs_plan_is_taken_only_if_the_ranks_can_hold_what_it_leaves_uncounted():
    model, sharders = bags({"a": (2**21, 128)}), [EmbeddingBagCollectionSharder({"optimizer": EmbOptimType.ADAM})]

    kernels = [
        shardings(OptimalShardingPlanner(Topology(1, "cuda", int(gib * GIB)), 512, **QUICK).plan(model, sharders))[
            "a"
        ].compute_kernel
        for gib in (3.1, 2.9)
    ]

    assert kernels[0] == "fused" != kernels[1]


def test_the_warning_shows_how_to_measure_and_how_to_say_one_hot():
    lines = (
        r"\n +profile = .*profile_batches\(model, .*\n +planner = OptimalShardingPlanner\(\.\.\., profile=profile\)\n"
    )
    message = rf"No batch_size.* 3 of 4 tables.*no gap is claimed.*{lines}.*pooling_factors=\[1.0\]"
    with pytest.warns(DefaultTrafficWarning, match=message) as caught:
        OptimalShardingPlanner(TOPOLOGY, constraints=traffic("a"), **QUICK).plan(bags())

    assert [each.filename for each in caught if each.category is DefaultTrafficWarning] == [__file__]


def test_one_hot_tables_that_say_so_get_our_plan_even_from_a_store_that_has_torchrecs(tmp_path):
    model = JobModel(examples.load("criteo-1tb"))

    def planned(constraints):
        arguments = model.planner_arguments() | {"constraints": constraints, "store": tmp_path / "plans.db"}
        planner = OptimalShardingPlanner(**arguments, **QUICK)
        planner.plan(model)
        return planner.last_plan

    unknown, again = planned(None), planned(None)
    with warnings.catch_warnings():
        warnings.simplefilter("error", DefaultTrafficWarning)
        one_hot = planned(model.planner_arguments()["constraints"])

    assert again == unknown and again.replayed and again.lower_bound_ms == 0
    assert 0 < one_hot.lower_bound_ms <= one_hot.critical_path_ms < unknown.critical_path_ms
    assert len(PlanStore(tmp_path / "plans.db")) == 2


def test_a_previous_plan_is_kept_while_it_suits_the_job():
    previous = OptimalShardingPlanner(TOPOLOGY, 512, constraints=traffic(), **QUICK).plan(bags())
    planner = OptimalShardingPlanner(TOPOLOGY, 512, previous=previous, **QUICK)

    assert planner.plan(bags()) == previous != OptimalShardingPlanner(TOPOLOGY, 512).plan(bags())
    assert "new" in shardings(planner.plan(bags(SHAPES | {"new": (1000, 64)})))
    assert planner.last_plan.lower_bound_ms == 0


def test_a_restart_gets_the_same_plan_on_a_machine_a_thousand_times_slower(monkeypatch):
    rng = random.Random(0)
    model = bags({f"t{n}": (rng.randint(10, 10**6), rng.choice([32, 128])) for n in range(200)})
    constraints = {f"t{n}": ParameterConstraints(pooling_factors=[rng.uniform(1, 50)]) for n in range(200)}

    def planned():
        planner = OptimalShardingPlanner(
            Topology(16, "cuda", local_world_size=8), 2048, constraints=constraints, timeout_seconds=0.3
        )
        return planner.plan(model), planner.last_plan.report.termination

    first, clock = planned(), time.perf_counter
    monkeypatch.setattr(time, "perf_counter", lambda: 1000 * clock())

    assert planned() == first
    assert first[1] == "work_limit"
