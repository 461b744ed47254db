"""Takes TorchRec's managed collisions as tables of raw ids. Their wrapper stays, around a map that maps nothing."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torchrec import KeyedJaggedTensor
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule
from torchrec.modules.mc_embedding_modules import (
    BaseManagedCollisionEmbeddingCollection,
    ManagedCollisionEmbeddingBagCollection,
    ManagedCollisionEmbeddingCollection,
)
from torchrec.modules.mc_modules import MCHManagedCollisionModule

from optplan.models.common.errors import InvalidInput

_WRAPPERS = (ManagedCollisionEmbeddingBagCollection, ManagedCollisionEmbeddingCollection)
# These change the lengths of bags, keep more than a row for an id, or keep some features from admitting ids.
_REFUSED_SETTINGS = ("disable_fallback", "write_runtime_meta_dim", "enable_per_feature_lookups")


def is_wrapper(module: nn.Module) -> bool:
    return type(module) in _WRAPPERS and "forward" not in vars(module)


def id_maps(wrapper: Any) -> Mapping[str, nn.Module]:
    """TorchRec's map of each table of a collection, which are none unless its parent is a wrapper."""
    if not is_wrapper(wrapper):
        return {}
    if wrapper._return_remapped_features:
        raise InvalidInput("the runtime does not have return_remapped_features=True, since only holders know the rows")
    maps, hashes = dict(wrapper._managed_collision_collection._managed_collision_modules), dict[str, Any]()
    for config in wrapper._managed_collision_collection.embedding_configs():
        if type(own := maps[config.name]) not in (MCHManagedCollisionModule, HashZchManagedCollisionModule):
            raise InvalidInput(f"the runtime cannot stand for the {type(own).__name__} of table {config.name!r}")
        for setting in (setting for setting in _REFUSED_SETTINGS if getattr(own, f"_{setting}", None)):
            raise InvalidInput(f"the runtime does not have {setting}, which the map of table {config.name!r} has")
        for feature in (name for name in config.feature_names if hashes.setdefault(name, _hash(own)) != _hash(own)):
            raise InvalidInput(f"two tables read feature {feature!r} through different input_hash_func")
    return maps


def eviction_of(id_map: nn.Module) -> str:
    """The nearest of our policies. TorchRec's LFU and distance LFU are those that keep counts."""
    return "lfu" if hasattr(id_map, "_mch_counts") else "lru"


def remove_maps(model: nn.Module) -> None:
    """Lets raw ids reach the collections within a model's wrappers."""
    for wrapper in [each for each in model.modules() if isinstance(each, BaseManagedCollisionEmbeddingCollection)]:
        wrapper._managed_collision_collection = Unmapped(wrapper._managed_collision_collection)


class Unmapped(nn.Module):
    """Stands for a `ManagedCollisionCollection`. It only applies each map's `input_hash_func`, which defines an id."""

    def __init__(self, collection: Any) -> None:
        super().__init__()
        self._configs, maps = collection.embedding_configs(), collection._managed_collision_modules
        hashes = {name: _hash(maps[config.name]) for config in self._configs for name in config.feature_names}
        self._hashes = {name: own for name, own in hashes.items() if own}

    def forward(self, features: Any, mutate_miss_lengths: bool = True) -> Any:
        return _hashed(features, self._hashes) if self._hashes else features

    def embedding_configs(self) -> Any:
        return self._configs

    def evict(self) -> dict[str, None]:
        """The runtime starts a reused row anew itself."""
        return {config.name: None for config in self._configs}


def _hash(id_map: Any) -> tuple[Any, int] | None:
    function = getattr(id_map, "_input_hash_func", None)
    return function and (function, id_map._input_hash_size)


@torch.fx.wrap
def _hashed(features: Any, hashes: Mapping[str, tuple[Any, int]]) -> KeyedJaggedTensor:
    by_key = zip(features.keys(), features.values().split(features.length_per_key()), strict=True)
    values = torch.cat([hashes[key][0](ids, hashes[key][1]) if key in hashes else ids for key, ids in by_key])
    strides = features.stride_per_key_per_rank() if features.variable_stride_per_key() else None
    return KeyedJaggedTensor(
        features.keys(),
        values,
        features.weights_or_none(),
        features.lengths(),
        stride_per_key_per_rank=strides,
        inverse_indices=features.inverse_indices_or_none(),
    )
