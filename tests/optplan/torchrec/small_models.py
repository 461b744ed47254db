"""Small TorchRec models for the planner's tests."""

import torch
import torchrec
from torchrec.distributed.planner import ParameterConstraints
from torchrec.distributed.planner.shard_estimators import EmbeddingOffloadStats

GIB = 2**30
META = torch.device("meta")
QUICK = {"solver": "greedy", "work_limit": 0.05}
SHAPES = {"a": (2_000_000, 256), "b": (500_000, 128), "c": (40_000, 64), "d": (10, 16)}


def bags(shapes=SHAPES, **config):
    configs = [
        torchrec.EmbeddingBagConfig(*shape, name, feature_names=[name], **config) for name, shape in shapes.items()
    ]
    return torchrec.EmbeddingBagCollection(configs, device=META)


def traffic(names=SHAPES, **fields):
    return {name: ParameterConstraints(pooling_factors=[20.0], **fields) for name in names}


def statistics(rows, distinct_ids, decay=10.0):
    """A cache with the part `f` of the rows misses about `exp(-decay * f)` of a step's distinct ids."""
    hits = torch.exp(-decay * torch.linspace(0, 1, 200))
    return EmbeddingOffloadStats(1 / decay, distinct_ids, hits, rows)


def shardings(sharding_plan):
    return {name: sharding for module in sharding_plan.plan.values() for name, sharding in module.items()}
