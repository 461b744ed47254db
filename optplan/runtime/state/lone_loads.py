"""Finds a load that only some ranks made, which would leave the others' shards as they were."""

import torch.distributed as dist

from optplan.models.common.errors import OptplanError
from optplan.runtime.comm.ranks import Ranks


class LoneLoads:
    """`load_state_dict` makes no collective, so that ranks may load in turn. They count themselves in the store."""

    def __init__(self, ranks: Ranks, name: str) -> None:
        group = ranks.group if ranks.size > 1 else None
        self._store = None if group is None else dist.PrefixStore(f"{name}-loads", group.get_group_store())
        self._size, self._round, self._has_loaded = ranks.size, 0, False

    def note(self) -> None:
        if self._store is not None and not self._has_loaded:
            self._store.add(str(self._round), 1)
            self._has_loaded = True

    def check(self) -> None:
        """Is called once this rank knows that all have begun a forward. Only the first after a load costs anything."""
        if self._store is not None and self._has_loaded:
            if (count := self._store.add(str(self._round), 0)) < self._size:
                raise OptplanError(
                    f"only {count} of {self._size} ranks loaded the sharded tables, so the others' rows are as they "
                    "were; every rank must call load_state_dict"
                )
            self._round, self._has_loaded = self._round + 1, False
