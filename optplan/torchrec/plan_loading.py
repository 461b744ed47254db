"""What TorchRec's context hash and `PlanLoader` need of a planner that never lists all of TorchRec's options."""

import copy
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from torch import nn
from torchrec.distributed.planner import planners
from torchrec.distributed.planner.types import Enumerator, ShardingOption

from optplan.torchrec.reading.model_tables import ModelTable


class LazySearchSpace(Sequence[ShardingOption]):
    """What the enumerator would list for these tables. That takes it long, so it does so only if this is read.

    It keeps the tables' modules and not the model, which will have been sharded in place by then.
    """

    def __init__(self, tables: Sequence[ModelTable], sharders: list[Any], enumerator: Enumerator) -> None:
        self._modules = dict(table.options[0].module for table in tables)
        self._sharders, self._enumerator = sharders, copy.copy(enumerator)
        self._enumerator._last_stored_module = self._enumerator._last_stored_search_space = None

    def __len__(self) -> int:
        return len(self._options)

    def __getitem__(self, index: Any) -> Any:
        return self._options[index]

    @cached_property
    def _options(self) -> list[ShardingOption]:
        model, modules = nn.Module(), self._modules
        model._modules.update(modules if self._enumerator._use_exact_enumerate_order else reversed(modules.items()))
        return self._enumerator.enumerate(modules.get("", model), self._sharders)


def loaded_options(search_space: list[ShardingOption], loaded: Mapping[int, ShardingOption]) -> list[ShardingOption]:
    """As TorchRec merges them, except that they may have the column widths and cache sizes that only we try."""
    listed = {option.storage_hash() for option in search_space}
    by_choice = {(option.fqn, option.sharding_type, option.compute_kernel): option for option in search_space}
    added = []
    for key, option in loaded.items():
        twin = copy.copy(by_choice.get((option.fqn, option.sharding_type, option.compute_kernel)))
        if key not in listed and twin and _end(option) == tuple(twin.tensor.shape):
            twin.shards, twin.cache_params = option.shards, option.cache_params
            added.append(twin)
    return copy.deepcopy(planners.extract_plan([*search_space, *added], dict(loaded)))


def _end(option: ShardingOption) -> tuple[int, ...]:
    last = option.shards[-1]
    return tuple(offset + size for offset, size in zip(last.offset, last.size, strict=True))
