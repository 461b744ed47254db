"""Compares the plan in a log with optplan's, as text and as figures."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean, median
from typing import Any

from optplan.analysis.difference import diff
from optplan.audit.rebuild import LoggedPlan
from optplan.display.summary import describe_size, format_gap, format_ms, peak_bytes
from optplan.display.text import Block, Grid
from optplan.models.common.units import format_bytes
from optplan.models.costs.pricing import price
from optplan.models.costs.registry import cost_model_of
from optplan.plan import Plan

_RELATIVE_TOLERANCE = 0.05
_HOW_TO_MEASURE = (
    "Measure the traffic with `optplan.torchrec.profile_batches(model, batches)` or `optplan profile`, "
    "and pass the profile's file as --profile."
)


def audit_figures(logged: LoggedPlan, ours: Plan) -> dict[str, Any]:
    """Returns what `--json` prints. Times are modelled, and `saving` is a fraction of the logged critical path.

    Where no table's traffic is known, `ours` is the logged plan, and there is neither a saving nor a bound.
    """
    theirs = logged.plan
    return {
        "tables": len(theirs),
        "world_size": theirs.job.topology.world_size,
        "printed_critical_path_ms": logged.printed_critical_path_ms,
        "logged_critical_path_ms": theirs.critical_path_ms,
        "critical_path_ms": ours.critical_path_ms,
        "lower_bound_ms": ours.lower_bound_ms if logged.knows_traffic else None,
        "saving": _saving(theirs.critical_path_ms, ours.critical_path_ms) if logged.knows_traffic else None,
        "unknown_traffic": list(logged.unknown_traffic),
        "if_unknown_traffic_is_typical": _with_typical_traffic(logged, ours),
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
        causes = "other traffic, hardware figures" if job.profile else "other hardware figures"
        yield f"They differ because the log's planner had {causes} or another time model."
    if logged.overflow:
        yield f"By what FBGEMM allocates, it does not fit: {logged.overflow}."
    yield ""
    yield "Inferred or assumed (--topology and --optimizer replace the guesses):"
    yield from (f"  - {assumption}" for assumption in logged.assumptions)


def saving_blocks(logged: LoggedPlan, ours: Plan) -> Iterator[Block]:
    """Sets the two plans side by side and states the saving, or says why none can be stated."""
    if not logged.knows_traffic:
        yield (
            "Every pooling factor in the log is TorchRec's default of 1, so the job's traffic is unknown, and a plan "
            "for that guess may be slower than the one in use. optplan keeps the log's plan, and promises nothing."
        )
        yield _HOW_TO_MEASURE
        return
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
    if typical := figures["if_unknown_traffic_is_typical"]:
        unknown, saving = logged.unknown_traffic, typical["saving"]
        yield (
            f"That assumes one id a bag for {len(unknown):,} of the {len(theirs):,} tables, such as {unknown[0]!r}, "
            "which is also what TorchRec logs when it is given no pooling factor. If they get "
            f"{typical['pooling_factor']:.3g}, the median of the others, optplan's critical path is "
            f"{abs(saving):.1%} {'shorter' if saving >= 0 else 'longer'} than the log's."
        )
        yield _HOW_TO_MEASURE


def _saving(theirs_ms: float, ours_ms: float) -> float:
    return 1 - ours_ms / theirs_ms if theirs_ms else 0.0


def _with_typical_traffic(logged: LoggedPlan, ours: Plan) -> dict[str, float] | None:
    """Prices both plans again, with the known tables' median pooling factor for the tables of unknown traffic."""
    job, unknown = logged.plan.job, set(logged.unknown_traffic)
    if not (unknown and logged.knows_traffic):
        return None
    factor = median(fmean(table.pooling_factors) for table in job.tables if table.name not in unknown)
    tables = [
        replace(table, pooling_factors=(factor,) * len(table.feature_names)) if table.name in unknown else table
        for table in job.tables
    ]
    typical = cost_model_of(replace(job, tables=tuple(tables)))
    times = (price(typical, plan.placements).critical_path_ms for plan in (logged.plan, ours))
    return {"pooling_factor": factor, "saving": _saving(*times)}


def _total(plan: Plan, word: str) -> float:
    return sum(phase.ms for phase in plan.phases if word in phase.name.partition("(")[0])
