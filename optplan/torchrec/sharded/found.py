"""Finds a model's collections, and refuses by name whatever the runtime would not run as TorchRec does."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torchrec import EmbeddingBagCollection, EmbeddingCollection
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.comm_ops import get_gradient_division
from torchrec.distributed.types import ShardedModule
from torchrec.modules.embedding_modules import EmbeddingBagCollectionInterface, EmbeddingCollectionInterface
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.itep_embedding_modules import ITEPEmbeddingBagCollection, ITEPEmbeddingCollection
from torchrec.modules.mc_embedding_modules import BaseManagedCollisionEmbeddingCollection

from optplan.models.common.enums import DataType, Ids, Pooling
from optplan.models.common.errors import InvalidInput, about
from optplan.models.inputs.table import DEFAULT_MODULE, Table
from optplan.runtime import ShardedEmbeddings
from optplan.torchrec.sharded.managed_collisions import id_maps, is_wrapper

_REFUSED = (
    ((DistributedModelParallel, ShardedModule, ShardedEmbeddings), "it is sharded already"),
    ((DistributedDataParallel,), "call shard first, and wrap what it returns"),
    ((BaseManagedCollisionEmbeddingCollection,), "shard replaces only TorchRec's own managed-collision collections"),
    ((ITEPEmbeddingBagCollection, ITEPEmbeddingCollection), "the runtime does not prune rows"),
    (
        (EmbeddingBagCollectionInterface, EmbeddingCollectionInterface),
        "shard replaces only TorchRec's own EmbeddingBagCollection and EmbeddingCollection",
    ),
)
_REFUSED_SETTINGS = ("use_virtual_table", "num_embeddings_post_pruning", "enable_embedding_update", "stash_weights")
_TORCH_SETTINGS = {"padding_idx": None, "max_norm": None, "scale_grad_by_freq": False, "include_last_offset": True}
_HOOKS = (
    "_forward_pre_hooks",
    "_forward_hooks",
    "_backward_pre_hooks",
    "_backward_hooks",
    "_post_accumulate_grad_hooks",
)


@dataclass(frozen=True)
class FoundTable:
    """`table` is in our terms, and is named by its full path if another has the same name.

    `id_map` is TorchRec's module of managed collisions, if the table has one.
    """

    table: Table
    config: Any
    weight: nn.Parameter
    id_map: Any = None


@dataclass(frozen=True)
class FoundCollection:
    """A collection, with every path that leads to it.

    TorchRec shards it as a module of the type `sharded_as`, at `sharded_at`. That is the parent of its feature
    processors or its managed collisions, if it has any.
    """

    paths: list[str]
    module: Any
    tables: list[FoundTable]
    sharded_as: type
    sharded_at: str

    @property
    def key(self) -> str:
        """What stands before a table's own name in the key of its weights."""
        return _tables_key(self.module)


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
        parent, tables = path.rpartition(".")[0], []
        wrapper = model.get_submodule(parent)
        with about(f"cannot shard {repr(parent) if parent else 'the model'}"):
            maps = id_maps(wrapper)
            if len({is_wrapper(model.get_submodule(each.rpartition(".")[0])) for each in paths[module]}) > 1:
                raise InvalidInput("the model has its collection both within managed collisions and outside them")
        for config, inner in _configs(module):
            name = config.name if times_named[config.name] == 1 else f"{path}.{config.name}"
            table = _describe(name, path, module, config, Ids.RAW if maps else Ids.ROWS)
            with about(f"cannot shard table {name!r}"):
                _require_as_configured(inner, table)
                if times_used[id(inner.weight)] > 1:
                    raise InvalidInput("another module shares its weights")
            tables.append(FoundTable(table, config, inner.weight, maps.get(config.name)))
        at = parent if maps or isinstance(wrapper, FeatureProcessedEmbeddingBagCollection) else path
        found.append(FoundCollection(paths[module], module, tables, type(model.get_submodule(at)), at))
    return found


def _require_runnable(path: str, module: nn.Module) -> bool:
    """Returns whether this is a collection to replace."""
    if type(module) in (EmbeddingBagCollection, EmbeddingCollection) and "forward" not in vars(module):
        return True
    for kinds, reason in () if is_wrapper(module) else _REFUSED:
        if isinstance(module, kinds):
            raise InvalidInput(
                f"cannot shard {repr(path) if path else 'the model'} ({type(module).__name__}): {reason}"
            )
    return False


def _tables_key(module: Any) -> str:
    return "embedding_bags" if isinstance(module, EmbeddingBagCollection) else "embeddings"


def _configs(module: Any) -> list[tuple[Any, Any]]:
    """Each table's config, and its `nn.EmbeddingBag` or `nn.Embedding`."""
    is_pooled = isinstance(module, EmbeddingBagCollection)
    configs = module.embedding_bag_configs() if is_pooled else module.embedding_configs()
    return [(config, getattr(module, _tables_key(module))[config.name]) for config in configs]


def _require_as_configured(inner: Any, table: Table) -> None:
    """The runtime follows the config, so whatever a job has done to the table's own module would be lost."""
    kind = nn.Embedding if table.is_sequence else nn.EmbeddingBag
    if type(inner) is not kind or "forward" in vars(inner):
        raise InvalidInput(f"its module, a {type(inner).__name__}, is not a plain nn.{kind.__name__}")
    if any(getattr(each, hooks, None) for each in (inner, inner.weight) for hooks in _HOOKS):
        raise InvalidInput(f"the runtime would not call the hooks of its nn.{kind.__name__} or of that one's weight")
    if isinstance(inner.weight, DTensor):
        raise InvalidInput("its weights are sharded already; call shard before fully_shard")
    for setting, plain in _TORCH_SETTINGS.items():
        if (value := getattr(inner, setting, plain)) != plain:
            raise InvalidInput(f"the runtime does not have {setting}={value!r}, which its nn.{kind.__name__} has")
    for setting, value, configured in (
        ("mode", getattr(inner, "mode", "none"), table.pooling.value),
        ("shape", tuple(inner.weight.shape), (table.rows, table.dim)),
        ("dtype", inner.weight.dtype, torch.float16 if table.dtype is DataType.FP16 else torch.float32),
    ):
        if value != configured:
            raise InvalidInput(f"its nn.{kind.__name__} has the {setting} {value}, but its config says {configured}")


def _describe(name: str, path: str, module: Any, config: Any, ids: Ids) -> Table:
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
        ids=ids,
    )
