"""Plans and their bounds as lines: over solving time, over memory, and over world size."""

from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum
from itertools import cycle
from typing import Any

from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import LogLocator

from optplan.display.charts.style import DASHED, SERIES_COLOURS, Target, axes_on, byte_unit, finish, shortened
from optplan.display.summary import format_gap, format_ms, peak_bytes
from optplan.models.common.errors import InvalidInput
from optplan.result.priced_plan import PricedPlan

Points = list[tuple[float, float]]

_EARLIEST_SECONDS = 1e-3
_WIDEST_RATIO = 2.0  # first plans and bounds can be so far off that they would flatten all that follows
_RATIO_FOR_LOG = 20
_SOLID: dict[str, Any] = {"linewidth": 1.8, "marker": "o", "markersize": 5}


class Resource(StrEnum):
    MEMORY = "memory"
    WORLD_SIZE = "world_size"


def draw_progress(target: Target, plans: Mapping[str, PricedPlan]) -> Axes:
    histories = [_history(plan) for plan in plans.values()]
    ax, lines = axes_on(target, 2.6, legend_rows=2 * len(plans)), []
    for (name, plan), (found, proved), colour in zip(plans.items(), histories, cycle(SERIES_COLOURS)):
        label = f"{shortened(name) or 'plan'}, {format_ms(plan.critical_path_ms)} ms"
        lines += ax.step(*zip(*found, strict=True), where="post", color=colour, label=label, markevery=[-1], **_SOLID)
        if proved:
            label = f"its bound, {format_ms(plan.lower_bound_ms)} ms"
            lines += ax.step(*zip(*proved, strict=True), where="post", color=colour, label=label, **DASHED)
    last = [points[-1][1] for history in histories for points in history if points]
    ax.dataLim.intervaly = max(ax.dataLim.y0, min(last) / _WIDEST_RATIO), min(ax.dataLim.y1, max(last) * _WIDEST_RATIO)
    ax.ticklabel_format(axis="y", useOffset=False)
    ax.set_xscale("log")
    _mark_plainly(ax.xaxis)
    gap = f": gap {format_gap(plan.gap)}" if len(plans) == 1 and plan.lower_bound_ms else ""
    return finish(
        ax, f"Plan and lower bound while solving{gap}", "seconds of solving", ms_label(plans.values()), lines, grid=True
    )


def draw_trade_off(target: Target, series: Mapping[str, Sequence[PricedPlan]], against: Resource) -> Axes:
    plans = [plan for each in series.values() for plan in each]
    unit, size = byte_unit(max(map(peak_bytes, plans)))

    def position(plan: PricedPlan) -> float:
        return peak_bytes(plan) / size if against is Resource.MEMORY else plan.job.topology.world_size

    ax, lines = axes_on(target, 2.6, legend_rows=2 * len(series)), []
    for (name, each), colour in zip(series.items(), cycle(SERIES_COLOURS)):
        points = sorted((position(plan), plan.critical_path_ms) for plan in each)
        label = shortened(name) or "best plan found"
        lines += ax.plot(*zip(*points, strict=True), color=colour, label=label, **_SOLID)
        if bounds := sorted((position(plan), plan.lower_bound_ms) for plan in each if plan.lower_bound_ms):
            label = "its bound" if name else "lower bound"
            lines += ax.plot(*zip(*bounds, strict=True), color=colour, label=label, **DASHED)
    if 0 < _RATIO_FOR_LOG * ax.dataLim.y0 < ax.dataLim.y1:
        ax.set_yscale("log")
        _mark_plainly(ax.yaxis)
    else:
        ax.dataLim.y0 = 0
        lines[0].sticky_edges.y.append(0)
    if against is Resource.MEMORY:
        noun = plans[0].job.topology.fast_memory.upper()
        x_label = f"{noun} used on the fullest rank ({unit})"
    else:
        noun, x_label, sizes = "world size", "ranks", sorted(set(map(position, plans)))
        ax.set_xscale("log")
        ax.set_xticks(sizes, [f"{size:,}" for size in sizes])
    return finish(ax, f"Critical path against {noun}", x_label, ms_label(plans), lines, grid=True)


def ms_label(plans: Iterable[PricedPlan]) -> str:
    models = sorted({plan.cost_model for plan in plans})
    return f"critical path (ms), {' and '.join(models)} model{'s' if len(models) > 1 else ''}"


def _history(plan: PricedPlan) -> tuple[Points, Points]:
    """Returns the best plan and the bound over time. Both end in the plan's own figures."""
    if plan.report is None:
        raise InvalidInput("this plan was not solved but given, so it has no progress to plot")
    end = max([plan.report.seconds, *(moment.seconds for moment in plan.report.history)])
    history = [*plan.report.history, (end, plan.critical_path_ms, plan.lower_bound_ms)]
    found = [(max(seconds, _EARLIEST_SECONDS), ms) for seconds, ms, _ in history if ms is not None]
    proved = [(max(seconds, _EARLIEST_SECONDS), bound) for seconds, _, bound in history if bound > 0]
    return found, proved if plan.lower_bound_ms else []


def _mark_plainly(axis: Axis) -> None:
    """Marks a logarithmic axis with numbers such as 0.3, in place of powers of ten."""
    axis.set_major_locator(LogLocator(subs=(1, 3), numticks=20))
    axis.set_major_formatter("{x:,g}")
