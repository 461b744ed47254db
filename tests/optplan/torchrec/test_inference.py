"""A quantised model gives the same outputs under the drop-in's plan, and under any of our own that is exported."""

import copy

import pytest

import optplan
from optplan import InvalidInput, Placement, Plan, ShardingType, Table
from optplan.models.sharding.splits import make_shards

torchrec = pytest.importorskip("torchrec")

import torch  # noqa: E402
from torchrec.distributed import global_settings  # noqa: E402
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology  # noqa: E402
from torchrec.distributed.sharding_plan import get_default_sharders  # noqa: E402
from torchrec.inference.modules import DEFAULT_SHARDERS, quantize_inference_model, shard_quant_model  # noqa: E402
from torchrec.quant.embedding_modules import MODULE_ATTR_QUANT_STATE_DICT_SPLIT_SCALE_BIAS  # noqa: E402

from optplan.torchrec import OptimalShardingPlanner, to_sharding_plan  # noqa: E402
from tests.optplan.torchrec.small_models import QUICK, shardings  # noqa: E402
from tests.optplan.torchrec.training import random_features  # noqa: E402

POOLING_FACTORS = {"a": 500.0, "b": 2.0, "c": 1.0}
TORCH_TYPES = {"int8": torch.int8, "int4": torch.quint4x2}
TOPOLOGY = optplan.Topology(2, device="cpu")


@pytest.fixture(autouse=True)
def shards_on_the_cpu(monkeypatch):
    monkeypatch.setattr(global_settings, "PROPOGATE_DEVICE", True)


class Served(torch.nn.Module):
    def __init__(self, pooling, dim):
        super().__init__()
        shape = {"num_embeddings": 100, "embedding_dim": dim}
        if pooling == "none":
            self.tables = torchrec.EmbeddingCollection(
                [torchrec.EmbeddingConfig(**shape, name=n, feature_names=[n]) for n in "abc"]
            )
        else:
            shape["pooling"] = torchrec.PoolingType[pooling.upper()]
            self.tables = torchrec.EmbeddingBagCollection(
                [torchrec.EmbeddingBagConfig(**shape, name=n, feature_names=[n]) for n in "abc"]
            )

    def forward(self, features):
        output = self.tables(features)
        return [output[name].values() if isinstance(output, dict) else output[name] for name in "abc"]


def quantised(dtype, pooling="sum", dim=128, scales_apart=False):
    torch.manual_seed(0)
    model = Served(pooling, dim)
    setattr(model.tables, MODULE_ATTR_QUANT_STATE_DICT_SPLIT_SCALE_BIAS, scales_apart)
    return quantize_inference_model(model, quantization_dtype=TORCH_TYPES[dtype])


def assert_same_outputs(sharding_plan, dtype, pooling="sum", dim=128, scales_apart=False):
    model, features = (
        quantised(dtype, pooling, dim, scales_apart),
        random_features(dict.fromkeys("abc", 100), 5, seed=0),
    )
    expected = model(features)
    sharded, _ = shard_quant_model(model, 2, "cpu", "cpu", sharding_plan=copy.deepcopy(sharding_plan))
    weights = quantised(dtype, pooling, dim, scales_apart=True).state_dict()
    sharded.load_state_dict(
        sharded.state_dict() | {key: value for key, value in weights.items() if ".weight" in key and "tbes" not in key}
    )
    torch.testing.assert_close(sharded(features), expected)


@pytest.mark.parametrize("dtype", TORCH_TYPES)
@pytest.mark.parametrize(
    ("pooling", "dim", "scales_apart"),
    [("sum", 128, False), ("mean", 128, False), ("mean", 256, True), ("none", 256, True)],
)
@pytest.mark.parametrize("cost_model", ["hardware", "torchrec"])
def test_the_drop_ins_plan_gives_the_unsharded_outputs(dtype, pooling, dim, scales_apart, cost_model):
    constraints = {name: ParameterConstraints(pooling_factors=[factor]) for name, factor in POOLING_FACTORS.items()}
    planner = OptimalShardingPlanner(Topology(2, "cpu"), 512, constraints=constraints, cost_model=cost_model, **QUICK)

    plan = planner.plan(quantised(dtype, pooling, dim, scales_apart), DEFAULT_SHARDERS)

    assert planner.last_plan.lower_bound_ms > 0
    assert all(each.sharding_type == "table_wise" for each in shardings(plan).values() if len(each.ranks) == 1)
    assert_same_outputs(plan, dtype, pooling, dim, scales_apart)


def test_torchrecs_plan_is_not_taken_if_its_outputs_are_too_wide():
    narrow = {name: ParameterConstraints(["table_wise", "column_wise"]) for name in "abc"}
    arguments = {"topology": Topology(2, "cpu"), "batch_size": 512, "constraints": narrow}
    theirs = EmbeddingShardingPlanner(**arguments).plan(quantised("int8", dim=240), DEFAULT_SHARDERS)

    with pytest.warns(UserWarning, match="outputs too wide"):
        ours = OptimalShardingPlanner(**arguments).plan(quantised("int8", dim=240), DEFAULT_SHARDERS)

    assert "column_wise" in {each.sharding_type for each in shardings(theirs).values()}
    assert_same_outputs(ours, "int8", dim=240)


def test_tables_stay_whole_under_sharders_that_cannot_split_them():
    constraints = {name: ParameterConstraints(pooling_factors=[factor]) for name, factor in POOLING_FACTORS.items()}
    planner = OptimalShardingPlanner(Topology(2, "cpu"), 512, constraints=constraints, **QUICK)

    plans = [planner.plan(quantised("int8"), sharders) for sharders in (DEFAULT_SHARDERS, get_default_sharders())]

    assert [shardings(plan)["a"].sharding_type for plan in plans] == ["row_wise", "table_wise"]


def tables_of(dtype, pooling="sum"):
    return [
        Table(name, 100, 128, dtype=dtype, pooling=pooling, pooling_factors=n) for name, n in POOLING_FACTORS.items()
    ]


@pytest.mark.parametrize("dtype", TORCH_TYPES)
def test_our_own_inference_plan_exports(dtype):
    plan = optplan.optimize(TOPOLOGY, tables_of(dtype), inference=True, **QUICK)

    assert_same_outputs(to_sharding_plan(plan, quantised(dtype)), dtype)


def plan_of(choices, dtype="int8", pooling="sum", topology=TOPOLOGY):
    tables = tables_of(dtype, pooling)
    placements = [
        Placement(table.name, kind, "quant", make_shards(table, ShardingType(kind), topology, starts))
        for table, (kind, starts) in zip(tables, choices, strict=True)
    ]
    return Plan.from_placements(topology, tables, placements, inference=True)


@pytest.mark.parametrize("dtype", TORCH_TYPES)
@pytest.mark.parametrize(
    "choices",
    [
        [("column_wise", [0, 1]), ("column_wise", [1]), ("row_wise", [0])],
        [("table_column_wise", [0, 0, 1, 1]), ("table_row_wise", [0]), ("grid_shard", [0])],
    ],
)
def test_every_shape_that_inference_has_exports(dtype, choices):
    assert_same_outputs(to_sharding_plan(plan_of(choices, dtype), quantised(dtype)), dtype)


@pytest.mark.parametrize(
    ("first", "pooling", "reason"),
    [
        (("grid_shard", [0, 0]), "sum", "must be table-wise, row-wise or column-wise"),
        (("row_wise", [0]), "mean", "adds up the means"),
        (("column_wise", [0, 1]), "none", "does not split a quantised sequence table"),
    ],
)
def test_the_other_shapes_are_refused(first, pooling, reason):
    plan = plan_of([first, ("table_wise", [0]), ("table_wise", [1])], pooling=pooling)

    with pytest.raises(InvalidInput, match=reason):
        to_sharding_plan(plan, quantised("int8", pooling))
