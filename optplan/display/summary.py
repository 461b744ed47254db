"""What a plan shows when it is printed."""

import math
from collections import defaultdict

import numpy as np

from optplan.display.text import Block, Grid, counted, rank_ranges, some_tables
from optplan.models.common.enums import Exchange, Memory, Runtime
from optplan.models.common.units import format_bytes
from optplan.models.inputs.job import Job
from optplan.models.inputs.table import Table
from optplan.models.sharding.coverage import left_out
from optplan.models.sharding.last_resorts import LastResort
from optplan.models.sharding.placement import Placement
from optplan.models.step.perf_models import CriticalPath
from optplan.result.priced_plan import PricedPlan
from optplan.solvers.control.result import Termination

_MOST_RANKS = 16
_MOST_TABLES = 30
_RUNTIMES = {
    Runtime.OPTPLAN: "on the optplan runtime",
    Runtime.TORCHREC: "on the torchrec runtime",
    None: "as an earlier optplan priced it",
}
_OPTIONS = {
    "wire": ('a 16-bit wire (wire="bf16")', "but rounds outputs and gradients"),
    "exact_training": ("exact_training=False", "but column splits change row-wise Adagrad's updates"),
    "features_by_name": ("features_by_name=True", "but reorders a KeyedTensor's keys"),
    "profile": ("a profile", "if it shows that a tenth of the ids are distinct; it takes sample batches"),
}
_ENDINGS: dict[str, str] = {
    Termination.PROOF: "until it had a proof",
    Termination.GAP_LIMIT: "until the gap was below gap_limit",
    Termination.TIME_LIMIT: "until the time limit",
    Termination.WORK_LIMIT: "until the work limit",
    Termination.INTERRUPTED: "until it was interrupted",
}


def plan_summary(plan: PricedPlan, full: bool = False) -> list[Block]:
    """Returns what `print(plan)` shows. Long lists of ranks and tables are summed up, unless `full`."""
    return [*summary_lines(plan), phase_grid(plan), memory_grid(plan, full), *_choices(plan, full), *option_lines(plan)]


def format_ms(ms: float) -> str:
    return f"{ms:,.3f}" if ms >= 0.1 or ms == 0 else f"{ms:.3g}"


def format_gap(gap: float) -> str:
    return f"{gap:.2%}" if math.isfinite(gap) else "-"


def describe_size(job: Job) -> str:
    return f"{counted(len(job.tables), 'table')} on {counted(job.topology.world_size, 'rank')}"


def describe_job(job: Job) -> str:
    work = "inference" if job.inference else describe_optimizers(job)
    model = "" if type(job.perf_model) is CriticalPath else f", perf model {job.perf_model.name}"
    pipelined = ", pipelined" if job.pipelined else ""
    wire = f", {job.wire} on the wire" if job.wire else ""
    return f"{describe_size(job)} (batch size {job.batch_size:,}, {work}{model}{pipelined}{wire})"


def describe_optimizers(job: Job) -> str:
    return " and ".join(sorted({job.optimizer_of(table) for table in job.tables}))


def describe_model(job: Job) -> str:
    """Names what priced a plan with this job."""
    perf_model = "" if type(job.perf_model) is CriticalPath else f" with perf model {job.perf_model.name}"
    return f"the {job.priced_by} model{perf_model}"


def ranks_of(placement: Placement) -> str:
    return rank_ranges(placement.shards.ranks.tolist())


def summary_lines(plan: PricedPlan) -> list[str]:
    report, dense_ms = plan.report, plan.job.dense_ms
    scope = f"with {format_ms(dense_ms)} ms of dense layers" if dense_ms else "for the embeddings alone"
    bound = f"lower bound {format_ms(plan.lower_bound_ms)} ms, gap {format_gap(plan.gap)} ({plan.status})"
    lines = [
        f"Plan for {describe_job(plan.job)}, {_RUNTIMES[plan.price.runtime]}",
        f"Critical path {format_ms(plan.critical_path_ms)} ms (modelled), "
        + (bound if math.isfinite(plan.gap) else "no lower bound"),
        f"By the {plan.cost_model} model, {plan.samples_per_second:,.0f} samples a second {scope}",
    ]
    if math.isfinite(plan.gap) and (kinds := left_out(plan.job, plan.placements)):
        lines.append(f"The bound leaves out {', '.join(kinds)}")
    if plan.replicas > 1:
        size = counted(plan.job.replica.world_size, "rank")
        averaged = "" if plan.job.inference else f", averaged every {counted(plan.job.sync_every, 'step')}"
        lines.append(f"{plan.replicas} replicas of {size}{averaged}; the first one's shards are listed")
    if sent := max(plan.network_bytes):
        lines.append(f"The busiest rank sends {format_bytes(sent)} a step to other hosts")
    if report:
        ending = _ENDINGS.get(report.termination)
        lines.append(f"Solver {report.solver} ran for {report.seconds:.1f} s{f', {ending}' if ending else ''}")
    lines += [*last_resort_lines(plan), *layout_cost_lines(plan)]
    return [*lines, "Replayed from the store, without solving"] if plan.replayed else lines


def last_resort_lines(plan: PricedPlan) -> list[str]:
    """Says where a search has split columns although the job asks for exact training."""
    report = plan.report
    if report is None or report.solver == "torchrec" or plan.price.runtime is None:
        return []
    cut = [each.table for each in plan.placements if LastResort.COLUMN_SPLITS.is_taken_by(plan.job, each)]
    if not cut:
        return []
    cause = "keep_layout keeps them" if report.any_layout_ms else "nothing else was found to fit"
    return [f"The columns of {some_tables(cut)} are split, as {cause}. Under row-wise Adagrad that changes training."]


def layout_cost_lines(plan: PricedPlan) -> list[str]:
    """Says what `keep_layout` costs, if the plan was made with it."""
    free, kept = plan.report and plan.report.any_layout_ms, plan.critical_path_ms
    if not free:
        return []
    cost = f"{kept / free - 1:.1%}" if kept > free * 1.0005 else "nothing"
    return [
        f"Keeping the checkpoint's layout costs {cost}, by the {plan.cost_model} model: "
        f"{format_ms(kept)} ms against {format_ms(free)} ms without keep_layout"
    ]


def option_lines(plan: PricedPlan, only: str | None = None) -> list[str]:
    """Says what would save more, and at what price."""
    lines = []
    for option in plan.report.options if plan.report else ():
        if only in (None, option.keyword) and option.keyword in _OPTIONS and option.ms < plan.critical_path_ms:
            change, cost = _OPTIONS[option.keyword]
            figure = f"{format_ms(option.ms)} ms ({1 - option.ms / plan.critical_path_ms:.0%} less, modelled)"
            lines.append(f"To save more: {change} would give {figure}, {cost}.")
    return lines


def phase_grid(plan: PricedPlan) -> Grid:
    rows = [
        (
            phase.name,
            format_ms(phase.ms),
            f"{phase.ms / plan.critical_path_ms:.0%}",
            str(phase.rank),
            format_ms(sum(phase.rank_ms) / len(phase.rank_ms)),
        )
        for phase in plan.phases
        if phase.ms
    ]
    return Grid(("phase", "ms", "share", "set by rank", "mean ms"), "<>>>>", rows)


def memory_grid(plan: PricedPlan, full: bool) -> Grid:
    topology = plan.job.topology
    memories = [memory for memory in Memory if memory is topology.fast_memory or any(plan.price.used[memory])]
    used = np.array([plan.price.used[memory] for memory in memories])
    capacity = np.array([plan.job.capacity(memory) for memory in memories])
    fill = used / np.maximum(capacity, 1)
    ranks = np.concatenate([placement.shards.ranks for placement in plan.placements])
    shards = np.tile(np.bincount(ranks, minlength=plan.job.replica.world_size), plan.replicas)

    labels = {rank: str(rank) for rank in range(topology.world_size)}
    if not full and topology.world_size > _MOST_RANKS:
        order = np.argsort(fill[0], kind="stable").tolist()
        notes = {order[0]: "emptiest", order[len(order) // 2]: "median"}
        notes |= {
            int(row.argmax()): f"fullest {memory}" for memory, row in zip(memories[::-1], fill[::-1], strict=True)
        }
        labels = {rank: f"{rank} ({note})" for rank, note in reversed(notes.items())}
    rows = []
    for rank, label in labels.items():
        amounts = zip(used[:, rank], capacity[:, rank], fill[:, rank], strict=True)
        cells = [cell for a, b, part in amounts for cell in (format_bytes(a), format_bytes(b), f"{part:.0%}")]
        rows.append((label, f"{shards[rank]:,}", *cells))
    titles = ("rank", "shards", *(title for memory in memories for title in (f"{memory} used", "usable", "full")))
    return Grid(titles, "<" + ">" * (len(titles) - 1), rows)


def _choices(plan: PricedPlan, full: bool) -> list[Block]:
    pairs = list(zip(plan.job.tables, plan.placements, strict=True))
    if full or len(pairs) <= _MOST_TABLES:
        return [table_grid(pairs)]
    groups = defaultdict(list)
    for table, placement in pairs:
        groups[placement.sharding_type, describe_kernel(placement, with_cache=False)].append(
            (len(placement.shards), weight_bytes(table))
        )
    rows = [
        (*choice, f"{len(group):,}", f"{sum(n for n, _ in group):,}", format_bytes(sum(size for _, size in group)))
        for choice, group in sorted(groups.items(), key=lambda item: -len(item[1]))
    ]
    largest = sorted(pairs, key=lambda pair: -weight_bytes(pair[0]))[: _MOST_TABLES // 2]
    return [
        Grid(("sharding type", "kernel", "tables", "shards", "weights"), "<<>>>", rows),
        f"The {len(largest)} largest of {len(pairs):,} tables (--full or plan.describe(full=True) lists everything):",
        table_grid(largest),
    ]


def table_grid(pairs: list[tuple[Table, Placement]]) -> Grid:
    rows = [
        (
            table.name,
            f"{table.rows:,}",
            str(table.dim),
            p.sharding_type,
            describe_kernel(p),
            describe_shards(p),
            ranks_of(p),
        )
        for table, p in pairs
    ]
    return Grid(("table", "rows", "dim", "sharding type", "kernel", "shards", "ranks"), "<>><<><", rows)


def describe_shards(placement: Placement) -> str:
    """Gives the number of shards, and their width where columns are split."""
    widths = placement.shards.widths
    if not placement.shards[-1].offset[1]:
        return f"{len(widths):,}"
    return f"{len(widths):,} x {widths.min()}{f'-{widths.max()}' if np.ptp(widths) else ''} wide"


def describe_kernel(placement: Placement, with_cache: bool = True) -> str:
    factor = with_cache and placement.cache_load_factor
    return (
        placement.compute_kernel
        + (f" ({100 * factor:.3g}%)" if factor else "")
        + (", distinct rows" if placement.exchange is Exchange.DISTINCT_ROWS else "")
    )


def peak_bytes(plan: PricedPlan) -> int:
    """Returns the most of the fast memory that any rank uses."""
    return max(plan.price.used[plan.job.topology.fast_memory])


def weight_bytes(table: Table) -> int:
    return table.rows * table.dim * table.dtype.bits // 8
