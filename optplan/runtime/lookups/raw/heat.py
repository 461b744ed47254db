"""A slot's heat is one number: the forwards that have used its id, above the time of the last. A vacant slot has 0.

A time is the table's count of steps, above that of the forwards since the last step.
"""

from optplan.models.common.arrays import Ints
from optplan.runtime.comm.compiled import AHEAD, address_of, compiled, touch_soon

STEP = 2**12
USE = 2**44
MOST_USES = 2**19 - 1
BY_TIME, BY_USES = USE - 1, 2**63 - 1
"""The part of a heat that a policy compares."""


@compiled
def warm(heats: Ints, slots: Ints, now: int) -> None:
    """Counts one use of each of these slots, however often it is listed. `NOWHERE` stands for the last of `heats`."""
    first = address_of(heats, 0)
    for index in range(len(slots)):
        touch_soon(first + 8 * slots[min(index + 3 * AHEAD, len(slots) - 1)])
        heat = heats[slots[index]]
        uses = (heat & ~BY_TIME) + USE * ((heat & BY_TIME != now) & (heat < MOST_USES * USE))
        heats[slots[index]] = uses + now
