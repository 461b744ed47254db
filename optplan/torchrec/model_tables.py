"""The tables of a TorchRec model, each with the sharding options that its sharder and constraints allow."""

import copy
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torchrec.distributed.planner import ParameterConstraints
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.types import Enumerator, ShardingOption
from torchrec.distributed.planner.utils import get_num_poolings

from optplan.models.enums import DataType, Pooling
from optplan.models.errors import InvalidInput
from optplan.models.table import DEFAULT_MODULE, Table

_DATA_TYPES = {torch.float32: DataType.FP32, torch.float16: DataType.FP16, torch.bfloat16: DataType.FP16}


@dataclass(frozen=True)
class ModelTable:
    """`table` is the table in our terms, and is named by its full path if another has the same name.

    Where `is_standard(enumerator)`, `options` has one for each sharding type and kernel, without shards or costs.
    """

    table: Table
    options: list[ShardingOption]
    constraints: ParameterConstraints
    fused_params: Mapping[str, Any]
    config: Any  # its `EmbeddingBagConfig` or `EmbeddingConfig`, if its module has one


def is_standard(enumerator: Enumerator) -> bool:
    """Whether the enumerator lists options by TorchRec's own rules, however it costs them."""
    return getattr(enumerator.enumerate, "__func__", None) is EmbeddingEnumerator.enumerate


def find_tables(
    model: nn.Module,
    sharders: Sequence[Any],
    enumerator: Enumerator,
    constraints: Mapping[str, ParameterConstraints] | None,
) -> list[ModelTable]:
    options_of: dict[str, list[ShardingOption]] = defaultdict(list)
    for option in _enumerate(model, list(sharders), enumerator):
        options_of[option.fqn].append(option)
    constraints = getattr(enumerator, "_constraints", constraints) or {}
    times_named = Counter(options[0].name for options in options_of.values())
    fused_params = {sharder.module_type: getattr(sharder, "fused_params", None) for sharder in sharders}
    modules = dict(options[0].module for options in options_of.values())
    configs = {path: _configs(module) for path, module in modules.items()}
    tables = []
    for options in options_of.values():
        first = options[0]
        name = first.name if times_named[first.name] == 1 else first.fqn
        given, config = constraints.get(first.name) or ParameterConstraints(), configs[first.path].get(first.name)
        table = _describe(name, first, given, config)
        tables.append(ModelTable(table, options, given, fused_params.get(type(first.module[1])) or {}, config))
    return tables


def _enumerate(model: nn.Module, sharders: list[Any], enumerator: Enumerator) -> list[ShardingOption]:
    try:
        return (
            _list_only(model, sharders, enumerator)
            if is_standard(enumerator)
            else enumerator.enumerate(model, sharders)
        )
    except RuntimeError as error:
        if "No available sharding type" not in str(error):
            raise
        raise InvalidInput(str(error)) from None


def _list_only(model: nn.Module, sharders: list[Any], enumerator: EmbeddingEnumerator) -> list[ShardingOption]:
    """Lists options without making, costing and copying a shard for every rank, which can take TorchRec minutes."""
    found: list[ShardingOption] = []

    def take(options: list[ShardingOption]) -> None:
        found.extend(options)
        options.clear()

    lister = copy.copy(enumerator)
    lister._world_size = lister._local_world_size = 1
    lister._device_memory_sizes = lister._last_stored_module = None
    lister.populate_estimates = take
    lister.enumerate(model, sharders)
    enumerator._sharder_map, enumerator._sharder_data_map = lister._sharder_map, lister._sharder_data_map
    return found


def _configs(module: nn.Module) -> dict[str, Any]:
    """The configs of a collection, or of the collections that a module wraps."""
    for method in ("embedding_bag_configs", "embedding_configs"):
        if callable(getattr(module, method, None)):
            return {config.name: config for config in getattr(module, method)()}
    return {name: config for child in module.children() for name, config in _configs(child).items()}


def _describe(name: str, option: ShardingOption, given: ParameterConstraints, config: Any) -> Table:
    pooling = Pooling.MEAN if getattr(getattr(config, "pooling", None), "name", None) == "MEAN" else Pooling.SUM
    weighted = given.is_weighted if option.is_weighted is None else option.is_weighted
    return Table(
        name,
        *option.tensor.shape,
        pooling=pooling if option.is_pooled else Pooling.NONE,
        dtype=_DATA_TYPES.get(
            option.tensor.dtype, DataType.FP32 if option.tensor.is_floating_point() else DataType.INT8
        ),
        weighted=option.is_pooled and bool(weighted or option.has_feature_processor),
        module=option.path or DEFAULT_MODULE,
        **_traffic(name, option, given, list(dict.fromkeys(getattr(config, "feature_names", ())))),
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
