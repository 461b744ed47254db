"""The look that all charts share. It is set on their own axes, and never in matplotlib's global settings."""

from collections.abc import Sequence
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from optplan.display.text import printable
from optplan.models.common.enums import ShardingType

Target = Axes | Figure | None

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

DASHED: dict[str, Any] = {"linestyle": (0, (4, 2.5)), "linewidth": 1.1}

_LONGEST_LABEL = 32


def axes_on(target: Target, inches: float, legend_rows: int = 0) -> Axes:
    """Returns the axes that were given, or else makes some of this height, on the given figure or a new one."""
    if isinstance(target, Axes):
        return target
    if target is None:
        from matplotlib import pyplot  # it picks a backend for the screen, which the report must not need

        target = pyplot.figure()
    target.set(size_inches=(9, max(inches, 0.2 * legend_rows) + 0.85), layout_engine="constrained")
    return target.add_subplot()


def finish(ax: Axes, title: str, x_label: str, y_label: str, legend: Sequence[Artist], grid: bool = False) -> Axes:
    ax.set_title(title, loc="left", color=INK, fontsize=11, fontweight="bold")
    ax.set_xlabel(x_label, color=MUTED, fontsize=9)
    ax.set_ylabel(y_label, color=MUTED, fontsize=9)
    ax.spines[["top", "right", "left"]].set_visible(False)
    ax.spines["bottom"].set_color(MUTED)
    ax.tick_params(colors=MUTED, labelcolor=INK, labelsize=8.5, left=False)
    ax.minorticks_off()
    if grid:
        ax.grid(axis="y", color=FAINT)
        ax.set_axisbelow(True)
    labels = [literal(str(handle.get_label())) for handle in legend]
    beside: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1.01, 1), "borderaxespad": 0}
    if legend:
        ax.legend(legend, labels, **beside, frameon=False, fontsize=8.5, labelcolor=INK, handlelength=1.5)
    return ax


def literal(text: str) -> str:
    """Stops matplotlib from typesetting what lies between two dollar signs."""
    return text.replace("$", r"\$")


def shortened(name: str) -> str:
    """Cuts the middle out of a long name, since such names tend to differ at one end."""
    name, half = printable(name), _LONGEST_LABEL // 2
    return name if len(name) <= _LONGEST_LABEL else f"{name[: half - 1]}…{name[-half:]}"


def byte_unit(largest: float) -> tuple[str, int]:
    power = sum(largest >= 2 * 1024**power for power in range(1, 6))
    return ("B", "KiB", "MiB", "GiB", "TiB", "PiB")[power], 1024**power


def fit(ax: Axes, x: tuple[float, float], y: tuple[float, float]) -> None:
    """Shows just these ranges. Unlike fixed limits, they also keep in view any other chart that shares an axis."""
    ax.dataLim.intervalx, ax.dataLim.intervaly = x, y
    ax.margins(0)
