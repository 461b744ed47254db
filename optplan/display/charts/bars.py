"""Bars along an axis of ranks, which stay few however many ranks there are."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_rgba
from matplotlib.patches import Patch
from numpy.typing import ArrayLike

_MOST_RANKS_APART = 24
_MOST_BARS = 256


class Box(NamedTuple):
    """A rectangle, in the units of the axes. In the report, pointing at it shows its `note`."""

    x: float
    y: float
    width: float
    height: float
    note: str = ""
    opacity: float = 1.0


class RankBar(NamedTuple):
    """A bar's place on the rank axis. It shows the value of `rank`, and `where` says in words what it stands for."""

    rank: int
    start: float
    thickness: float
    where: str


def rank_bars(values: ArrayLike, gap: float, merge: bool = True) -> list[RankBar]:
    """Lays out the bars that show a value for each rank.

    Few ranks stand `gap` apart. Of very many, a bar shows the highest of several, so that no peak falls between two
    pixels. With `merge`, equal neighbours share a bar, which keeps the drawing small.
    """
    values = np.asarray(values)
    if len(values) <= _MOST_RANKS_APART:
        return [RankBar(rank, rank - (1 - gap) / 2, 1 - gap, f"rank {rank}") for rank in range(len(values))]
    firsts = np.arange(0, len(values), -(-len(values) // _MOST_BARS))
    if merge:
        firsts = firsts[np.diff(np.maximum.reduceat(values, firsts), prepend=-1) != 0]
    bars = []
    for first, end in pairwise([*firsts.tolist(), len(values)]):
        rank = first + int(values[first:end].argmax())
        which = "each" if merge and not np.ptp(values[first:end]) else f"rank {rank}, the highest"
        where = f"{which} of ranks {first}-{end - 1}" if end > first + 1 else f"rank {rank}"
        bars.append(RankBar(rank, first - 0.5, end - first, where))
    return bars


def draw_boxes(ax: Axes, boxes: Sequence[Box], colour: str, label: str = "") -> Patch:
    """Draws rectangles as one artist, which is far quicker than `Axes.bar`, and returns their key for the legend."""
    corners = [[(x, y), (x + w, y), (x + w, y + h), (x, y + h)] for x, y, w, h, *_ in boxes]
    colours = [to_rgba(colour, box.opacity) for box in boxes]
    # Smoothed edges would show as seams between the bars of neighbouring ranks.
    drawn = PolyCollection(corners, facecolors=colours, linewidths=0, antialiased=False, label=label)
    drawn.notes = [box.note for box in boxes]  # type: ignore[attr-defined]
    ax.add_collection(drawn)
    return Patch(color=colour, label=label)


def mark_ranks(axis: Axis, world_size: int) -> None:
    most = 16 if world_size <= 128 else 8  # longer numbers need more room
    axis.set_ticks(range(0, world_size, 2 ** ((world_size - 1) // most).bit_length()))
