"""A slot's heat is one number: the forwards that have used its id, above the time of the last. A vacant slot has 0.

A time is the table's count of steps, above that of the forwards since the last step.
"""

import numpy as np

from optplan.models.common.arrays import Ints
from optplan.runtime.comm.compiled import AHEAD, NOWHERE, address_of, compiled, touch_soon

STEP = 2**12
USE = 2**44
MOST_USES = 2**19 - 1
BY_TIME, BY_USES = USE - 1, 2**63 - 1
"""The part of a heat that a policy compares."""


@compiled
def warm(heats: Ints, slots: Ints, now: int) -> None:
    """Counts a use of each of these distinct slots, but for `NOWHERE`."""
    used, count = np.empty(len(slots), np.int64), 0
    for slot in slots:
        used[count] = slot
        count += slot != NOWHERE
    for index in range(count):
        touch_soon(address_of(heats, used[min(index + 2 * AHEAD, count - 1)]))
        heats[used[index]] = min(heats[used[index]] // USE + 1, MOST_USES) * USE + now
