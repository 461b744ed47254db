"""The sections of the report, and the page around them."""

from importlib.resources import files

from optplan.display.charts.curves import draw_progress
from optplan.display.charts.memory_bars import draw_memory
from optplan.display.charts.placement_map import draw_placement
from optplan.display.charts.timeline import draw_timeline, draw_timelines
from optplan.display.report.figure import as_figure
from optplan.display.saving import Saving, side_by_side, time_lines
from optplan.display.summary import (
    describe_job,
    describe_model,
    format_gap,
    format_ms,
    memory_grid,
    peak_bytes,
    phase_grid,
    summary_lines,
    table_grid,
)
from optplan.display.text import Grid, Printable, as_html, counted, escaped
from optplan.models.common.enums import Memory
from optplan.models.common.units import format_bytes
from optplan.result.priced_plan import PricedPlan
from optplan.solvers.control.settings import OPTIMAL_GAP

_MOST_ROWS_OPEN = 12


def page(plan: PricedPlan, against: PricedPlan | None, name: str, measured: Printable | None) -> str:
    style = files(__package__).joinpath("style.css").read_text(encoding="utf-8")
    title = escaped(f"Plan for {describe_job(plan.job)}")
    sections = [_section("Measured", "", measured._repr_html_())] if measured else []
    sections += [] if against is None else [_comparison(plan, against, name)]
    sections += [_time(plan), _memory(plan), _placement(plan), _search(plan), _inputs(plan)]
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{title}</title>
<style>
{style}</style>
</head>
<body>
<header>
<p class="brand">optplan</p>
<h1>{title}</h1>
<dl class="figures">{_figures(plan)}</dl>
</header>
{"".join(sections)}
</body>
</html>
"""


def _figures(plan: PricedPlan) -> str:
    memory = plan.job.topology.fast_memory
    has_bound = plan.lower_bound_ms > 0
    figures = {
        f"critical path, {plan.cost_model} model": f"{format_ms(plan.critical_path_ms)} ms",
        "lower bound, proved": f"{format_ms(plan.lower_bound_ms)} ms" if has_bound else "none",
        f"gap ({plan.status})": format_gap(plan.gap),
        f"peak {memory.upper()} on a rank": format_bytes(peak_bytes(plan)),
    }
    return "".join(f"<div><dt>{name}</dt><dd>{value}</dd></div>" for name, value in figures.items())


def _comparison(plan: PricedPlan, other: PricedPlan, name: str) -> str:
    saving = Saving.between(other, plan)
    parts = [as_html(time_lines(other, plan, saving, (name, "this plan")))]
    alike = other if saving is None else saving.old
    if describe_model(alike.job) == describe_model(plan.job):
        pair = {name: alike, "this plan": plan}
        parts += [as_figure(draw_timelines, pair), as_html([side_by_side(pair)])]
    return _section(f"Against {name}", "", *parts)


def _time(plan: PricedPlan) -> str:
    lead = "A step is a chain of phases. Each lasts until its busiest rank is done, and the other ranks wait."
    return _section("Time", lead, as_figure(draw_timeline, plan), _folded("phase", phase_grid(plan)))


def _memory(plan: PricedPlan) -> str:
    memories = [memory for memory in Memory if any(plan.price.used[memory])]
    charts = [as_figure(draw_memory, plan, memory) for memory in memories]
    lead = "Weights, optimizer state, caches and the buffers of a step."
    return _section("Memory", lead, *charts, _folded("rank", memory_grid(plan, full=True)))


def _placement(plan: PricedPlan) -> str:
    tables = table_grid(list(zip(plan.job.tables, plan.placements, strict=True)))
    lead = "Tables by the size of their weights. For what a table's other choices would cost, run optplan explain."
    return _section("Placement", lead, as_figure(draw_placement, plan), _folded("table", tables))


def _search(plan: PricedPlan) -> str:
    if plan.report is None:
        return ""
    charts = [as_figure(draw_progress, {"": plan})] if plan.report.history else []
    lines = summary_lines(plan)[2:]
    if any(ms and ms * (1 + OPTIMAL_GAP) < plan.critical_path_ms for _, ms, _ in plan.report.history):
        lines.append("In the end it gave up some time, within its tolerance, for less memory or fewer moved bytes")
    return _section("Search", " ".join(f"{line}." for line in lines), *charts)


def _inputs(plan: PricedPlan) -> str:
    job, topology = plan.job, plan.job.topology
    hosts = counted(topology.world_size // topology.local_world_size, "host")
    rows = [("cluster", f"{hosts} of {counted(topology.local_world_size, 'rank')}, {topology.device}")]
    if topology.pod_size > 1:
        rows.append(("pod_size", counted(topology.pod_size, "host")))
    for memory in Memory:
        if (capacity := plan.job.capacity(memory)).any():
            amounts = dict.fromkeys(map(format_bytes, (capacity.min(), capacity.max())))
            rows.append((f"usable {memory} per rank", " to ".join(amounts)))
    rows += [(key, f"{value / 1e9:,.4g} GB/s") for key, value in vars(topology).items() if key.endswith("_bandwidth")]
    rows += [
        ("calibration", "none" if topology.calibration is None else "measured by optplan calibrate"),
        ("perf model", job.perf_model.name),
        ("constraints", f"on {counted(len(job.constraints), 'table')}" if job.constraints else "none"),
        ("profile", f"of {counted(len(job.profile.by_name), 'table')}" if job.profile else "none"),
        ("fingerprint", plan.fingerprint),
    ]
    return _section("Inputs", "", f'<div class="inputs">{as_html([Grid(("input", "value"), "<<", rows)])}</div>')


def _section(heading: str, lead: str, *parts: str) -> str:
    paragraph = [f"<p>{escaped(lead)}</p>"] if lead else []
    return "\n".join([f"<section>\n<h2>{escaped(heading)}</h2>", *paragraph, *parts, "</section>\n"])


def _folded(noun: str, grid: Grid) -> str:
    state = " open" if len(grid.rows) <= _MOST_ROWS_OPEN else ""
    return f"<details{state}><summary>{counted(len(grid.rows), noun)} in figures</summary>{as_html([grid])}</details>"
