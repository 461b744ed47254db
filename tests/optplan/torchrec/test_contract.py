"""The rest of `EmbeddingShardingPlanner`'s contract: its hash, its `PlanLoader`, its errors, and whatever it plans."""

import runpy
from types import SimpleNamespace

import pytest

import optplan
from optplan import Infeasible, InvalidInput

torchrec = pytest.importorskip("torchrec")

import torch  # noqa: E402
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder  # noqa: E402
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology  # noqa: E402
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation  # noqa: E402
from torchrec.distributed.planner.types import PlanLoader, PlannerError, PlannerErrorType  # noqa: E402

from optplan.torchrec import OptimalShardingPlanner, versions  # noqa: E402
from tests.optplan.torchrec.small_models import GIB, QUICK, bags, shardings, traffic  # noqa: E402

SHARDERS = [EmbeddingBagCollectionSharder()]
JOB = {"topology": Topology(4, "cuda", local_world_size=2), "batch_size": 512, "constraints": traffic()}


class Loader(PlanLoader):
    def __init__(self, options, context_hash):
        self.options, self.context_hash = options, context_hash

    def load(self):
        return self.options and {option.storage_hash(): option for option in self.options}

    def plan_context_hash(self):
        return self.context_hash

    def get_plan_id(self):
        return "kept"


def test_the_context_hash_is_torchrecs_even_after_the_model_is_sharded_in_place():
    model = torch.nn.ModuleDict({"x": bags(), "y": torch.nn.Sequential(bags({"e": (10, 8)}), bags({"f": (10, 8)}))})
    job = JOB | {"constraints": traffic("abcdef")}
    theirs, ours = EmbeddingShardingPlanner(**job), OptimalShardingPlanner(**job, **QUICK)
    theirs.plan(model, SHARDERS)
    ours.plan(model, SHARDERS)

    model["x"] = model["y"][0] = torch.nn.Identity()

    assert ours.hash_planner_context_inputs_str() == theirs.hash_planner_context_inputs_str()
    assert ours.hash_planner_context_inputs() == theirs.hash_planner_context_inputs()


@pytest.mark.parametrize("has_a_plan", [True, False])
def test_a_loader_with_another_jobs_hash_is_refused(has_a_plan):
    other = EmbeddingShardingPlanner(**JOB | {"batch_size": 64})
    other.plan(bags(), SHARDERS)
    loader = Loader(other._best_plan if has_a_plan else None, other.hash_planner_context_inputs_str())

    with pytest.raises(PlannerError) as caught:
        OptimalShardingPlanner(**JOB, plan_loader=loader, **QUICK).plan(bags(), SHARDERS)

    assert caught.value.error_type is PlannerErrorType.PLANNER_INPUT_CONTEXT_MISMATCH


@pytest.mark.parametrize("by_us", [True, False])
def test_a_loader_brings_back_either_planners_plan(by_us):
    job = JOB | {"constraints": traffic(sharding_types=["column_wise"])}
    first = OptimalShardingPlanner(**job, cost_model="torchrec", **QUICK) if by_us else EmbeddingShardingPlanner(**job)
    plan = first.plan(bags(), SHARDERS)
    again = OptimalShardingPlanner(**job, plan_loader=Loader(first._best_plan, first.hash_planner_context_inputs_str()))

    assert again.plan(bags(), SHARDERS) == plan
    assert again.last_plan == again.from_sharding_plan(plan, bags())
    assert (len(shardings(plan)["a"].ranks) > 2) == by_us  # narrower than TorchRec's enumerator lists


def test_an_empty_loader_leaves_the_plan_to_the_solver():
    planner = OptimalShardingPlanner(**JOB, plan_loader=Loader(None, None), **QUICK)

    assert planner.plan(bags()) == OptimalShardingPlanner(**JOB, **QUICK).plan(bags())


def test_the_hints_of_an_error_are_things_that_a_torchrec_job_can_change():
    topology = Topology(2, "cuda", 2 * GIB, ddr_cap=GIB // 8)
    whole, model = traffic("a", sharding_types=["table_wise"], compute_kernels=["fused"]), bags({"a": (2**22, 128)})

    with pytest.raises(Infeasible) as caught:
        OptimalShardingPlanner(
            topology, 512, constraints=whole, storage_reservation=FixedPercentageStorageReservation(0.25), **QUICK
        ).plan(model)
    with pytest.raises(Infeasible) as unconstrained:
        OptimalShardingPlanner(Topology(2, "cpu", ddr_cap=GIB // 2), 512, constraints=traffic("a"), **QUICK).plan(model)

    assert caught.value.error_type is PlannerErrorType.STRICT_CONSTRAINTS
    assert "hbm_cap or ddr_cap" in str(caught.value) and "storage_reservation's 512" in str(caught.value)
    assert "loosen the constraints' sharding_types or compute_kernels," in str(caught.value)
    assert unconstrained.value.error_type is PlannerErrorType.INSUFFICIENT_STORAGE
    assert not any(word in str(unconstrained.value) for word in ("constraint", "ssd", "hbm", "reserved_fraction"))


@pytest.mark.parametrize(
    ("shape", "arguments", "is_described"),
    [
        ((1000, 4096), {"constraints": traffic("a", sharding_types=["table_wise"])}, True),
        ((10, 2**17), {"constraints": traffic("a", sharding_types=["table_wise"]), "batch_size": 1}, False),
        (
            (1000, 64),
            {
                "topology": Topology(6, "cuda", local_world_size=4),
                "constraints": traffic("a", sharding_types=["table_wise"]),
            },
            False,
        ),
        (
            (2**23, 32),
            {"topology": Topology(1, "cuda", int(2.1 * GIB)), "constraints": traffic("a", compute_kernels=["fused"])},
            True,
        ),
    ],
    ids=["wider than a TBE", "past our limits", "hosts of two sizes", "state that fits only in the reserve"],
)
def test_what_only_torchrec_can_plan_gets_its_plan(shape, arguments, is_described):
    from fbgemm_gpu.split_embedding_configs import EmbOptimType

    model, sharders = bags({"a": shape}), [EmbeddingBagCollectionSharder({"optimizer": EmbOptimType.EXACT_ADAGRAD})]
    planner = OptimalShardingPlanner(**JOB | arguments, **QUICK)

    with pytest.warns(UserWarning, match="returns TorchRec's own, and claims no gap"):
        plan = planner.plan(model, sharders)

    assert plan == EmbeddingShardingPlanner(**JOB | arguments).plan(model, sharders)
    assert (planner.last_plan is not None) == is_described
    if is_described:
        assert planner.last_plan.lower_bound_ms == 0
        assert planner.last_plan.explain("a").current.placement == planner.last_plan["a"]


@pytest.mark.parametrize(
    "mistake", [{"cost_model": "hardwear"}, {"profile": "missing.json"}, {"dense_ms": -1}, {"replicas": 3}]
)
def test_a_mistake_in_our_own_arguments_is_an_error_and_no_reason_for_torchrecs_plan(mistake):
    with pytest.raises(InvalidInput):
        OptimalShardingPlanner(**JOB, **mistake, **QUICK).plan(bags())


def test_it_takes_our_topology():
    topology = optplan.Topology.preset("h100", 16, reserved_fraction=0.3)
    plain = OptimalShardingPlanner(topology, 512, constraints=traffic(), **QUICK)
    reserving = OptimalShardingPlanner(
        topology, 512, constraints=traffic(), storage_reservation=FixedPercentageStorageReservation(0.5), **QUICK
    )

    plain.plan(bags())
    reserving.plan(bags())

    assert plain.last_plan.job.topology == topology
    assert reserving.last_plan.job.topology == optplan.Topology.preset(
        "h100", 16, hbm=topology.hbm // 2, reserved_fraction=0
    )


def test_a_torchrec_that_is_too_old_is_named(monkeypatch):
    monkeypatch.setattr("importlib.metadata.distributions", lambda name: [SimpleNamespace(version="1.6.1+cu126")])

    with pytest.raises(ImportError, match=r"needs TorchRec 1\.7 or later, and this is 1\.6\.1"):
        runpy.run_path(versions.__file__)
