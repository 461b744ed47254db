"""The data that the compiled code works on. Numba takes named tuples of arrays, but no dataclasses.

The search minimises a smooth stand-in for the objective. Each resource has a *level*, and a rank that is `x` above
the level is penalised by `slope * huber(x, softness)`. A phase's energy is its level plus those penalties, at the
level that makes this least: the mean load for a large softness, and the greatest load as the softness goes to zero.
A memory's level is its capacity.
"""

from typing import NamedTuple, Protocol

import numpy as np
from numba import njit

from optplan.models.common.arrays import Flags, Floats, Ints
from optplan.models.common.compiling import cached_njit

# Nothing compiled allocates, so it can do without reference counts, which would otherwise take most of the time.
_OPTIONS = {"nogil": True, "_nrt": False, "error_model": "numpy", "fastmath": {"reassoc", "nsz", "nnan", "contract"}}
inlined = njit(forceinline=True, **_OPTIONS)
compiled = cached_njit(**_OPTIONS)

COST, OVERLAPPED_COST, MOVED, MEAN_COST = TOTALS = range(4)  # the entries of `State.totals`
MOST_REMOVED = 6
RESIDENTS = 32


class Model(NamedTuple):
    """A `Problem` and its `Moves`, with each phase's weight folded into its loads."""

    phases: int
    ranks_per_host: int
    item_kind: Ints
    leader: Ints
    group_size: Ints
    first_candidate: Ints
    first_slot: Ints
    slot_item: Ints
    draws: Ints  # items to draw from, in which the weightier appear more often
    pieces: Ints
    larger: Ints
    span: Ints
    one_host: Flags
    mask: Ints
    cost: Floats
    overlapped_cost: Floats
    mean_cost: Floats
    size: Floats  # of one piece: the larger goes in first
    odds: Floats  # cumulative within a kind: how often to try a candidate
    setups: Ints
    first_load: Ints
    resource: Ints
    start: Ints
    stop: Ints
    amount: Floats
    extra: Floats
    masks: Flags
    setup_cost: Floats
    setup_total: Ints  # the entry of `State.totals` that each setup adds to
    overlapped: Flags  # for each phase
    dense_ms: float
    moved: Floats
    first_stay: Ints
    stay_piece: Ints
    stay_start: Ints
    stay_stop: Ints
    stay_kept: Floats


class State(NamedTuple):
    """An assignment and its loads. A memory's load is its use less its capacity."""

    choice: Ints
    starts: Ints  # for each slot; -1 if it has no piece
    stops: Ints
    load: Floats
    level: Floats
    energy: Floats
    top: Floats
    setup_uses: Ints
    totals: Floats
    random: np.ndarray


class Parameters(NamedTuple):
    """What stays fixed during one stage of cooling."""

    softness: Floats
    slope: Floats
    temperature: float
    move_price: float
    change_odds: float  # how often a removed item comes back as another candidate


class Best(NamedTuple):
    """The best assignment that fits. `score` has its objective and moved bytes, and `limit` the most allowed."""

    choice: Ints
    starts: Ints
    score: Floats
    limit: Floats


class Scratch(NamedTuple):
    """Room to work in, and to undo one step."""

    score: Floats
    group_load: Floats
    residents: Ints  # for each rank, slots that were there lately: far quicker to keep than a true index
    touched: Flags
    saved_load: Floats
    saved_stats: Floats
    saved_totals: Floats
    items: Ints
    saved_choice: Ints
    saved_slots: Ints
    loose: Ints
    loose_size: Floats


class HasRandom(Protocol):
    @property
    def random(self) -> np.ndarray: ...


@inlined
def uniform(state: HasRandom) -> float:
    """SplitMix64. Numba's own generator belongs to the thread, so results would depend on which one runs."""
    state.random[0] += np.uint64(0x9E3779B97F4A7C15)
    bits = state.random[0]
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64(bits >> np.uint64(11)) * 2.0**-53


@inlined
def below(state: HasRandom, limit: int) -> int:
    return int(uniform(state) * limit)
