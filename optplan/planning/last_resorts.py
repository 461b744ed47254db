"""Takes the last resorts out of a job's candidates, and offloaded tables out of a plan that has room for them."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from optplan.analysis.explain.alternatives import RestOfPlan
from optplan.models.common.arrays import Flags, Floats
from optplan.models.common.enums import ComputeKernel, Memory
from optplan.models.costs.checker import check
from optplan.models.costs.cost_model import CostModel
from optplan.models.costs.pricing import rank_loads
from optplan.models.encoding.encoding import Encoding
from optplan.models.inputs.job import Job
from optplan.models.inputs.table import Table
from optplan.models.sharding.last_resorts import Avoiding, LastResort
from optplan.models.sharding.splits import Split, span_of
from optplan.plan import Plan


def attempts(model: CostModel) -> Iterator[tuple[CostModel, bool]]:
    """The model with ever more last resorts among its candidates, each with whether it is the last."""
    rules = [Avoiding(resort) for resort in _resorts(model) if _is_on_offer(model, resort)]
    for taken in range(len(rules) + 1):
        yield model.narrowed(*reversed(rules[taken:])), taken == len(rules)


def offloading_candidates(encoded: Encoding) -> Flags:
    """Marks the candidates that offload a table as a last resort."""
    job, problem, resort = encoded.job, encoded.problem, LastResort.OFFLOADING
    if resort not in _resorts(encoded.model) or Avoiding(resort) in encoded.model.narrowings:
        return np.zeros(len(problem.candidates.kind), bool)
    marks = []
    for kind, item in enumerate(np.unique(problem.item_kind, return_index=True)[1].tolist()):
        index = encoded.items[item][0]
        is_offloaded = np.array([split.kernel.is_offloaded for split in encoded.splits[index]])
        marks.append(is_offloaded[encoded.picks[kind][:, 0]] & resort.applies_to(job, job.tables[index]))
    return np.concatenate(marks)


def _is_on_offer(model: CostModel, resort: LastResort) -> bool:
    job = model.job
    if not any(resort.applies_to(job, table) for table in job.tables):
        return False
    examples = {id(splits): (table, splits) for table, splits in zip(job.tables, model.splits(), strict=True)}
    return any(resort.is_in(table, split) for table, splits in examples.values() for split in splits)


def _resorts(model: CostModel) -> list[LastResort]:
    return [resort for resort in LastResort if not (model.is_torchrecs and resort is LastResort.OFFLOADING)]


def with_fast_memory_filled(model: CostModel, plan: Plan, may_move: bool) -> Plan:
    """Brings back each offloaded table that fits in the room that is left, the smallest first.

    Unless tables `may_move`, one that returns to the fast memory keeps its shards.
    """
    job, placements = model.job, list(plan.placements)
    offloaded = [index for index, each in enumerate(placements) if LastResort.OFFLOADING.is_taken_by(job, each)]
    if not offloaded or LastResort.OFFLOADING not in _resorts(model):
        return plan
    splits, loads, memory = model.splits(), rank_loads(model, placements), job.replica.fast_memory
    room = model.room(memory)
    for index in sorted(offloaded, key=lambda index: job.tables[index].rows * job.tables[index].dim):
        old, own = placements[index], rank_loads(model, [placements[index]])
        free = room - (loads.used - own.used)[list(Memory).index(memory)]
        fast = [split for split in splits[index] if not split.kernel.is_offloaded]
        stays = any(split.kernel is ComputeKernel.FUSED for split in fast) and bool((own.state <= free).all())
        others = [s for s in fast if may_move and _may_fit(job, job.tables[index], s, own.state.sum(), free)]
        if not (stays or others):
            continue
        beside = RestOfPlan(model, placements, old.table, rest=(rest := loads - own))
        in_place = beside.priced_with(replace(old, compute_kernel=ComputeKernel.FUSED)) if stays else None
        found = [in_place] if in_place and in_place.fits else map(beside.best_for, others)
        if best := min((e for e in found if e and e.fits), key=lambda each: each.critical_path_ms, default=None):
            placements[index], loads = best.placement, rest + rank_loads(model, [best.placement])
    if placements == list(plan.placements):
        return plan
    price = check(model, placements)
    bound = min(plan.lower_bound_ms, price.critical_path_ms)
    return replace(plan, placements=tuple(placements), price=price, lower_bound_ms=bound)


def _may_fit(job: Job, table: Table, split: Split, size: float, free: Floats) -> bool:
    """`size` is the bytes of the table's weights and state, which rule out most splits before any is priced."""
    span, pieces = span_of(split.sharding_type, job.replica), table.dim // split.width
    seats = np.floor(free.reshape(-1, span).min(axis=1) * span * pieces / size)
    return bool(size <= free.sum() and (split.row_weights is not None or seats.sum() >= pieces))
