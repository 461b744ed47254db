"""Finds a model's collections, and refuses by name whatever the runtime would not run as TorchRec does."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torchrec import EmbeddingBagCollection, EmbeddingCollection
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.comm_ops import get_gradient_division
from torchrec.distributed.types import ShardedModule
from torchrec.modules.embedding_modules import EmbeddingBagCollectionInterface, EmbeddingCollectionInterface
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.itep_embedding_modules import ITEPEmbeddingBagCollection, ITEPEmbeddingCollection
from torchrec.modules.mc_embedding_modules import BaseManagedCollisionEmbeddingCollection

from optplan.models.common.enums import Pooling
from optplan.models.common.errors import InvalidInput
from optplan.models.inputs.table import DEFAULT_MODULE, Table
from optplan.runtime import ShardedEmbeddings

_REFUSED = (
    ((DistributedModelParallel, ShardedModule, ShardedEmbeddings), "it is sharded already"),
    ((DistributedDataParallel,), "call shard first, and wrap what it returns"),
    ((FeatureProcessedEmbeddingBagCollection,), "the runtime gives the weights of ids no gradient"),
    ((BaseManagedCollisionEmbeddingCollection,), "the runtime has no managed collisions"),
    ((ITEPEmbeddingBagCollection, ITEPEmbeddingCollection), "the runtime does not prune rows"),
    (
        (EmbeddingBagCollectionInterface, EmbeddingCollectionInterface),
        "shard replaces only TorchRec's own EmbeddingBagCollection and EmbeddingCollection",
    ),
)
_REFUSED_SETTINGS = ("use_virtual_table", "num_embeddings_post_pruning", "enable_embedding_update", "stash_weights")


@dataclass(frozen=True)
class FoundTable:
    """`table` is in our terms, and is named by its full path if another has the same name."""

    table: Table
    config: Any
    weight: nn.Parameter


@dataclass(frozen=True)
class FoundCollection:
    """A collection, with every path that leads to it."""

    paths: list[str]
    module: Any
    tables: list[FoundTable]


def find_collections(model: nn.Module) -> list[FoundCollection]:
    if not isinstance(model, nn.Module):
        raise InvalidInput(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if not get_gradient_division():
        raise InvalidInput("the runtime averages gradients over the ranks, so set_gradient_division must stay True")
    _require_runnable("", model)  # first, because DistributedModelParallel leaves itself out of its modules
    paths: dict[nn.Module, list[str]] = defaultdict(list)
    for path, module in model.named_modules(remove_duplicate=False):
        if _require_runnable(path, module):
            paths[module].append(path)
    if not paths:
        raise InvalidInput("the model has no EmbeddingBagCollection and no EmbeddingCollection")
    times_named = Counter(config.name for module in paths for config, _ in _configs(module))
    times_used = Counter(id(weight) for module in model.modules() for weight in module.parameters(recurse=False))
    found = []
    for module, (path, *_) in paths.items():
        tables = []
        for config, weight in _configs(module):
            name = config.name if times_named[config.name] == 1 else f"{path}.{config.name}"
            if times_used[id(weight)] > 1:
                raise InvalidInput(f"cannot shard table {name!r}: another module shares its weights")
            tables.append(FoundTable(_describe(name, path, module, config), config, weight))
        found.append(FoundCollection(paths[module], module, tables))
    return found


def _require_runnable(path: str, module: nn.Module) -> bool:
    """Returns whether this is a collection to replace."""
    if type(module) in (EmbeddingBagCollection, EmbeddingCollection):
        return True
    for kinds, reason in _REFUSED:
        if isinstance(module, kinds):
            raise InvalidInput(
                f"cannot shard {repr(path) if path else 'the model'} ({type(module).__name__}): {reason}"
            )
    return False


def _configs(module: Any) -> list[tuple[Any, nn.Parameter]]:
    if isinstance(module, EmbeddingBagCollection):
        return [(config, module.embedding_bags[config.name].weight) for config in module.embedding_bag_configs()]
    return [(config, module.embeddings[config.name].weight) for config in module.embedding_configs()]


def _describe(name: str, path: str, module: Any, config: Any) -> Table:
    for setting in _REFUSED_SETTINGS:
        if getattr(config, setting, None):
            raise InvalidInput(f"cannot shard table {name!r}: the runtime does not have {setting}")
    if config.data_type.name not in ("FP32", "FP16"):
        raise InvalidInput(
            f"cannot shard table {name!r}: the runtime trains FP32 and FP16, not {config.data_type.name}"
        )
    is_pooled = isinstance(module, EmbeddingBagCollection)
    return Table(
        name,
        config.num_embeddings,
        config.embedding_dim,
        feature_names=config.feature_names,
        pooling=config.pooling.name.lower() if is_pooled else Pooling.NONE,
        dtype=config.data_type.name.lower(),
        weighted=is_pooled and module.is_weighted(),
        module=path or DEFAULT_MODULE,
    )
