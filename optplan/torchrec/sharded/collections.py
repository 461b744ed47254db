"""TorchRec's two collections, as views of the one runtime that has all of a model's tables."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection, JaggedTensor, KeyedTensor
from torchrec.modules.embedding_modules import get_embedding_names_by_table
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from optplan.models.common.errors import InvalidInput
from optplan.runtime import CompactRows
from optplan.runtime.inputs.batch import as_batch
from optplan.torchrec.sharded.dense_gradients import DenseGradients
from optplan.torchrec.sharded.found import FoundCollection
from optplan.torchrec.sharded.outputs import Output
from optplan.torchrec.sharded.pipeline import Pipelined
from optplan.torchrec.sharded.rates import KeyedFusedOptimizer
from optplan.torchrec.sharded.shared_lookups import SharedLookups
from optplan.torchrec.sharded.tables import TablesHandle


class _Tables(nn.ModuleDict):
    def __setitem__(self, key: str, module: nn.Module) -> None:
        if key in self and module is not self[key]:
            raise InvalidInput(
                f"table {key!r} is sharded, so it cannot be replaced; load_state_dict() sets its weights"
            )
        super().__setitem__(key, module)


class ShardedCollection(TablesHandle, Pipelined):
    """What both collections share. It has the unsharded one's parameter names, mode and hooks.

    Attributes:
        tables_key: What stands before a table's own name in the key of its weights.
    """

    def __init__(
        self,
        found: FoundCollection,
        outputs: Sequence[Output],
        lookups: SharedLookups,
        fused_optimizer: KeyedFusedOptimizer,
        dense: DenseGradients | None,
    ) -> None:
        Pipelined.__init__(self)
        TablesHandle.__init__(self, lookups, fused_optimizer, found.paths[:1])
        self._outputs, self._dense, self.tables_key = outputs, dense, found.key
        self._configs = {each.table.name: each.config for each in found.tables}
        modules = {config.name: self.runtime.table_modules[name] for name, config in self._configs.items()}
        self.add_module(found.key, _Tables(modules))
        self.train(found.module.training)
        self.__dict__.update({key: value for key, value in vars(found.module).items() if "hook" in key})

    @property
    def configs(self) -> dict[str, Any]:
        """TorchRec's config of each table, with the rows that it has now, by the table's name in the plan."""
        for name, config in self._configs.items():
            if (rows := self.runtime.plan.job.table(name).rows) != config.num_embeddings:
                self._configs[name] = replace(config, num_embeddings=rows)
        return self._configs

    def announce(self, features: Any) -> Callable[[], None]:
        return partial(self.prefetch, features)

    def _look_up(self, features: Any) -> dict[str, Any]:
        if self._dense:
            self._dense.watch()
        return self._lookups.look_up(self._paths[0], features)


class ShardedBags(ShardedCollection):
    """Stands for an `EmbeddingBagCollection`. Its keys come in the order of its outputs, under any plan."""

    unsharded_module_type = EmbeddingBagCollection

    def __init__(self, found: FoundCollection, outputs: Sequence[Output], *shared: Any) -> None:
        super().__init__(found, outputs, *shared)
        self._is_weighted, self._keys = found.module.is_weighted(), [output.key for output in outputs]
        self._widths = [output.table.dim for output in outputs]
        self._offsets = list(accumulate(self._widths, initial=0))
        self._places = {key: place for place, key in enumerate(self._keys)}

    @torch._disable_dynamo
    def forward(self, features: Any) -> KeyedTensor:
        features = maybe_td_to_kjt(features, None)
        values = self._look_up(features)[pooled_name(self._paths[0])]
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


class CompactJagged(CompactRows):
    """A compact feature's `rows` and `inverse`, with what a `JaggedTensor` says of its bags."""

    bags: JaggedTensor

    def lengths(self) -> Tensor:
        return self.bags.lengths()

    def offsets(self) -> Tensor:
        return self.bags.offsets()

    def weights(self) -> Tensor:
        """The ids, if the collection has `need_indices`."""
        return self.bags.weights()


class ShardedSequences(ShardedCollection):
    """Stands for an `EmbeddingCollection`."""

    unsharded_module_type = EmbeddingCollection

    def __init__(self, found: FoundCollection, outputs: Sequence[Output], *shared: Any) -> None:
        super().__init__(found, outputs, *shared)
        self._need_indices = found.module.need_indices()

    @torch._disable_dynamo
    def forward(self, features: Any) -> dict[str, JaggedTensor | CompactJagged]:
        features = maybe_td_to_kjt(features, None)
        return jagged_outputs(features, self._look_up(features), self._outputs, self._need_indices)

    def embedding_configs(self) -> list[Any]:
        return list(self.configs.values())

    def embedding_dim(self) -> int:
        return self.embedding_configs()[0].embedding_dim

    def embedding_names_by_table(self) -> list[list[str]]:
        return get_embedding_names_by_table(self.embedding_configs())

    def need_indices(self) -> bool:
        return self._need_indices


def pooled_name(path: str) -> str:
    """The runtime's name for the values of a collection's `KeyedTensor`."""
    return f"the collection {path}".strip()


def jagged_outputs(
    features: Any, vectors: Mapping[str, Any], outputs: Sequence[Output], need_indices: bool
) -> dict[str, JaggedTensor | CompactJagged]:
    """What an `EmbeddingCollection` gives, from the runtime's outputs for these features."""
    bags = _bags(features, {output.feature for output in outputs}, need_indices)
    return {output.key: _jagged(vectors[output.name], *bags[output.feature]) for output in outputs}


def _jagged(vectors: Tensor | CompactRows, lengths: Tensor, ids: Tensor | None) -> JaggedTensor | CompactJagged:
    if isinstance(vectors, Tensor):
        return JaggedTensor(vectors, weights=ids, lengths=lengths)
    compact = CompactJagged(*vectors)
    compact.bags = JaggedTensor(vectors.inverse, weights=ids, lengths=lengths)
    return compact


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
