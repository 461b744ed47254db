"""Where some identical pieces add least to the sum of several peaks, such as the phases of a step.

This is a branch and bound. A place is a rank or a host, and a seat is room there for its first piece, or its second,
and so on. A seat's height in a resource is the load of its place once that is filled so far. The cost of some seats
is the sum of their greatest heights.
"""

from typing import NamedTuple

import numpy as np

from optplan.models.common.arrays import Floats, Ints

_MOST_BRANCHES = 2000
_BETTER = 1 - 1e-12


class Spots(NamedTuple):
    """`places` has one entry for each piece. `proved` is false if the search for a lower `cost` was cut short."""

    cost: float
    places: Ints
    proved: bool


def best_spots(load: Floats, piece: Floats, floor: Floats, room: Ints, pieces: int, beat: float = np.inf) -> Spots:
    """The best places for the pieces, or none at an infinite cost if there is no room or no cost below `beat`.

    Args:
        load: Resources x places x the ranks of a place: what is there already.
        piece: Resources x the ranks of a place: what one piece adds.
        floor: Each resource's peak without the pieces.
        room: How many pieces each place can take.
    """
    places, heights = _seats(load, piece, floor, room, pieces, beat)
    best, chosen = beat, np.arange(0)
    branches = [(np.arange(len(places)), floor)]
    for _ in range(_MOST_BRANCHES):
        if not branches:
            break
        seats, least = branches.pop()
        seats, least = _narrowed(heights, seats, least, pieces, best)
        if len(seats) < pieces:
            continue
        raised = np.maximum(heights[seats], least)
        # Ties go to the earlier seat, which spreads the pieces out.
        cheapest = np.argsort(raised.sum(axis=1), kind="stable")[:pieces]
        if (cost := heights[seats[cheapest]].max(axis=0).sum()) < best:
            best, chosen = cost, seats[cheapest]
        if least.sum() < best * _BETTER:
            branches += _halves(raised, seats, least, raised[cheapest].max(axis=0))
    return Spots(float(best) if len(chosen) else np.inf, np.sort(places[chosen]), not branches)


def _seats(load: Floats, piece: Floats, floor: Floats, room: Ints, pieces: int, beat: float) -> tuple[Ints, Floats]:
    """The place and the heights of each seat that could be among the best."""
    places, heights = [], []
    usable = np.arange(len(room))
    count = 0
    for depth in range(1, pieces + 1):
        usable = usable[room[usable] >= depth]
        height = np.maximum((load[:, usable] + depth * piece[:, None]).max(axis=2).T, floor)
        keep = height.sum(axis=1) < beat
        usable = usable[keep]
        places.append(usable)
        heights.append(height[keep])
        if count < pieces <= count + len(usable):  # these would do, so a seat that costs as much is of no use
            beat = min(beat, np.concatenate(heights).max(axis=0).sum())
        count += len(usable)
        if not len(usable):
            break
    return np.concatenate(places), np.concatenate(heights)


def _narrowed(heights: Floats, seats: Ints, least: Floats, pieces: int, best: float) -> tuple[Ints, Floats]:
    """Raises each peak to what any `pieces` of the seats reach, and drops those that then cost too much, in turn."""
    while len(seats) >= pieces:
        least = np.maximum(least, np.partition(heights[seats], pieces - 1, axis=0)[pieces - 1])
        keep = np.maximum(heights[seats], least).sum(axis=1) < best * _BETTER
        if keep.all():
            break
        seats = seats[keep]
    return seats, least


def _halves(heights: Floats, seats: Ints, least: Floats, reached: Floats) -> list[tuple[Ints, Floats]]:
    """The peak that is least certain either stays below some height, or reaches the next one."""
    resource = int(np.argmax(reached - least))
    low = heights[:, resource] < (least[resource] + reached[resource]) / 2
    higher = least.copy()
    higher[resource] = heights[~low, resource].min()
    return [(seats, higher), (seats[low], least)]
