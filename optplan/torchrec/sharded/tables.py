"""One handle on all of a model's sharded tables."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms import Joinable

from optplan.plan import Plan
from optplan.torchrec.sharded.collections import ShardedCollection


class ShardedTables(Joinable):
    """What `shard` leaves in `model.sharded_tables`. `Join` takes it, and every rank must make the same calls.

    Attributes:
        plan: The plan of all the tables.
        collections: The module that stands for each collection, by its path. Each is a `ShardedEmbeddings`.
    """

    def __init__(self, plan: Plan, collections: Mapping[str, ShardedCollection]) -> None:
        super().__init__()
        self.plan, self.collections = plan, dict(collections)
        self._first = next(iter(collections.values()))

    @property
    def learning_rate(self) -> float | None:
        """It may be set at any time. Tables with a rate of their own keep that."""
        return self._first.learning_rate

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        for collection in self.collections.values():
            collection.learning_rate = value

    def prefetch(self, features: Any) -> None:
        """Starts to distribute the `KeyedJaggedTensor` that every collection will get in the next forward."""
        for collection in self.collections.values():
            collection.prefetch(features)

    def sync(self) -> None:
        """Averages the replicas' weights and optimizer state now."""
        for collection in self.collections.values():
            collection.sync()

    def close(self) -> None:
        """Releases the tables' memory and files."""
        for collection in self.collections.values():
            collection.close()

    @property
    def join_parts(self) -> list[ShardedCollection]:
        """These take its place in a `Join`."""
        return list(self.collections.values())

    def join_hook(self, **options: Any) -> Any:
        return self._first.join_hook(**options)

    @property
    def join_device(self) -> torch.device:
        return self._first.join_device

    @property
    def join_process_group(self) -> dist.ProcessGroup | None:
        return self._first.join_process_group

    def __repr__(self) -> str:
        return f"<ShardedTables of {list(self.collections)}, under {self.plan!r}>"
