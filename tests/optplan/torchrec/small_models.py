"""Small TorchRec models for the planner's tests."""

import torch
import torchrec
from torchrec.distributed.planner import ParameterConstraints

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


def shardings(sharding_plan):
    return {name: sharding for module in sharding_plan.plan.values() for name, sharding in module.items()}
