"""Draws a chart with matplotlib, and changes none of its global settings."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from optplan.display.charts.chart import FAINT, INK, MUTED, Axis, Boxes, Chart, Line
from optplan.models.common.errors import OptplanError

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

_WIDTH_INCHES = 9.0
_MARGIN_INCHES = 0.85
_LEGEND_ROW_INCHES = 0.2


class MissingExtra(OptplanError, ImportError):
    """matplotlib is not installed."""


def draw(chart: Chart, ax: "Axes | None") -> "Axes":
    labelled = sum(bool(layer.label) for layer in chart.layers)
    ax = _new_axes(max(chart.height, _LEGEND_ROW_INCHES * labelled)) if ax is None else ax
    handles = []
    for order, layer in enumerate(chart.layers, start=2):
        handle = _draw_boxes(ax, layer, order) if isinstance(layer, Boxes) else _draw_line(ax, layer, order)
        if layer.label:
            handles.append((handle, _literal(layer.label)))
    _set_axis(ax, "x", chart.x)
    _set_axis(ax, "y", chart.y)
    ax.set_title(_literal(chart.title), loc="left", color=INK, fontsize=11, fontweight="bold")
    ax.spines[["top", "right", "left"]].set_visible(False)
    ax.spines["bottom"].set_color(MUTED)
    ax.tick_params(which="both", colors=MUTED, labelcolor=INK, labelsize=8.5)
    ax.tick_params(which="both", left=False)
    if chart.y.ticks is None:
        ax.grid(axis="y", color=FAINT)
        ax.set_axisbelow(True)
    if handles:
        beside: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1.01, 1), "borderaxespad": 0}
        ax.legend(*zip(*handles, strict=True), **beside, frameon=False, fontsize=8.5, labelcolor=INK, handlelength=1.5)
    return ax


def _new_axes(height: float) -> "Axes":
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise MissingExtra("plots need matplotlib: in optplan's clone, pip install '.[notebooks]'") from error
    return pyplot.subplots(figsize=(_WIDTH_INCHES, height + _MARGIN_INCHES), layout="constrained")[1]


def _draw_boxes(ax: "Axes", layer: Boxes, order: int) -> "Artist":
    from matplotlib.collections import PolyCollection
    from matplotlib.colors import to_rgba
    from matplotlib.patches import Patch

    corners = [[(x, y), (x + w, y), (x + w, y + h), (x, y + h)] for x, y, w, h, *_ in layer.boxes]
    colours = [to_rgba(layer.colour, box.opacity) for box in layer.boxes]
    # Smoothed edges would show as seams between the bars of neighbouring ranks.
    boxes = PolyCollection(
        corners, facecolors=colours, linewidths=0, antialiased=False, label=layer.label, zorder=order
    )
    ax.add_collection(boxes, autolim=False)
    return Patch(color=layer.colour)


def _draw_line(ax: "Axes", line: Line, order: int) -> "Artist":
    style: dict[str, Any] = {"linestyle": (0, (4, 2.5)), "linewidth": 1.1} if line.dashed else {"linewidth": 1.8}
    if line.dots:
        style |= {"marker": "o", "markersize": 5, "markevery": list(line.dots)}
    x, y = zip(*line.points, strict=True)
    return ax.plot(x, y, color=line.colour, label=line.label, zorder=order, scalex=False, scaley=False, **style)[0]


def _set_axis(ax: "Axes", name: str, axis: Axis) -> None:
    from matplotlib.ticker import NullLocator

    start, end = axis.start, axis.end
    # Plots that share an axis, to be compared, must all stay in view.
    if any(other is not ax and other.has_data() for other in getattr(ax, f"get_shared_{name}_axes")().get_siblings(ax)):
        ends = start, end, *getattr(ax, f"get_{name}lim")()
        start, end = sorted((min(ends), max(ends)), reverse=start > end)
    ax.set(**{f"{name}scale": "log" if axis.log else "linear"})
    ruler = ax.xaxis if name == "x" else ax.yaxis
    if axis.ticks is not None or axis.log:
        marks = replace(axis, start=start, end=end).marks()
        ruler.set_ticks([place for place, _ in marks], [_literal(label) for _, label in marks])
    ruler.set_minor_locator(NullLocator())
    ruler.set_label_text(axis.label, color=MUTED, fontsize=9)
    ax.set(**{f"{name}lim": (start, end)})


def _literal(text: str) -> str:
    """Stops matplotlib from typesetting what lies between two dollar signs."""
    return text.replace("$", r"\$")
