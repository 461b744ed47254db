"""Gives the tables of raw ids the ids that TorchRec's maps have, with their rows."""

import warnings
import zlib
from collections.abc import Mapping, Sequence

from torch import Tensor

from optplan.models.common.arrays import Ints
from optplan.models.common.errors import InvalidInput
from optplan.runtime import ShardedEmbeddings
from optplan.runtime.state.blocks import span
from optplan.runtime.state.raw.arrange import arrange, fill
from optplan.runtime.state.raw.table import IDS
from optplan.torchrec.mapped_ids import parts_of_map
from optplan.torchrec.sharded.found import FoundTable
from optplan.torchrec.sharded.initial_weights import has_default_weights


class _Unsharded:
    """A `Source` of which every rank has a copy."""

    is_collective = False

    def __init__(self, parts: Mapping[str, Ints], weight: Tensor) -> None:
        self._parts, self._weight, self.dim = parts, weight.detach(), weight.shape[1]
        self.heights = {name: len(values) for name, values in parts.items()}

    def read(self, part: str, rows: range) -> Ints:
        return self._parts[part][span(rows)]

    def values(self, slots: range, columns: Sequence[range]) -> list[list[Tensor]]:
        return [[self._weight[span(slots), span(own)]] for own in columns]


def carry_ids(runtime: ShardedEmbeddings, found: FoundTable) -> None:
    """Every rank must call it, for a table that has a map."""
    name, ranks, parts = found.table.name, runtime.ranks, None
    with ranks.together():
        state = found.id_map.state_dict()
        if not has_default_weights(found.config):
            message = f"table {name!r}: a new raw id starts uniform within sqrt(1 / rows), and not as its config says"
            warnings.warn(message, stacklevel=4)
        if not any(tensor.is_meta for tensor in state.values() if tensor.ndim and len(tensor) == found.table.rows):
            parts = parts_of_map(state)
            parts = parts if parts[IDS][:, 1].any() else None
        if parts and found.weight.is_meta:
            raise InvalidInput(f"cannot shard table {name!r}: its map has ids, but its weights are on the meta device")
    if len(set(ranks.gather(parts and zlib.crc32(parts[IDS].data)))) > 1:
        raise InvalidInput(f"cannot shard table {name!r}: its map has other ids on some ranks than on others")
    if parts:
        table, source = runtime.raw_table(name), _Unsharded(parts, found.weight)
        fill(table, source, arrangement := arrange(table, source, ranks, drop_coldest=False))
        for shard, slots in runtime.local_table(name).spans() if arrangement.keeps_slots else ():
            shard.write(slots, *source.values(slots, [shard.columns]))
