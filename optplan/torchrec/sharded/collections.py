"""TorchRec's two collections on the runtime."""

import warnings
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torchrec import JaggedTensor, KeyedTensor
from torchrec.modules.embedding_modules import get_embedding_names_by_table
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from optplan.plan import Plan
from optplan.runtime import ShardedEmbeddings
from optplan.runtime.inputs.batch import as_batch
from optplan.torchrec.sharded.found import FoundCollection
from optplan.torchrec.sharded.initial_weights import initialize

_POOLED = "pooled"


class ShardedCollection(ShardedEmbeddings):
    """What both collections share. Its keywords are those of `ShardedEmbeddings`.

    Attributes:
        configs: TorchRec's config of each table, in the collection's order, by the table's name in the plan.
        tables_key: What stands before a table's own name in the key of its weights.
    """

    tables_key: str

    def __init__(self, found: FoundCollection, plan: Plan, **options: Any) -> None:
        configs = {each.table.name: each.config for each in found.tables}
        weights = {each.table.name: each.weight for each in found.tables if not each.weight.is_meta}
        super().__init__(plan, weights=weights, **options)
        self.configs = configs
        unset = {name: config for name, config in configs.items() if name not in weights}
        with self._ranks.together():
            initialize(self._held(), unset, self._context)


class ShardedBags(ShardedCollection):
    """Stands for an `EmbeddingBagCollection`. Its keys come in that module's order, under any plan."""

    tables_key = "embedding_bags"

    def __init__(self, found: FoundCollection, plan: Plan, **options: Any) -> None:
        outputs = _outputs(found)
        super().__init__(found, plan, concatenate={_POOLED: list(outputs.values())}, **options)
        self._is_weighted, self._keys = found.module.is_weighted(), list(outputs)
        self._widths = [config.embedding_dim for config in self.configs.values() for _ in config.feature_names]
        self._offsets = list(accumulate(self._widths, initial=0))
        self._places = {key: place for place, key in enumerate(self._keys)}

    @torch._disable_dynamo
    def forward(self, features: Any) -> KeyedTensor:
        features = maybe_td_to_kjt(features, None)
        values = super().forward(features)[_POOLED]
        if not self._is_weighted and as_batch(features).weights is not None:
            warnings.warn(
                "a collection that is not weighted ignores this batch's weights, as the unsharded one does; "
                "DistributedModelParallel would apply them",
                stacklevel=1,
            )
        return KeyedTensor(self._keys, self._widths, values, 1, self._offsets, self._places)

    def embedding_bag_configs(self) -> list[Any]:
        return list(self.configs.values())

    def is_weighted(self) -> bool:
        return self._is_weighted


class ShardedSequences(ShardedCollection):
    """Stands for an `EmbeddingCollection`."""

    tables_key = "embeddings"

    def __init__(self, found: FoundCollection, plan: Plan, **options: Any) -> None:
        super().__init__(found, plan, **options)
        self._outputs, self._need_indices = _outputs(found), found.module.need_indices()
        self._features = [feature for config in self.configs.values() for feature in config.feature_names]

    @torch._disable_dynamo
    def forward(self, features: Any) -> dict[str, JaggedTensor]:
        features = maybe_td_to_kjt(features, None)
        vectors = super().forward(features)
        bags = _bags(features, set(self._features), self._need_indices)
        return {
            key: JaggedTensor(vectors[output], weights=bags[feature][1], lengths=bags[feature][0])
            for (key, output), feature in zip(self._outputs.items(), self._features, strict=True)
        }

    def embedding_configs(self) -> list[Any]:
        return list(self.configs.values())

    def embedding_dim(self) -> int:
        return self.embedding_configs()[0].embedding_dim

    def embedding_names_by_table(self) -> list[list[str]]:
        return get_embedding_names_by_table(self.embedding_configs())

    def need_indices(self) -> bool:
        return self._need_indices


def _outputs(found: FoundCollection) -> dict[str, str]:
    """The runtime's name for each output, by TorchRec's. They differ where the plan names a table by its path."""
    keys = get_embedding_names_by_table([each.config for each in found.tables])
    return {
        key: feature if key == feature else f"{feature}@{each.table.name}"
        for each, own in zip(found.tables, keys, strict=True)
        for key, feature in zip(own, each.config.feature_names, strict=True)
    }


def _bags(features: Any, names: set[str], with_ids: bool) -> dict[str, tuple[Tensor, Tensor | None]]:
    """Each feature's lengths and perhaps its ids, with de-duplicated bags expanded as their vectors are."""
    lengths = dict(zip(features.keys(), features.lengths().view(-1).split(features.stride_per_key()), strict=True))
    inverse = dict(zip(*features.inverse_indices_or_none() or ((), ()), strict=True))
    bags = {}
    for name in names:
        own, ids = lengths[name], features[name].values() if with_ids else None
        if name in inverse and ids is not None:
            own, ids, _ = torch.ops.fbgemm.permute_1D_sparse_data(inverse[name].int(), own, ids)
        elif name in inverse:
            own = own[inverse[name]]
        bags[name] = own, ids
    return bags
