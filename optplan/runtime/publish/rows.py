"""A version's files of rows, which are safetensors."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import safetensors.numpy
import torch
from safetensors import SafetensorError
from torch import Tensor

from optplan.models.common.arrays import Ints
from optplan.models.common.errors import InvalidInput, about
from optplan.models.inputs.table import Table
from optplan.published.folder import Draft, Folder
from optplan.published.index import File, Index, Part
from optplan.runtime.lookups.packing import packed_bytes
from optplan.runtime.publish.gaps import decode_gaps, encode_gaps

NO_IDS = np.zeros(0, np.int64)


class Update(NamedTuple):
    """Some packed rows of a table in the order of their ids, and the raw ids that have lost their rows."""

    table: Table
    ids: Ints | range
    packed: Tensor
    evicted: Ints = NO_IDS


def write_updates(draft: Draft, name: str, updates: Sequence[tuple[int, Update]]) -> File:
    """Each update comes with its table's place in the index."""
    arrays, parts = {}, []
    for place, (table, ids, packed, evicted) in updates:
        start, stop = (0, 0) if table.is_raw else (int(ids[0]), int(ids[-1]) + 1)
        parts.append(Part(place, len(ids), len(evicted), start, stop))
        if len(ids):
            arrays[f"{place}.rows"] = packed.contiguous().numpy()
        if len(ids) != stop - start:
            arrays[f"{place}.ids"] = encode_gaps(np.asarray(ids))
        if len(evicted):
            arrays[f"{place}.evicted"] = encode_gaps(evicted)
    return draft.write(name, safetensors.numpy.save(arrays), tuple(parts))


def read_updates(folder: Folder, index: Index, is_wanted: Callable[[Part], bool] = lambda _: True) -> Iterator[Update]:
    """Reads one file at a time, and only those that have a part that is wanted."""
    for file in index.files:
        if parts := list(filter(is_wanted, file.parts)):
            data = folder.read(index, file)
            with about(f"{folder.path}: {file.name} of version {index.version}"):
                try:
                    arrays = safetensors.numpy.load(data)
                    updates = [_update(index.tables[part.table], part, arrays) for part in parts]
                except (SafetensorError, LookupError) as error:
                    raise InvalidInput(f"is not what the index says ({error!r})") from None
            yield from updates


def _update(table: Table, part: Part, arrays: dict[str, np.ndarray]) -> Update:
    def ids_named(name: str, count: int) -> Ints:
        return decode_gaps(arrays[f"{part.table}.{name}"].reshape(-1).view(np.uint8)) if count else NO_IDS

    size, span = packed_bytes(table.dim, table.dtype), range(part.start, part.stop)
    packed = arrays[f"{part.table}.rows"] if part.rows else np.zeros((0, size), np.uint8)
    ids = span if len(span) == part.rows > 0 else ids_named("ids", part.rows)
    is_within = table.is_raw or (len(ids) and 0 <= part.start == ids[0] and ids[-1] + 1 == part.stop <= table.rows)
    is_sorted = isinstance(ids, range) or (ids[1:] > ids[:-1]).all()
    if packed.shape != (len(ids), size) or packed.dtype != np.uint8 or not is_within or not is_sorted:
        raise InvalidInput(f"its rows do not fit table {table.name!r}")
    return Update(table, ids, torch.from_numpy(packed), ids_named("evicted", part.evicted))
