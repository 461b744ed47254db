"""Compares the plan in a log with optplan's, as text and as figures."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from optplan.analysis.difference import diff
from optplan.audit.rebuild import LoggedPlan
from optplan.display.summary import describe_size, format_gap, format_ms, peak_bytes
from optplan.display.text import Block, Grid
from optplan.models.common.units import format_bytes
from optplan.plan import Plan

_RELATIVE_TOLERANCE = 0.05


def audit_figures(logged: LoggedPlan, ours: Plan) -> dict[str, Any]:
    """Returns what `--json` prints. Times are modelled, and `saving` is a fraction of the logged critical path."""
    theirs = logged.plan
    return {
        "tables": len(theirs),
        "world_size": theirs.job.topology.world_size,
        "printed_critical_path_ms": logged.printed_critical_path_ms,
        "logged_critical_path_ms": theirs.critical_path_ms,
        "critical_path_ms": ours.critical_path_ms,
        "lower_bound_ms": ours.lower_bound_ms,
        "saving": 1 - ours.critical_path_ms / theirs.critical_path_ms if theirs.critical_path_ms else 0.0,
        "moved_bytes": diff(theirs, ours).moved_bytes,
        "logged_plan_overflow": logged.overflow,
        "assumptions": list(logged.assumptions),
    }


def logged_blocks(logged: LoggedPlan) -> Iterator[Block]:
    """Describes the logged plan and the assumptions behind it, which are known before the solver runs."""
    job, priced, printed = logged.plan.job, logged.plan.critical_path_ms, logged.printed_critical_path_ms
    yield f"The log's plan: {describe_size(job)}, batch size {job.batch_size:,}"
    yield f"Its critical path is {format_ms(priced)} ms (modelled)" + (
        f"; the log says {format_ms(printed)} ms" if printed else ""
    )
    if printed and abs(priced / printed - 1) > _RELATIVE_TOLERANCE:
        yield "They differ because the log's planner had other hardware figures or another time model."
    if logged.overflow:
        yield f"By what FBGEMM allocates, it does not fit: {logged.overflow}."
    yield ""
    yield "Inferred or assumed (--topology and --optimizer replace the guesses):"
    yield from (f"  - {assumption}" for assumption in logged.assumptions)


def saving_blocks(logged: LoggedPlan, ours: Plan) -> Iterator[Block]:
    theirs, figures = logged.plan, audit_figures(logged, ours)
    rows = [
        (title, *map(format_ms, pair))
        for title, pair in {
            "compute ms": [_total(plan, "compute") for plan in (theirs, ours)],
            "comms ms": [_total(plan, "comms") for plan in (theirs, ours)],
            "critical path ms": [plan.critical_path_ms for plan in (theirs, ours)],
        }.items()
    ]
    memory = theirs.job.topology.fast_memory
    rows.append((f"fullest rank's {memory}", *(format_bytes(peak_bytes(plan)) for plan in (theirs, ours))))
    counts = [Counter(placement.sharding_type for placement in plan.placements) for plan in (theirs, ours)]
    rows += [(f"{kind} tables", *(f"{count[kind]:,}" for count in counts)) for kind in counts[0] + counts[1]]
    yield Grid(("", "log", "optplan"), "<>>", rows)
    saved = theirs.critical_path_ms - ours.critical_path_ms
    if saved > 0:
        yield (
            f"optplan's plan saves {format_ms(saved)} ms a step, {figures['saving']:.1%} of the critical path "
            f"(modelled), and moves {format_bytes(figures['moved_bytes'])}."
        )
    else:
        yield "optplan found no faster plan that fits."
    if ours.lower_bound_ms:
        yield f"No plan that it considers takes under {format_ms(ours.lower_bound_ms)} ms (gap {format_gap(ours.gap)})."


def _total(plan: Plan, word: str) -> float:
    return sum(phase.ms for phase in plan.phases if word in phase.name.partition("(")[0])
