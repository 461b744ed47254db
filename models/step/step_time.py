"""How loads on ranks become the time of a step.

The checker, the solvers' objective and `explain` all call this. Two places restate it: the integer program, as linear
constraints, and the compiled search, which cannot call Python.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from optplan.models.step.phases import Phase


def step_ms(rank_ms: ArrayLike, weight: ArrayLike = 1.0) -> float:
    """Sums, over the phases, the time of each one's busiest rank. `rank_ms` is phases x ranks.

    A phase has a `weight` above one where it stands for several that always have the same busiest rank.
    """
    lengths = np.atleast_1d(np.max(rank_ms, axis=-1, initial=0.0))  # a plan may have no phases
    return float(np.full(lengths.shape, weight) @ lengths)


def pipelined_ms(exposed_ms: float, overlapped_ms: float, dense_ms: float) -> float:
    """Overlapped phases run beside the step before, dense layers included, and count only as far as they outlast it."""
    return max(exposed_ms, overlapped_ms - dense_ms)


def outlasting(overlapped: Sequence[Phase], exposed: Sequence[Phase], dense_ms: float) -> list[Phase]:
    """What is left of the overlapped phases when the step before ends. With the exposed ones they sum to the step."""
    cover, left = step_ms([phase.rank_ms for phase in exposed]) + dense_ms, []
    for phase in overlapped:
        if phase.ms > cover:
            left.append(Phase(phase.name, tuple(max(ms - cover, 0.0) for ms in phase.rank_ms)))
        cover = max(cover - phase.ms, 0.0)
    return left
