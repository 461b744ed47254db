"""A model that comes from `DistributedModelParallel` keeps the order of its `KeyedTensor`s' keys."""

import os
import random

import pytest

pytest.importorskip("torchrec")

import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, PoolingType
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.types import ShardingPlan
from torchrec.optim import apply_optimizer_in_backward

from optplan import optimize
from optplan.torchrec import shard
from tests.optplan.torchrec.sharded.models import QUICK, first_rows, here, whole_weights

NAMES = "abcdefg"
FEATURES = [*NAMES, "a2"]


def model_of(seed):
    """Tables that differ in pooling or rate do not share a TBE under TorchRec, which decides their order too."""
    draw = random.Random(seed)
    configs = [
        EmbeddingBagConfig(10, 8, name, feature_names=[name], pooling=draw.choice([PoolingType.SUM, PoolingType.MEAN]))
        for name in NAMES
    ]
    configs[0].feature_names.append("a2")
    bags = EmbeddingBagCollection(configs, device=torch.device("meta"))
    for weight in bags.parameters():
        apply_optimizer_in_backward(torch.optim.SGD, [weight], {"lr": draw.choice([0.1, 0.5])})
    return nn.Sequential(bags)


def under_torchrec(seed):
    os.environ["LOCAL_WORLD_SIZE"] = "2"
    draw, model, fused = random.Random(seed), model_of(seed), {"compute_kernel": "fused"}
    choices = [sharding_plan.table_wise(rank=rank, **fused) for rank in (0, 1, 0, 1)]
    choices += [sharding_plan.column_wise([1, 0], **fused), sharding_plan.row_wise(**fused)]
    shardings = {name: draw.choice(choices) for name in NAMES}
    plan = sharding_plan.construct_module_sharding_plan(
        model[0], shardings, local_size=2, world_size=2, device_type="cpu"
    )
    return DistributedModelParallel(model, plan=ShardingPlan({"0": plan}))


def keeps_the_order(seeds):
    features = first_rows(FEATURES)
    for seed in seeds:
        theirs = under_torchrec(seed)
        expected = theirs(features).wait().keys()
        ours = shard(model_of(seed), here(), previous=theirs.plan, keep_layout=bool(seed % 2), **QUICK)

        weights = {name: weight[:1] for name, weight in zip(NAMES, whole_weights(ours).values(), strict=True)}
        assert ours(features).keys() == expected
        torch.testing.assert_close(ours(features).values(), torch.cat([weights[key[0]] for key in expected], 1))

    ours.sharded_tables.reshard(optimize(here(), ours.sharded_tables.plan.job.tables, optimizer="sgd", **QUICK))
    for restarted in (
        shard(model_of(seed), ours.sharded_tables.plan, batch_size=3),
        shard(model_of(seed), here(), previous=ours.sharded_tables.plan, **QUICK),
    ):
        assert restarted(features).keys() == ours(features).keys() == expected
    by_name = shard(model_of(seed), here(), previous=theirs.plan, keep_layout=True, features_by_name=True, **QUICK)
    assert by_name(features).keys() == ["a", "a2", *NAMES[1:]] != expected


def test_previous_keeps_torchrecs_order_through_restarts_unless_features_are_read_by_name(on_ranks):
    on_ranks(2, keeps_the_order, range(1, 4))
