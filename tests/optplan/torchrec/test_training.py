"""Real TorchRec models train on two processes with only the planner swapped."""

import os

import pytest

from optplan import Infeasible, OptplanError

torchrec = pytest.importorskip("torchrec")

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from torch import nn  # noqa: E402
from torchrec.distributed import fbgemm_qcomm_codec as codecs  # noqa: E402
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder  # noqa: E402
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology  # noqa: E402
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator  # noqa: E402
from torchrec.distributed.planner.types import PlannerError  # noqa: E402
from torchrec.distributed.sharding_plan import get_default_sharders  # noqa: E402
from torchrec.models.dlrm import DLRM  # noqa: E402
from torchrec.modules import mc_modules  # noqa: E402
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingCollection  # noqa: E402

from optplan.runtime.launch import LocalRanks  # noqa: E402
from optplan.torchrec import OptimalShardingPlanner  # noqa: E402
from tests.optplan.torchrec.training import (  # noqa: E402
    LEARNING_RATE,
    largest_difference,
    random_features,
    shard_like,
    train,
)

BATCH_SIZE = 64
ROWS = {"big": 4000, "busy": 2000, "plain": 1000, "tiny": 4}
POOLING_FACTORS = {"big": 3.0, "busy": 200.0, "plain": 2.0, "tiny": 2.0}
QUICK = {"solver": "greedy", "work_limit": 0.05}


@pytest.fixture(scope="module")
def ranks():
    with LocalRanks(2) as pool:
        yield pool


def bags(device, prefix="", dim=128):
    configs = [
        torchrec.EmbeddingBagConfig(rows, dim, name, feature_names=[prefix + name]) for name, rows in ROWS.items()
    ]
    return torchrec.EmbeddingBagCollection(configs, device=torch.device(device))


def constraints(**shared):
    return {name: ParameterConstraints(pooling_factors=[factor], **shared) for name, factor in POOLING_FACTORS.items()}


class Dlrm:
    """The base case. The others each change one thing."""

    features = ROWS

    def model(self, device):
        return DLRM(bags(device), dense_in_features=4, dense_arch_layer_sizes=[8, 128], over_arch_layer_sizes=[8, 1])

    def loss(self, model, features):
        dense = features.lengths().view(len(ROWS), -1).T.float()
        return nn.functional.binary_cross_entropy_with_logits(model(dense, features)[:, 0], dense[:, 0] % 2)

    def sharders(self):
        return get_default_sharders()

    def planner_arguments(self):
        return {"batch_size": BATCH_SIZE, "constraints": constraints()}


class NeverOnePiece(EmbeddingEnumerator):
    def enumerate(self, module, sharders):
        return [option for option in super().enumerate(module, sharders) if option.num_shards > 1]


class CustomEnumerator(Dlrm):
    def planner_arguments(self):
        inside = constraints(min_partition=32, sharding_types=["table_wise", "column_wise"])
        return {"batch_size": BATCH_SIZE, "enumerator": NeverOnePiece(Topology(2, "cpu"), BATCH_SIZE, inside)}


class QuantisedCollectives(Dlrm):
    def sharders(self):
        config = codecs.QCommsConfig(forward_precision=codecs.CommType.FP16, backward_precision=codecs.CommType.BF16)
        registry = codecs.get_qcomm_codecs_registry(config, device=torch.device("cpu"))
        return [EmbeddingBagCollectionSharder(qcomm_codecs_registry=registry)]


class TwoCollections(nn.Module):
    def __init__(self, first, second):
        super().__init__()
        self.first, self.second, self.scale = first, second, nn.Parameter(torch.ones(1))

    def forward(self, features):
        first, second = self.first(features), self.second(features)
        vectors = [first[name] for name in ROWS]
        if isinstance(second, tuple):
            vectors.append(second[0]["hashed"].values())
        else:
            vectors += [second[f"other_{name}"] for name in ROWS]
        return self.scale * sum((each + index).sin().mean() for index, each in enumerate(vectors))


class RepeatedName(Dlrm):
    features = ROWS | {f"other_{name}": rows for name, rows in ROWS.items()}

    def model(self, device):
        return TwoCollections(bags(device), bags(device, "other_", dim=64))

    def loss(self, model, features):
        return model(features)[0]


class ManagedCollision(RepeatedName):
    features = ROWS | {"hashed": 300}

    def model(self, device):
        configs = [torchrec.EmbeddingConfig(100, 16, "hashed", feature_names=["hashed"])]
        remapper = mc_modules.MCHManagedCollisionModule(
            100,
            torch.device(device),
            mc_modules.LFU_EvictionPolicy(),
            eviction_interval=1,
            input_hash_size=300,
            buckets=2,
        )
        collisions = mc_modules.ManagedCollisionCollection({"hashed": remapper}, configs)
        tables = torchrec.EmbeddingCollection(configs, torch.device(device))
        return TwoCollections(bags(device), ManagedCollisionEmbeddingCollection(tables, collisions))

    def planner_arguments(self):
        hashed = ParameterConstraints(compute_kernels=["fused"], pooling_factors=[2.0])  # or the stock planner fails
        return {"batch_size": BATCH_SIZE, "constraints": constraints() | {"hashed": hashed}}


def batches_of(case):
    return [[random_features(case.features, BATCH_SIZE, seed=10 * step + rank) for rank in (0, 1)] for step in range(3)]


def unsharded(case):
    torch.manual_seed(0)
    return case.model("cpu")


def sharded_run(case, planner_class, **options):
    os.environ["LOCAL_WORLD_SIZE"] = "2"
    model, sharders = case.model("meta"), case.sharders()
    for name, weight in model.named_parameters():
        if "embedding" in name:
            torchrec.optim.apply_optimizer_in_backward(torch.optim.SGD, [weight], {"lr": LEARNING_RATE})
    planner = planner_class(**case.planner_arguments(), **options)
    plan = planner.collective_plan(model, sharders, dist.group.WORLD)
    sharded = shard_like(model, plan, sharders, dict(unsharded(case).named_parameters()))
    torch.manual_seed(1)  # a managed-collision module starts evicted rows afresh
    return train(sharded, batches_of(case), case.loss), planner


def against_unsharded(case):
    ours, planner = sharded_run(case, OptimalShardingPlanner, cost_model="torchrec", **QUICK)
    expected, before = train(unsharded(case), batches_of(case), case.loss), unsharded(case).state_dict()
    change = largest_difference({name: ours[name] for name in before}, before)
    return largest_difference(ours, expected), change, planner.last_plan


def against_stock(case):
    ours, planner = sharded_run(case, OptimalShardingPlanner, cost_model="torchrec", **QUICK)
    return largest_difference(ours, sharded_run(case, EmbeddingShardingPlanner)[0]), planner.last_plan


def test_dlrm_trains_as_the_unsharded_model_does(ranks):
    (error, change, plan), (other_error, _, other_plan) = ranks.run(against_unsharded, Dlrm(), timeout=120)

    assert max(error, other_error) < 1e-5 < 1e-3 < change
    assert plan == other_plan
    assert [shard.size for shard in plan["busy"].shards] == [(2000, 64)] * 2  # a split that TorchRec does not try


@pytest.mark.parametrize(
    ("case", "tolerance", "table", "shards"),
    [
        (CustomEnumerator, 1e-5, "plain", 4),
        (ManagedCollision, 1e-5, "hashed", 2),
        (QuantisedCollectives, 1e-3, "busy", 2),
        (RepeatedName, 1e-5, "second.busy", 1),
    ],
)
def test_a_model_trains_as_it_does_with_the_stock_planner(ranks, case, tolerance, table, shards):
    for error, plan in ranks.run(against_stock, case(), timeout=120):
        assert error < tolerance
        assert len(plan[table].shards) == shards


class Unpicklable(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


def test_a_managed_collision_module_is_planned_for_a_cpu_without_constraints():
    planner = OptimalShardingPlanner(Topology(2, "cpu"), **Dlrm().planner_arguments(), **QUICK)

    with pytest.warns(UserWarning, match="'hashed', have no pooling factors"):
        hashed = planner.plan(ManagedCollision().model("meta")).plan["second"]["hashed"]

    assert (hashed.sharding_type, hashed.compute_kernel) == ("row_wise", "fused")


def planning_error(broken_callback):
    def callback(_):
        raise Unpicklable("bad", "callback")

    options = {"callbacks": [callback]} if broken_callback else {"topology": Topology(2, "cpu", ddr_cap=600_000)}
    try:
        OptimalShardingPlanner(**Dlrm().planner_arguments(), **QUICK, **options).collective_plan(bags("meta"))
    except Exception as error:
        return type(error), str(error)


def test_every_rank_gets_the_error_of_rank_0(ranks):
    first, second = ranks.run(planning_error, False, timeout=60)

    assert first == second
    assert issubclass(first[0], Infeasible) and issubclass(first[0], PlannerError)


def test_an_error_that_cannot_be_sent_still_reaches_every_rank(ranks):
    assert ranks.run(planning_error, True, timeout=60) == [
        (Unpicklable, "bad callback"),
        (OptplanError, "planning failed on rank 0: Unpicklable: bad callback"),
    ]
