"""Shows the maps of managed collisions in a checkpoint of TorchRec's as raw ids, for a model that `shard` returned."""

import re
from collections import defaultdict
from dataclasses import replace

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorProperties, TensorStorageMetadata

from optplan.models.common.arrays import Ints
from optplan.runtime.state.blocks import span
from optplan.runtime.state.checkpoint.errors import naming_failures
from optplan.runtime.state.checkpoint.raw_ids import part_keys
from optplan.runtime.state.checkpoint.saved import DAMAGED, Saved
from optplan.runtime.state.checkpoint.stored import Stored
from optplan.torchrec.mapped_ids import BUFFERS, parts_of_map

_MAP_KEY = re.compile(r"(.*)_managed_collision_collection\._managed_collision_modules\.([^.]+)\.(.+)")


class _InMemory(Stored):
    def __init__(self, values: Ints) -> None:
        self._values = torch.from_numpy(values)
        size = self._values.shape
        whole = ChunkStorageMetadata(torch.Size([0, 0]), size)
        super().__init__(TensorStorageMetadata(TensorProperties(torch.int64), size, [whole]), ())

    def read(self, rows: range, columns: range = range(1)) -> Tensor:
        return self._values[span(rows), span(columns)]


def with_raw_ids(saved: Saved) -> Saved:
    """Every rank reads the whole of each map, though not of its table."""
    values, maps = dict(saved.values), defaultdict[tuple[str, str], dict[str, Tensor]](dict)
    with naming_failures(saved.folder, DAMAGED):
        for key, stored in saved.values.items():
            if (found := _MAP_KEY.fullmatch(key)) and values.pop(key).shape and found[3] in BUFFERS and stored.is_whole:
                for chunk in stored.chunks.values():
                    chunk.verify(key)
                maps[found[1], found[2]][found[3]] = stored.value()
        for (wrapper, table), state in maps.items():
            keys = (f"{wrapper}_embedding_module.{kind}.{table}.weight" for kind in ("embedding_bags", "embeddings"))
            for weights in values.keys() & keys:
                values |= {part_keys(weights)[part]: _InMemory(own) for part, own in parts_of_map(state).items()}
    return replace(saved, values=values)
