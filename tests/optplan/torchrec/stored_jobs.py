"""The jobs in `fixtures/store_v1.db`. Version 0.1 wrote it, by running this file with the store's path."""

import sys

import torch
import torchrec
from torchrec.distributed import fbgemm_qcomm_codec as codecs
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import ParameterConstraints, Topology
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.quant_embeddingbag import QuantEmbeddingBagCollectionSharder
from torchrec.quant import EmbeddingBagCollection as QuantBags

from optplan.models.profile import MissCurve, Profile, TableProfile
from optplan.torchrec import OptimalShardingPlanner

TOPOLOGY = Topology(4, "cuda", local_world_size=2)
SHAPES = {"a": (2_000_000, 256), "b": (500_000, 256), "c": (40_000, 256)}
KNOWN = {
    name: ParameterConstraints(pooling_factors=[factor]) for name, factor in zip(SHAPES, (90.0, 9.0, 2.0), strict=True)
}
META = torch.device("meta")


def bags():
    return torchrec.EmbeddingBagCollection(
        [torchrec.EmbeddingBagConfig(*s, n, feature_names=[n]) for n, s in SHAPES.items()], device=META
    )


def sequences():
    return torchrec.EmbeddingCollection(
        [torchrec.EmbeddingConfig(*s, n, feature_names=[n]) for n, s in SHAPES.items()], META
    )


def quantised():
    return QuantBags(
        [torchrec.EmbeddingBagConfig(1000, 128, n, torchrec.DataType.INT8, [n]) for n in SHAPES], False, META
    )


def sending(precision):
    registry = codecs.get_qcomm_codecs_registry(codecs.QCommsConfig(precision, precision))
    return EmbeddingBagCollectionSharder(qcomm_codecs_registry=registry)


PLAIN = EmbeddingBagCollectionSharder()
JOBS = {
    "plain": (bags, PLAIN, {}),
    "16 bits": (bags, sending(codecs.CommType.BF16), {}),
    "8 bits": (bags, sending(codecs.CommType.FP8), {}),
    "prefetch pipeline": (bags, EmbeddingBagCollectionSharder({"prefetch_pipeline": True}), {"batch_size": 64}),
    "own enumerator": (bags, PLAIN, {"enumerator": EmbeddingEnumerator(TOPOLOGY, 128, KNOWN)}),
    "no pooling factors": (bags, PLAIN, {"constraints": None}),
    "profile": (
        bags,
        PLAIN,
        {"profile": Profile([TableProfile("a", 2_000_000, miss_curves=[MissCurve([0, 99], [1, 0.1])])])},
    ),
    "index dedup": (sequences, EmbeddingCollectionSharder(use_index_dedup=True), {}),
    "too wide": (quantised, QuantEmbeddingBagCollectionSharder(), {}),
}


def planned(name, store, **options):
    model, sharder, arguments = JOBS[name]
    planner = OptimalShardingPlanner(
        TOPOLOGY, **{"batch_size": 512, "constraints": KNOWN} | arguments | options, store=store
    )
    planner.plan(model(), [sharder])
    return planner.last_plan


if __name__ == "__main__":
    for name in JOBS:
        print(name, planned(name, sys.argv[1]).placements)
