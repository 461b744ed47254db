"""How a shard's weights and optimizer state lie in an entry: as they do in the TBE, padding and all."""

from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from optplan.models.common.arrays import Ints
from optplan.runtime.lookups.base import Context, LocalShard
from optplan.runtime.lookups.cache.kernels import Bytes
from optplan.runtime.lookups.initial_weights import initial_rows
from optplan.runtime.lookups.tbe import TORCH_TYPES


class RowLayout:
    def __init__(self, shard: LocalShard, context: Context) -> None:
        self._shard, self._seed = shard, context.seed
        states = shard.state_widths(shard.padded_width)
        self._types = [TORCH_TYPES[shard.table.dtype], *[torch.float32] * len(states)]
        sizes = [width * kind.itemsize for width, kind in zip([shard.padded_width, *states], self._types, strict=True)]
        self._edges = [0, *accumulate(sizes)]
        self.bytes = self._edges[-1]

    def views(self, entries: Bytes) -> list[Tensor]:
        """The weights and each state, without padding."""
        whole = torch.from_numpy(entries)
        parts = zip(pairwise(self._edges), self._types, strict=True)
        return [whole[:, start:stop].view(kind)[:, : self._shard.width] for (start, stop), kind in parts]

    def first_entries(self, rows: Ints) -> Bytes:
        """The default weights, which an in-memory table has too, and no state."""
        shard, entries = self._shard, np.zeros((len(rows), self.bytes), np.uint8)
        weights = initial_rows(shard.table, torch.from_numpy(rows + shard.first_row), shard.columns, self._seed)
        self.views(entries)[0].copy_(weights)
        return entries
