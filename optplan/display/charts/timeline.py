"""The critical path, as what each rank does during one step."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import accumulate, cycle

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from optplan.display.charts.bars import Box, draw_boxes, mark_ranks, rank_bars
from optplan.display.charts.style import (
    DASHED,
    FAINT,
    INK,
    MUTED,
    SERIES_COLOURS,
    TYPE_COLOURS,
    Target,
    axes_on,
    finish,
    fit,
    literal,
    shortened,
)
from optplan.display.summary import format_ms
from optplan.models.step.phases import Phase, Stage
from optplan.result.priced_plan import PricedPlan

_OTHER = "other phases"
_COLOURS: dict[str, str] = {
    Stage.INPUT_DIST: "#b8a27a",
    Stage.PREFETCH: "#8c5a3c",
    Stage.FORWARD_COMPUTE: "#8793a6",
    Stage.FORWARD_COMMS: "#7fcdbb",
    Stage.BACKWARD_COMMS: "#1b7f79",
    Stage.BACKWARD_COMPUTE: "#46536a",
    _OTHER: MUTED,
    **{f"{kind} comms": colour for kind, colour in TYPE_COLOURS.items()},
}
_BACKWARD = (Stage.BACKWARD_COMMS, Stage.BACKWARD_COMPUTE)
_GAP = 0.16


def draw_timeline(target: Target, plan: PricedPlan, name: str = "Critical path") -> Axes:
    world_size, total = plan.job.topology.world_size, plan.critical_path_ms
    phases = [phase for phase in plan.phases if phase.ms]
    starts = list(accumulate((phase.ms for phase in phases), initial=0.0))
    groups: dict[str, list[tuple[Phase, float]]] = defaultdict(list)
    for group, phase, start in zip(_groups(phases), phases, starts, strict=False):
        groups[group].append((phase, start))

    ax = axes_on(target, min(max(0.26 * world_size, 1.0), 3.8), legend_rows=len(groups) + 2)
    idle = max(total - sum(sum(phase.rank_ms) for phase in phases) / world_size, 0) / (total or 1)
    ground = [Box(0, bar.start, total, bar.thickness) for bar in rank_bars([0] * world_size, _GAP)]
    legend: list[Artist] = [draw_boxes(ax, ground, FAINT, f"waiting, {idle:.0%} of all ranks' time")]
    spare_colours = cycle(SERIES_COLOURS)
    for group, members in groups.items():
        bars = [bar for phase, start in members for bar in _bars(phase, start)]
        label = f"{group}, {format_ms(sum(phase.ms for phase, _ in members))} ms"
        legend.append(draw_boxes(ax, bars, _COLOURS.get(group) or next(spare_colours), label))
    if turn := next((start for phase, start in zip(phases, starts, strict=False) if phase.stage in _BACKWARD), None):
        legend.append(ax.axvline(turn, color=INK, label="backward begins", **DASHED))
    mark_ranks(ax.yaxis, world_size)
    fit(ax, x=(0, total or 1), y=(-0.5, world_size - 0.5))
    ax.yaxis.set_inverted(True)
    x_label = f"time of the embeddings in one step (ms), by the {plan.cost_model} model"
    return finish(ax, f"{name}: {format_ms(total)} ms (modelled)", x_label, "rank", legend)


def draw_timelines(figure: Figure, plans: Mapping[str, PricedPlan]) -> None:
    """Draws plans one above the other, on one time axis."""
    figure.set(size_inches=(9, 2.9 * len(plans)), layout_engine="constrained")
    for ax, (name, plan) in zip(figure.subplots(len(plans), sharex=True), plans.items(), strict=True):
        draw_timeline(ax, plan, literal(shortened(name))).label_outer()


def _groups(phases: list[Phase]) -> list[str]:
    """Names each phase's entry in the legend. Of a perf model's own phases, only the longest get a colour each."""
    groups = [
        f"{phase.sharding_type} comms" if phase.sharding_type else phase.stage or shortened(phase.name)
        for phase in phases
    ]
    unknown: dict[str, float] = defaultdict(float)
    for phase, group in zip(phases, groups, strict=True):
        if group not in _COLOURS:
            unknown[group] += phase.ms
    named = {*_COLOURS, *sorted(unknown, key=unknown.__getitem__)[-len(SERIES_COLOURS) :]}
    return [group if group in named else _OTHER for group in groups]


def _bars(phase: Phase, start: float) -> list[Box]:
    whole = format_ms(phase.ms)
    return [
        Box(start, bar.start, ms, bar.thickness, f"{phase.name}: {format_ms(ms)} of {whole} ms on {bar.where}")
        for bar in rank_bars(phase.rank_ms, _GAP)
        if (ms := phase.rank_ms[bar.rank])
    ]
