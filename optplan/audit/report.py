"""Compares the plan in a log with optplan's, as text and as figures."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean, median
from typing import Any

from optplan.analysis.difference import diff
from optplan.audit.rebuild import LoggedPlan
from optplan.display.saving import Saving, side_by_side
from optplan.display.summary import describe_model, describe_size, format_gap, format_ms
from optplan.display.text import Block
from optplan.models.common.units import format_bytes
from optplan.plan import Plan, priced_plan

_RELATIVE_TOLERANCE = 0.05
_HOW_TO_MEASURE = (
    "Measure the traffic with `optplan.torchrec.profile_batches(model, batches)` or `optplan profile`, "
    "and pass the profile's file as --profile."
)


def audit_figures(logged: LoggedPlan, ours: Plan) -> dict[str, Any]:
    """Returns what `--json` prints. `saving` is a part of the logged plan's critical path, both by `cost_model`.

    Where no table's traffic is known, `ours` is the logged plan, and there is neither a saving nor a bound.
    """
    theirs, saving = logged.plan, Saving(logged.plan, ours)
    return {
        "tables": len(theirs),
        "world_size": theirs.job.topology.world_size,
        "printed_critical_path_ms": logged.printed_critical_path_ms,
        "checked_critical_path_ms": logged.checked_critical_path_ms,
        "cost_model": ours.cost_model,
        "logged_critical_path_ms": theirs.critical_path_ms,
        "critical_path_ms": ours.critical_path_ms,
        "lower_bound_ms": ours.lower_bound_ms if logged.knows_traffic else None,
        "saving": saving.of_embeddings if logged.knows_traffic else None,
        "saving_of_whole_step": saving.of_whole_step if logged.knows_traffic else None,
        "unknown_traffic": list(logged.unknown_traffic),
        "if_unknown_traffic_is_typical": _with_typical_traffic(logged, ours),
        "moved_bytes": diff(theirs, ours).moved_bytes,
        "logged_plan_overflow": logged.overflow,
        "assumptions": list(logged.assumptions),
    }


def logged_blocks(logged: LoggedPlan) -> Iterator[Block]:
    """Describes the logged plan and the assumptions behind it, which are known before the solver runs."""
    job, priced, printed = logged.plan.job, logged.checked_critical_path_ms, logged.printed_critical_path_ms
    yield f"The log's plan: {describe_size(job)}, batch size {job.batch_size:,}"
    yield f"By TorchRec's own model its critical path is {format_ms(priced)} ms" + (
        f"; the log says {format_ms(printed)} ms" if printed else ""
    )
    if printed and abs(priced / printed - 1) > _RELATIVE_TOLERANCE:
        causes = "other traffic, hardware figures" if job.profile else "other hardware figures"
        yield f"They differ because the log's planner had {causes} or another time model."
    if logged.plan.critical_path_ms != priced:
        model = describe_model(job) + (", pipelined" if job.pipelined else "")
        yield f"By {model}, which prices all that follows, it is {format_ms(logged.plan.critical_path_ms)} ms"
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
    yield side_by_side({"log": theirs, "optplan": ours})
    yield Saving(theirs, ours).sentence("optplan's plan")
    if figures["moved_bytes"]:
        yield f"It moves {format_bytes(figures['moved_bytes'])}."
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
    typical = replace(job, tables=tuple(tables))
    saving = Saving(*(priced_plan(typical, plan.placements) for plan in (logged.plan, ours)))
    return {"pooling_factor": factor, "saving": saving.of_embeddings}
