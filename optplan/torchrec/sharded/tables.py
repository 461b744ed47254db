"""Handles on a model's sharded tables: on all of them, or on those of one collection."""

import weakref
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

from torch import nn
from torch.distributed.algorithms import Joinable
from torch.distributed.checkpoint.state_dict import get_model_state_dict

from optplan.analysis.difference import PlanDiff
from optplan.models.common.enums import DataType
from optplan.models.common.errors import OptplanError
from optplan.models.common.text_files import FilePath
from optplan.plan import Plan
from optplan.runtime import ShardedEmbeddings
from optplan.torchrec.sharded.plans import part_of, successor
from optplan.torchrec.sharded.rates import KeyedFusedOptimizer
from optplan.torchrec.sharded.shared_lookups import SharedLookups


def _of_runtime(name: str) -> Any:
    return property(attrgetter(f"runtime.{name}"), doc=f"`ShardedEmbeddings.{name}`, for all the model's tables.")


class TablesHandle(Joinable):
    """Stands for the tables of some collections. `Join` takes it, and every rank must make the same calls."""

    def __init__(self, lookups: SharedLookups, fused_optimizer: KeyedFusedOptimizer, paths: Sequence[str]) -> None:
        Joinable.__init__(self)
        self._lookups, self.fused_optimizer, self._paths = lookups, fused_optimizer, paths
        self._names = [name for path in paths for name in lookups.tables[path]]

    @property
    def runtime(self) -> ShardedEmbeddings:
        """The one module that runs all the model's tables."""
        return self._lookups.runtime

    @property
    def plan(self) -> Plan:
        return part_of(self.runtime.plan, self._names)

    @property
    def learning_rate(self) -> float | None:
        """It may be set at any time. Rates from the model or its sharders keep their ratios, and `per_table`'s stay."""
        return self.fused_optimizer.rate(self._names)

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        self.fused_optimizer.set_rate(self._names, value)

    def prefetch(self, features: Any) -> None:
        """Starts to distribute the `KeyedJaggedTensor` that these collections will get in the next forward."""
        self._lookups.prefetch(self._paths, features)

    def reshard(self, plan: Plan) -> PlanDiff:
        """Moves to another plan for these tables, in which they may have other numbers of rows."""
        with self.runtime.ranks.together():
            whole = successor(self.runtime.plan, plan, self._names)
        return self.runtime.reshard(whole)

    def save(self, path: FilePath, extra: dict[str, Any] | None = None) -> None:
        """`ShardedEmbeddings.save`, for these tables."""
        self.runtime.save(path, extra, tables=self._names)

    def load(self, path: FilePath, extra: dict[str, Any] | None = None, **options: Any) -> None:
        """`ShardedEmbeddings.load`, for these tables."""
        self.runtime.load(path, extra, tables=self._names, **options)

    device, lookups = _of_runtime("device"), _of_runtime("lookups")
    full_weight, full_optimizer_state = _of_runtime("full_weight"), _of_runtime("full_optimizer_state")
    sync, close = _of_runtime("sync"), _of_runtime("close")
    timed, cache_counters, flush = _of_runtime("timed"), _of_runtime("cache_counters"), _of_runtime("flush")
    read_rows, write_rows, id_stats = _of_runtime("read_rows"), _of_runtime("write_rows"), _of_runtime("id_stats")
    join_hook, join_parts = _of_runtime("join_hook"), _of_runtime("join_parts")
    join_device, join_process_group = _of_runtime("join_device"), _of_runtime("join_process_group")


class ShardedTables(TablesHandle):
    """What `shard` leaves in `model.sharded_tables`.

    Attributes:
        collections: The module that stands for each collection, by its path.
    """

    def __init__(
        self, model: nn.Module, lookups: SharedLookups, optimizer: KeyedFusedOptimizer, collections: Mapping[str, Any]
    ) -> None:
        super().__init__(lookups, optimizer, list(collections))
        self.collections, self._model = dict(collections), weakref.ref(model)

    def publish(
        self, folder: FilePath, dtype: DataType | str = "int8", full: bool = False, keep: int | None = None
    ) -> int:
        """`ShardedEmbeddings.publish`, with all the model's other weights and buffers, for `serve`."""
        if (model := self._model()) is None:
            raise OptplanError("the model is gone, so its dense weights cannot be published")
        dense: Any = get_model_state_dict(model)  # whose keys do not name DDP's or the compiler's wrappers
        return self.runtime.publish(folder, dtype, full, keep, dense=dense, concatenate={})

    def __repr__(self) -> str:
        return f"<ShardedTables of {list(self.collections)}, under {self.plan!r}>"
