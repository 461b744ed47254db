"""Random small models of every kind of module that TorchRec's planner shards, with their sharders and traffic."""

import random
from dataclasses import replace

import torch
import torchrec
from torch import nn
from torchrec.distributed.embedding_tower_sharding import EmbeddingTowerCollectionSharder, EmbeddingTowerSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder, EmbeddingBagSharder
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.distributed.planner import ParameterConstraints
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.modules import mc_embedding_modules, mc_modules
from torchrec.modules.embedding_tower import EmbeddingTower, EmbeddingTowerCollection
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

ROWS = 48
FBGEMM_LEARNING_RATE = 0.01  # its default


class AnyType(EmbeddingBagCollectionSharder):
    """On a CPU TorchRec's own leaves out the row-wise types, although they run."""

    def sharding_types(self, compute_device_type):
        return super().sharding_types("cuda")


class AnyTypeOfPlainBag(EmbeddingBagSharder):
    def sharding_types(self, compute_device_type):
        return super().sharding_types("cuda")


class Interaction(nn.Module):
    def __init__(self, names):
        super().__init__()
        self.names, self.scale = names, nn.Parameter(torch.ones(1))

    def forward(self, pooled):
        return self.scale * torch.cat([pooled[name] for name in self.names], dim=1)


def bag_configs(rng, names, poolings=("SUM",)):
    return [
        torchrec.EmbeddingBagConfig(
            ROWS,
            rng.choice([16, 128, 256]),
            name,
            feature_names=[name],
            pooling=torchrec.PoolingType[rng.choice(poolings)],
        )
        for name in names
    ]


def sequence_configs(rng, names):
    dim = rng.choice([16, 256])
    return [torchrec.EmbeddingConfig(ROWS, dim, name, feature_names=[name]) for name in names]


def bags(rng, names, device):
    return torchrec.EmbeddingBagCollection(bag_configs(rng, names, ("SUM", "SUM", "MEAN")), device=device)


def weighted_bags(rng, names, device):
    return torchrec.EmbeddingBagCollection(bag_configs(rng, names), is_weighted=True, device=device)


def sequences(rng, names, device):
    return torchrec.EmbeddingCollection(sequence_configs(rng, names), device)


def position_weighted(rng, names, device):
    return FeatureProcessedEmbeddingBagCollection(
        weighted_bags(rng, names, device),
        PositionWeightedModuleCollection(dict.fromkeys(names, 8), torch.device("cpu")),
    )


def fused_bags(rng, names, device):
    return FusedEmbeddingBagCollection(
        bag_configs(rng, names), torch.optim.SGD, {"lr": FBGEMM_LEARNING_RATE}, device=device
    )


def id_maps(configs, device, policy=mc_modules.DistanceLFU_EvictionPolicy):
    return mc_modules.ManagedCollisionCollection(
        {
            config.name: mc_modules.MCHManagedCollisionModule(config.num_embeddings, device, policy(), 1, buckets=4)
            for config in configs
        },
        configs,
    )


def managed_bags(rng, names, device):
    configs = bag_configs(rng, names)
    tables = torchrec.EmbeddingBagCollection(configs, device=device)
    return mc_embedding_modules.ManagedCollisionEmbeddingBagCollection(tables, id_maps(configs, device))


def managed_sequences(rng, names, device):
    configs = sequence_configs(rng, names)
    tables = torchrec.EmbeddingCollection(configs, device)
    return mc_embedding_modules.ManagedCollisionEmbeddingCollection(tables, id_maps(configs, device))


def tower(rng, names, device):
    return EmbeddingTower(torchrec.EmbeddingBagCollection(bag_configs(rng, names), device=device), Interaction(names))


class SequenceInteraction(Interaction):
    def forward(self, sequences):
        return super().forward({name: sequences[name].to_padded_dense(5).sum(dim=1) for name in self.names})


def tower_of_sequences(rng, names, device):
    return EmbeddingTower(sequences(rng, names, device), SequenceInteraction(names))


def towers(rng, names, device):
    return EmbeddingTowerCollection([tower(rng, names[:1], device), tower(rng, names[1:], device)])


def plain_bag(rng, names, device):
    return nn.EmbeddingBag(ROWS, rng.choice([16, 128, 256]), mode="sum", include_last_offset=True, device=device)


KINDS = {
    kind.__name__: kind
    for kind in (
        bags, weighted_bags, sequences, position_weighted, fused_bags, managed_bags,
        managed_sequences, tower, tower_of_sequences, towers, plain_bag,
    )
}  # fmt: skip


class Mixed(nn.Module):
    """A module of each of these kinds, with three tables. The same seed gives the same shapes and traffic."""

    def __init__(self, kinds, seed, device="meta"):
        super().__init__()
        rng = random.Random(seed)
        self.names = {kind: [f"{kind}_{index}" for index in range(3)] for kind in kinds}
        self.parts = nn.ModuleDict({kind: KINDS[kind](rng, self.names[kind], torch.device(device)) for kind in kinds})
        self.scale = nn.Parameter(torch.ones(1))
        self.features = {name: ROWS for names in self.names.values() for name in names}
        self.constraints = {
            name: ParameterConstraints(pooling_factors=[rng.choice([1.0, 3.0, 500.0, 5000.0])])
            for name in [*self.features, "weight"]
        }

    def constraints_for_torchrec(self):
        """Keeps its planner from the plans that it fails on here, or that then crash or give wrong numbers."""
        limits = {"weight": {"sharding_types": ["column_wise"], "min_partition": 256}}
        for name in self.features:
            if name.startswith(("managed", "sequences", "fused")):
                limits[name] = {"compute_kernels": ["fused"]}
            elif name.startswith("bags"):
                limits[name] = {"sharding_types": ["table_wise", "column_wise", "data_parallel"]}
        return {name: replace(given, **limits.get(name, {})) for name, given in self.constraints.items()}

    @staticmethod
    def sharders():
        others = AnyTypeOfPlainBag, EmbeddingTowerSharder, EmbeddingTowerCollectionSharder, AnyType
        return [
            *get_default_sharders(),
            *(kind() for kind in others),
            ManagedCollisionEmbeddingBagCollectionSharder(AnyType()),
        ]

    def forward(self, features):
        """Returns each kind's outputs as one flat tensor."""
        return {kind: self.scale * self._outputs(kind, features) for kind in self.parts}

    def _outputs(self, kind, features):
        names, keys = self.names[kind], features.keys()
        own = features.permute([keys.index(name) for name in names])
        if kind == "plain_bag":
            first = own[names[0]]
            return self.parts[kind](first.values(), first.offsets(), first.weights()).flatten()
        if kind != "weighted_bags":
            own = torchrec.KeyedJaggedTensor(names, own.values(), lengths=own.lengths())
        output = self.parts[kind](own)
        if "tower" in kind:
            return output.flatten()
        output = output[0] if isinstance(output, tuple) else output
        return torch.cat([(output[name].values() if "sequences" in kind else output[name]).flatten() for name in names])
