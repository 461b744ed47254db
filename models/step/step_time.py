"""How loads on ranks become the time of a step.

The checker, the solvers' objective and `explain` all call this. Two places restate it: the integer program, as linear
constraints, and the compiled search, which cannot call Python.
"""

import numpy as np
from numpy.typing import ArrayLike


def step_ms(rank_ms: ArrayLike, weight: ArrayLike = 1.0) -> float:
    """Sums, over the phases, the time of each one's busiest rank. `rank_ms` is phases x ranks.

    A phase has a `weight` above one where it stands for several that always have the same busiest rank.
    """
    lengths = np.atleast_1d(np.max(rank_ms, axis=-1, initial=0.0))  # a plan may have no phases
    return float(np.full(lengths.shape, weight) @ lengths)
