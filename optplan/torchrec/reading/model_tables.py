"""The tables of a TorchRec model, each with the sharding options that its sharder and constraints allow."""

import copy
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product, repeat
from typing import Any

import torch
import torchrec
from torch import nn
from torchrec.distributed.planner import ParameterConstraints
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.types import Enumerator, ShardingOption
from torchrec.distributed.planner.utils import get_num_poolings, sharder_name
from torchrec.modules.embedding_tower import EmbeddingTower, EmbeddingTowerCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.mc_embedding_modules import BaseManagedCollisionEmbeddingCollection

from optplan.models.common.enums import ComputeKernel, DataType, Pooling, ShardingType
from optplan.models.common.errors import InvalidInput
from optplan.models.common.limits import MAX_ROWS
from optplan.models.inputs.profile import Profile
from optplan.models.inputs.table import DEFAULT_MODULE, Table
from optplan.torchrec.reading.optimizers import FusedOptimizer, optimizer_of

_DATA_TYPES = {torch.float32: DataType.FP32, torch.float16: DataType.FP16, torch.bfloat16: DataType.FP16}
_WRAPPED_SHARDERS = ("_e_sharder", "_ebc_sharder", "_embedding_collection_sharder")
_TAKE_ANY_COLUMNS = (
    torchrec.EmbeddingBagCollection,
    torchrec.EmbeddingCollection,
    FeatureProcessedEmbeddingBagCollection,
    EmbeddingTower,
    EmbeddingTowerCollection,
)


@dataclass(frozen=True)
class ModelTable:
    """`table` is the table in our terms, and is named by its full path if another has the same name.

    Where `is_standard(enumerator)`, `options` has one for each sharding type and kernel, and their shards mean nothing.
    """

    table: Table
    options: list[ShardingOption]
    constraints: ParameterConstraints
    sharder: Any  # that of its module, or the one to which that hands the tables
    config: Any  # its `EmbeddingBagConfig` or `EmbeddingConfig`, if its module has one
    column_width: int | None = None  # the only width that its column-wise shards may have

    @property
    def name(self) -> str:
        return self.table.name

    @property
    def module(self) -> nn.Module:
        return self.options[0].module[1]

    @property
    def tower(self) -> str | None:
        return self.options[0].dependency

    @property
    def fused_params(self) -> Mapping[str, Any]:
        return getattr(self.sharder, "fused_params", None) or {}

    @property
    def cache_statistics(self) -> Any:
        return getattr(self.options[0].cache_params, "stats", None)

    @property
    def kernels(self) -> set[str]:
        return {option.compute_kernel for option in self.options}

    @cached_property
    def optimizer(self) -> FusedOptimizer:
        return optimizer_of(self.options[0].tensor, self.fused_params)

    @property
    def cache_load_factor(self) -> float | None:
        """What the user asked for, in the table's constraints or its sharder's `fused_params`."""
        return self.options[0].cache_load_factor or self.fused_params.get("cache_load_factor")

    @property
    def has_buckets(self) -> bool:
        """Such a table is split between its buckets, and TorchRec does handle the uneven row shards that result."""
        is_managed = isinstance(self.module, BaseManagedCollisionEmbeddingCollection)
        return is_managed or _has_virtual_ids(self.constraints, self.config)

    @cached_property
    def is_virtual(self) -> bool:
        """Whether it keeps only the rows that it has seen. Under an ordinary kernel, a small one keeps them all."""
        has_kernel = any(kernel.endswith("_virtual_table") for kernel in self.kernels)
        is_sparse = has_kernel or self.constraints.use_virtual_table or self.options[0].tensor.shape[0] > MAX_ROWS
        return is_sparse and _has_virtual_ids(self.constraints, self.config)

    @property
    def is_quantised(self) -> bool:
        return self.table.dtype.is_integer or self.options[0].compute_kernel.startswith(ComputeKernel.QUANT)

    @property
    def takes_any_columns(self) -> bool:
        """Whether its module is known to run column shards of any width, and to treat a single one as a whole table."""
        is_sequence_in_tower = self.tower is not None and isinstance(self.config, torchrec.EmbeddingConfig)
        return isinstance(self.module, _TAKE_ANY_COLUMNS) and not (self.is_quantised or is_sequence_in_tower)

    @cached_property
    def id_map_bytes(self) -> float:
        """What a managed-collision module keeps for each row, beside the weights. TorchRec's estimate leaves it out."""
        maps = getattr(getattr(self.module, "_managed_collision_collection", None), "_managed_collision_modules", {})
        if self.options[0].name not in maps:
            return 0
        id_map = maps[self.options[0].name]
        return sum(tensor.nbytes for tensor in (*id_map.buffers(), *id_map.parameters())) / self.table.rows

    @property
    def has_every_pair(self) -> bool:
        """Whether each of its sharding types may take each of its kernels, but for dense, which is data-parallel's."""
        pairs = {(option.sharding_type, option.compute_kernel) for option in self.options}
        every = product({sharding_type for sharding_type, _ in pairs}, self.kernels)
        return pairs == {(t, k) for t, k in every if (t == ShardingType.DATA_PARALLEL) == (k == ComputeKernel.DENSE)}


def nearest_kernel(name: str) -> ComputeKernel:
    """Our name for a TorchRec kernel. One that we lack is named after ours that keeps rows in the same place."""
    if name.endswith("_virtual_table"):
        return ComputeKernel.KEY_VALUE
    name = name.replace("quant_", "fused_")
    return next((kernel for kernel in ComputeKernel if kernel == name), ComputeKernel.FUSED)


def is_standard(enumerator: Enumerator) -> bool:
    """Whether the enumerator lists options by TorchRec's own rules, however it costs them."""
    return getattr(enumerator.enumerate, "__func__", None) is EmbeddingEnumerator.enumerate


def find_tables(
    model: nn.Module,
    sharders: Sequence[Any],
    enumerator: Enumerator,
    constraints: Mapping[str, ParameterConstraints] | None,
    profile: Profile | None = None,
) -> list[ModelTable]:
    """Lists the tables. The enumerator's constraints replace `constraints`, and a profile their pooling factors."""
    options_of: dict[str, list[ShardingOption]] = defaultdict(list)
    for option in _enumerate(model, list(sharders), enumerator):
        options_of[option.fqn].append(option)
    constraints = getattr(enumerator, "_constraints", constraints) or {}
    times_named = Counter(options[0].name for options in options_of.values())
    sharder_of = {sharder_name(sharder.module_type): _innermost(sharder) for sharder in sharders}
    modules = dict(options[0].module for options in options_of.values())
    configs = {path: _configs(module) for path, module in modules.items()}
    tables = []
    for options in options_of.values():
        options.sort(key=lambda option: (option.sharding_type, option.compute_kernel))  # they come in a set's order
        first = options[0]
        name = first.name if times_named[first.name] == 1 else first.fqn
        given, config = constraints.get(first.name) or ParameterConstraints(), configs[first.path].get(first.name)
        features = list(dict.fromkeys(getattr(config, "feature_names", ())))
        if profile and name in profile.by_name:
            _apply_pooling_factors(options, features or [name], dict(profile.by_name[name].pooling_factors))
        table = _describe(name, first, given, config, features)
        tables.append(ModelTable(table, options, given, sharder_of.get(sharder_name(type(first.module[1]))), config))
    return tables


def by_collection(tables: Iterable[ModelTable]) -> list[list[ModelTable]]:
    collections = defaultdict(list)
    for table in tables:
        collections[table.options[0].path].append(table)
    return list(collections.values())


def _enumerate(model: nn.Module, sharders: list[Any], enumerator: Enumerator) -> list[ShardingOption]:
    try:
        if is_standard(enumerator):
            # Making, costing and copying a shard for every rank can take TorchRec minutes.
            return uncosted_options(model, sharders, enumerator, on_one_rank=True)
        return enumerator.enumerate(model, sharders)
    except RuntimeError as error:
        if "No available sharding type" not in str(error):
            raise
        raise InvalidInput(str(error)) from None


def uncosted_options(
    model: nn.Module, sharders: list[Any], enumerator: EmbeddingEnumerator, on_one_rank: bool = False
) -> list[ShardingOption]:
    """What a standard enumerator lists, before it costs them."""
    found: list[ShardingOption] = []

    def take(options: list[ShardingOption]) -> None:
        found.extend(options)
        options.clear()

    lister = copy.copy(enumerator)
    if on_one_rank:
        lister._world_size, lister._local_world_size, lister._device_memory_sizes = 1, 1, None
    lister._last_stored_module = None
    lister.populate_estimates = take
    lister.enumerate(model, sharders)
    enumerator._sharder_map, enumerator._sharder_data_map = lister._sharder_map, lister._sharder_data_map
    return found


def _innermost(sharder: Any) -> Any:
    return next((_innermost(getattr(sharder, name)) for name in _WRAPPED_SHARDERS if hasattr(sharder, name)), sharder)


def _has_virtual_ids(given: ParameterConstraints, config: Any) -> bool:
    return bool(given.use_virtual_table or getattr(config, "use_virtual_table", False))


def _configs(module: nn.Module) -> dict[str, Any]:
    """The configs of a collection, or of the collections that a module wraps."""
    for method in ("embedding_bag_configs", "embedding_configs"):
        if callable(getattr(module, method, None)):
            return {config.name: config for config in getattr(module, method)()}
    return {name: config for child in module.children() for name, config in _configs(child).items()}


def _apply_pooling_factors(options: list[ShardingOption], features: list[str], measured: dict[str, float]) -> None:
    given = options[0].input_lengths
    for option in options if measured else ():
        option.input_lengths = list(map(measured.get, features, given if len(given) == len(features) else repeat(1.0)))


def _describe(
    name: str, option: ShardingOption, given: ParameterConstraints, config: Any, features: list[str]
) -> Table:
    pooling = Pooling.MEAN if getattr(getattr(config, "pooling", None), "name", None) == "MEAN" else Pooling.SUM
    weighted = given.is_weighted if option.is_weighted is None else option.is_weighted
    rows, dim = option.tensor.shape
    is_pooled = option.is_pooled or option.dependency is not None  # a tower's sequences never leave its host
    return Table(
        name,
        min(rows, MAX_ROWS) if _has_virtual_ids(given, config) else rows,
        dim,
        pooling=pooling if is_pooled else Pooling.NONE,
        dtype=_DATA_TYPES.get(
            option.tensor.dtype, DataType.FP32 if option.tensor.is_floating_point() else DataType.INT8
        ),
        weighted=option.is_pooled and bool(weighted or option.has_feature_processor),
        module=option.path or DEFAULT_MODULE,
        **_traffic(name, option, given, features),
    )


def _traffic(name: str, option: ShardingOption, given: ParameterConstraints, features: list[str]) -> dict[str, Any]:
    lengths, bags = list(option.input_lengths), get_num_poolings({option.name: given}, option)
    sizes = given.batch_sizes or [option.batch_size] * len(lengths)
    if not len(lengths) == len(bags) == len(sizes):
        raise InvalidInput(f"table {name!r}: pooling_factors, num_poolings and batch_sizes must have the same length")
    if len(features) in (0, len(lengths)):
        traffic = {"pooling_factors": lengths, "num_poolings": bags, "batch_sizes": given.batch_sizes or None}
        return traffic | {"feature_names": features or None}
    # TorchRec counts the values that it is given, however many features there are. Spread the same totals over them.
    ids = sum(length * count * size for length, count, size in zip(lengths, bags, sizes, strict=True))
    filled = sum(min(1, length) * count * size for length, count, size in zip(lengths, bags, sizes, strict=True))
    return {
        "pooling_factors": ids / filled if filled else 0,
        "num_poolings": filled / option.batch_size / len(features),
        "feature_names": features,
    }
