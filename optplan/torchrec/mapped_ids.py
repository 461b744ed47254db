"""Reads the state of one of TorchRec's maps of managed collisions as that of a table of raw ids."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from optplan.models.common.arrays import Ints
from optplan.runtime.comm.hashing import KEYS
from optplan.runtime.lookups.raw.heat import MOST_USES, STEP, USE
from optplan.runtime.state.raw.table import BOUNDS, COUNTS, IDS

_SORTED_IDS, _SLOTS, _IDENTITIES = "_mch_sorted_raw_ids", "_mch_remapped_ids_mapping", "_hash_zch_identities"
_USES, _LAST_STEP = "_mch_counts", "_mch_last_access_iter"
BUFFERS = _SORTED_IDS, _SLOTS, _IDENTITIES, _USES, _LAST_STEP


def parts_of_map(state: Mapping[str, Tensor]) -> dict[str, Ints]:
    """The parts of a table with one holder, from a map's `state_dict`. What the map does not keep is equal for all."""
    values = {name: state[name].cpu().numpy().ravel() for name in BUFFERS if name in state}
    if _IDENTITIES in values:
        ids, vacant, slots = values[_IDENTITIES], -1, np.arange(len(values[_IDENTITIES]))
    else:
        ids, vacant, slots = values[_SORTED_IDS], np.iinfo(np.int64).max, values[_SLOTS]
    times = values.get(_LAST_STEP, np.zeros_like(ids)) * STEP
    heats = (values.get(_USES, np.ones_like(ids)).clip(1, MOST_USES) * USE + times) * (ids != vacant)
    entries = np.zeros((len(ids), 2), np.int64)
    entries[slots] = np.column_stack([ids, heats])
    counts = np.array([[times.max(), np.count_nonzero(heats), 0, 0]])
    return {BOUNDS: np.array([[0, 0], [len(ids), KEYS]]), IDS: entries, COUNTS: counts}
