"""Plans and their bounds as lines: over solving time, over memory, and over world size."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from itertools import cycle, pairwise

from optplan.display.charts.chart import SERIES_COLOURS, Axis, Chart, Line, byte_unit, shortened
from optplan.display.summary import format_gap, format_ms, peak_bytes
from optplan.models.common.errors import InvalidInput
from optplan.result.priced_plan import PricedPlan

Points = list[tuple[float, float]]

_EARLIEST_SECONDS = 1e-3
_WIDEST_RATIO = 2.0  # first plans and bounds can be so far off that they would flatten all that follows
_RATIO_FOR_LOG = 20


class Resource(StrEnum):
    MEMORY = "memory"
    WORLD_SIZE = "world_size"


def progress_chart(plans: Mapping[str, PricedPlan]) -> Chart:
    lines = []
    for (name, plan), colour in zip(plans.items(), cycle(SERIES_COLOURS)):
        found, proved = _history(plan)
        label = f"{shortened(name) or 'plan'}, {format_ms(plan.critical_path_ms)} ms"
        lines.append(Line(label, colour, _steps(found), dots=[-1]))
        if proved:
            lines.append(Line(f"its bound, {format_ms(plan.lower_bound_ms)} ms", colour, _steps(proved), dashed=True))
    seconds, ms = zip(*(point for line in lines for point in line.points), strict=True)
    last = [line.points[-1][1] for line in lines]
    low, high = max(min(ms), min(last) / _WIDEST_RATIO), min(max(ms), max(last) * _WIDEST_RATIO)
    gap = f": gap {format_gap(plan.gap)}" if len(plans) == 1 and plan.lower_bound_ms else ""
    return Chart(
        f"Plan and lower bound while solving{gap}",
        _padded("seconds of solving", min(seconds) / 1.1, max(seconds) * 1.1, log=True),
        _padded("modelled critical path (ms)", low, high),
        lines,
        height=2.6,
    )


def trade_off_chart(series: Mapping[str, Sequence[PricedPlan]], against: Resource) -> Chart:
    plans = [plan for each in series.values() for plan in each]
    unit, size = byte_unit(max(map(peak_bytes, plans)))

    def position(plan: PricedPlan) -> float:
        return peak_bytes(plan) / size if against is Resource.MEMORY else plan.job.topology.world_size

    lines = []
    for (name, each), colour in zip(series.items(), cycle(SERIES_COLOURS)):
        points = sorted((position(plan), plan.critical_path_ms) for plan in each)
        lines.append(Line(shortened(name) or "best plan found", colour, points, dots=range(len(points))))
        if bounds := sorted((position(plan), plan.lower_bound_ms) for plan in each if plan.lower_bound_ms):
            lines.append(Line("its bound" if name else "lower bound", colour, bounds, dashed=True))
    xs, ms = zip(*(point for line in lines for point in line.points), strict=True)
    if against is Resource.MEMORY:
        noun = plans[0].job.topology.fast_memory.upper()
        x = _padded(f"{noun} used on the fullest rank ({unit})", min(xs), max(xs))
    else:
        noun = "world size"
        x = Axis("ranks", min(xs) / 1.15, max(xs) * 1.15, [(x, f"{x:,}") for x in sorted(set(xs))], log=True)
    label = "modelled critical path (ms)"
    is_wide = 0 < _RATIO_FOR_LOG * min(ms) < max(ms)
    y = _padded(label, min(ms), max(ms), log=True) if is_wide else Axis(label, 0, 1.08 * max(ms) or 1)
    return Chart(f"Critical path against {noun}", x, y, lines, height=2.6)


def _history(plan: PricedPlan) -> tuple[Points, Points]:
    """The best plan and the bound over time. Both end in the plan's own figures."""
    if plan.report is None:
        raise InvalidInput("this plan was not solved but given, so it has no progress to plot")
    end = max([plan.report.seconds, *(moment.seconds for moment in plan.report.history)])
    history = [*plan.report.history, (end, plan.critical_path_ms, plan.lower_bound_ms)]
    found = [(max(seconds, _EARLIEST_SECONDS), ms) for seconds, ms, _ in history if ms is not None]
    proved = [(max(seconds, _EARLIEST_SECONDS), bound) for seconds, _, bound in history if bound > 0]
    return found, proved if plan.lower_bound_ms else []


def _steps(points: Points) -> Points:
    return [points[0], *(corner for (_, y), after in pairwise(points) for corner in ((after[0], y), after))]


def _padded(label: str, low: float, high: float, log: bool = False) -> Axis:
    if log:
        factor = max((high / low) ** 0.04, 1.05)
        return Axis(label, low / factor, high * factor, log=True)
    margin = max(0.07 * (high - low), 0.002 * high) or 1
    return Axis(label, max(low - margin, 0), high + margin)
