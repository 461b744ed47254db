"""A plot as plain data, which matplotlib draws in a notebook and the report draws as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from optplan.display.text import printable
from optplan.models.common.enums import ShardingType

INK = "#1f2937"
MUTED = "#6b7280"
FAINT = "#e9ebef"

# Okabe and Ito's colours, which stay apart for colour-blind readers, with a violet in place of their yellow.
TYPE_COLOURS = {
    ShardingType.TABLE_WISE: "#56b4e9",
    ShardingType.COLUMN_WISE: "#0072b2",
    ShardingType.TABLE_COLUMN_WISE: "#8b6fd6",
    ShardingType.ROW_WISE: "#e69f00",
    ShardingType.TABLE_ROW_WISE: "#d55e00",
    ShardingType.GRID_SHARD: "#cc79a7",
    ShardingType.DATA_PARALLEL: "#009e73",
}
SERIES_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#8b6fd6")

_MOST_ROUND_TICKS = 7
_MOST_RANK_TICKS = 16
_MOST_RANKS_APART = 24
_MOST_BARS = 256
_LONGEST_LABEL = 32


class Box(NamedTuple):
    """A rectangle, in the units of the axes. `note` is what a pointer on it shows, where there is a pointer."""

    x: float
    y: float
    width: float
    height: float
    note: str = ""
    opacity: float = 1.0


@dataclass(frozen=True)
class Boxes:
    label: str
    colour: str
    boxes: Sequence[Box]


@dataclass(frozen=True)
class Line:
    """One without a label is left out of the legend. `dots` are the positions in `points` that are marked."""

    label: str
    colour: str
    points: Sequence[tuple[float, float]]
    dashed: bool = False
    dots: Sequence[int] = ()


@dataclass(frozen=True)
class Axis:
    """It runs from `start`, at the left or the bottom, to `end`. Without `ticks`, round numbers are marked."""

    label: str
    start: float
    end: float
    ticks: Sequence[tuple[float, str]] | None = None
    log: bool = False

    def marks(self) -> Sequence[tuple[float, str]]:
        if self.ticks is not None:
            return self.ticks
        low, high = sorted((self.start, self.end))
        if self.log and high > 5 * low:
            leads = (1,) if high > 1000 * low else (1, 3) if high > 100 * low else (1, 2, 5)
            powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)))
            places = [lead * 10.0**power for power in powers for lead in leads]
        else:
            decade = 10.0 ** math.floor(math.log10((high - low) / _MOST_ROUND_TICKS))
            step = next(n * decade for n in (1, 2, 5, 10, 20) if n * decade * _MOST_ROUND_TICKS >= high - low)
            places = [step * n for n in range(math.ceil(low / step), math.floor(high / step) + 1)]
        return [(place, f"{place:,.8g}") for place in places if low <= place <= high]


@dataclass(frozen=True)
class Chart:
    """Later layers cover earlier ones. `height` is that of the area between the axes, in inches."""

    title: str
    x: Axis
    y: Axis
    layers: Sequence[Boxes | Line]
    height: float = 2.4


class RankBar(NamedTuple):
    """The rank whose value a bar shows, the bar's extent on the rank axis, and its ranks in words."""

    rank: int
    start: float
    thickness: float
    where: str


def rank_axis(world_size: int, downwards: bool = False) -> Axis:
    step = 1
    most = _MOST_RANK_TICKS if world_size <= 128 else _MOST_RANK_TICKS // 2  # longer numbers need more room
    while world_size > step * most:
        step *= 2
    ends = (world_size - 0.5, -0.5) if downwards else (-0.5, world_size - 0.5)
    return Axis("rank", *ends, [(rank, str(rank)) for rank in range(0, world_size, step)])


def rank_bars(values: ArrayLike, gap: float, merge: bool = True) -> list[RankBar]:
    """Given a value for each rank, the bars that show them along a rank axis.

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


def shortened(name: str) -> str:
    """Keeps both ends, since long names tend to differ at one of them."""
    name, half = printable(name), _LONGEST_LABEL // 2
    return name if len(name) <= _LONGEST_LABEL else f"{name[: half - 1]}…{name[-half:]}"


def byte_unit(largest: float) -> tuple[str, int]:
    power = sum(largest >= 2 * 1024**power for power in range(1, 6))
    return ("B", "KiB", "MiB", "GiB", "TiB", "PiB")[power], 1024**power
