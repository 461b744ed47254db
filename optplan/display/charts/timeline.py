"""The critical path, as what each rank does during one step."""

from collections import defaultdict
from itertools import cycle

from optplan.display.charts.chart import (
    FAINT,
    INK,
    MUTED,
    SERIES_COLOURS,
    TYPE_COLOURS,
    Axis,
    Box,
    Boxes,
    Chart,
    Line,
    rank_axis,
    rank_bars,
    shortened,
)
from optplan.display.summary import format_ms
from optplan.models.common.enums import ShardingType
from optplan.models.step.phases import Phase
from optplan.result.priced_plan import PricedPlan

_OTHER = "other phases"
_COLOURS = {
    "input dist": "#b8a27a",
    "prefetch": "#8c5a3c",
    "forward compute": "#8793a6",
    "backward compute": "#46536a",
    _OTHER: MUTED,
    **{f"{kind} comms": colour for kind, colour in TYPE_COLOURS.items()},
}
_GAP = 0.16


def timeline_chart(plan: PricedPlan) -> Chart:
    world_size, total = plan.job.topology.world_size, plan.critical_path_ms
    phases = [phase for phase in plan.phases if phase.ms]
    bars: dict[str, list[Box]] = defaultdict(list)
    spent: dict[str, float] = defaultdict(float)
    starts = {}
    clock = 0.0
    for phase, group in zip(phases, _groups(phases), strict=True):
        starts[phase.name] = clock
        bars[group] += _bars(phase, clock)
        spent[group] += phase.ms
        clock += phase.ms

    spare = cycle(SERIES_COLOURS)
    idle = total - sum(sum(phase.rank_ms) for phase in phases) / world_size
    lanes = [Box(0, bar.start, total, bar.thickness) for bar in rank_bars([0] * world_size, _GAP)]
    layers: list[Boxes | Line] = [Boxes(f"waiting, {max(idle, 0) / (total or 1):.0%} of all ranks' time", FAINT, lanes)]
    for group, boxes in bars.items():
        layers.append(Boxes(f"{group}, {format_ms(spent[group])} ms", _COLOURS.get(group) or next(spare), boxes))
    if turn := next((start for name, start in starts.items() if name.startswith("backward")), None):
        layers.append(Line("backward begins", INK, [(turn, -0.5), (turn, world_size - 0.5)], dashed=True))
    return Chart(
        f"Critical path: {format_ms(total)} ms (modelled)",
        Axis("time in one step (ms)", 0, total or 1),
        rank_axis(world_size, downwards=True),
        layers,
        height=min(max(0.26 * world_size, 1.0), 3.8),
    )


def _groups(phases: list[Phase]) -> list[str]:
    """What each phase is called in the legend. A perf model may have more phases than there are colours."""
    groups = [_group(phase.name) for phase in phases]
    unknown: dict[str, float] = defaultdict(float)
    for phase, group in zip(phases, groups, strict=True):
        if group not in _COLOURS:
            unknown[group] += phase.ms
    named = {*_COLOURS, *sorted(unknown, key=unknown.__getitem__)[-len(SERIES_COLOURS) :]}
    return [group if group in named else _OTHER for group in groups]


def _group(phase: str) -> str:
    stage = phase.partition(" (")[0]
    if stage in ("forward comms", "backward comms"):
        for kind in ShardingType:
            if phase.endswith(f", {kind})"):
                return f"{kind} comms"
    return stage if stage in _COLOURS else shortened(phase)


def _bars(phase: Phase, start: float) -> list[Box]:
    whole = format_ms(phase.ms)
    return [
        Box(start, bar.start, ms, bar.thickness, f"{phase.name}: {format_ms(ms)} of {whole} ms on {bar.where}")
        for bar in rank_bars(phase.rank_ms, _GAP)
        if (ms := phase.rank_ms[bar.rank])
    ]
