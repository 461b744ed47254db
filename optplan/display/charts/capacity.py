"""One job's figures against the size of its cluster."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from optplan.display.charts.style import DASHED, INK, MUTED, SERIES_COLOURS, byte_unit, finish
from optplan.display.summary import peak_bytes
from optplan.result.priced_plan import PricedPlan

_MARKS = {"*": ("o", 11, "smallest that fits"), "+": ("s", 14, "smallest without offloading")}


class Point(NamedTuple):
    """A cluster that has a plan. `marks` has "*" if it is the smallest, and "+" if the smallest without offloading."""

    plan: PricedPlan
    samples_per_gpu_second: float
    offloaded_bytes: int
    marks: str


def draw_capacity(figure: Figure | None, series: Mapping[str, Sequence[Point]], sizes: Sequence[int]) -> Figure:
    """`sizes` has every size that was tried, so that those without a plan show as gaps."""
    points = [point for each in series.values() for point in each]
    if figure is None:
        from matplotlib import pyplot  # it picks a backend for the screen, which a saved plot must not need

        figure = pyplot.figure()
    figure.set(size_inches=(9, 5.6), layout_engine="constrained")
    unit, size = byte_unit(max((max(peak_bytes(point.plan), point.offloaded_bytes) for point in points), default=0))
    models = " and ".join(sorted({point.plan.cost_model for point in points}))
    panels = {
        ("Critical path", f"ms, by the {models} model" if models else "ms"): lambda point: point.plan.critical_path_ms,
        ("Samples a second for each GPU", "thousands"): lambda point: point.samples_per_gpu_second / 1000,
        ("Memory of the fullest rank", unit): lambda point: peak_bytes(point.plan) / size,
        ("Weights offloaded", unit): lambda point: point.offloaded_bytes / size,
    }
    axes, colours = figure.subplots(2, 2).ravel(), dict(zip(series, cycle(SERIES_COLOURS)))
    for ax, ((title, y_label), value) in zip(axes, panels.items(), strict=True):
        for name, each in ((name, each) for name, each in series.items() if each):
            ranks, values = [point.plan.job.topology.world_size for point in each], list(map(value, each))
            ax.plot(ranks, values, color=colours[name], linewidth=1.8, marker="o", markersize=4, clip_on=False)
            if ax is axes[0]:
                ax.plot(ranks, [point.plan.lower_bound_ms or None for point in each], color=colours[name], **DASHED)
            for point, x, y in zip(each, ranks, values, strict=True):
                for marker, points_wide, _ in map(_MARKS.__getitem__, point.marks):
                    ax.plot(x, y, marker, color=colours[name], markersize=points_wide, fillstyle="none", clip_on=False)
        ax.set(
            xscale="log",
            xlim=(sizes[0] / 1.3, sizes[-1] * 1.3),
            ylim=(0, 1.1 * max(map(value, points), default=0) or 1),
        )
        ax.set_xticks(sizes, [f"{each:,}" for each in sizes])
        finish(ax, title, "ranks", y_label, [], grid=True)
    keys = [Line2D([], [], color=colour, linewidth=1.8, label=name) for name, colour in colours.items()]
    keys.append(Line2D([], [], color=MUTED, label="lower bound", **DASHED))
    keys += [
        Line2D([], [], color=MUTED, linestyle="", marker=marker, markersize=9, fillstyle="none", label=label)
        for marker, _, label in _MARKS.values()
    ]
    figure.legend(handles=keys, loc="outside lower center", ncols=5, frameon=False, fontsize=8.5, labelcolor=INK)
    return figure
