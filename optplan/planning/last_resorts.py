"""Takes the last resorts out of a job's candidates, and offloaded tables out of a plan that has room for them."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from optplan.analysis.explain.alternatives import Alternative, RestOfPlan
from optplan.models.common.enums import ComputeKernel, Memory
from optplan.models.costs.checker import check
from optplan.models.costs.cost_model import CostModel
from optplan.models.costs.pricing import RankLoads, rank_loads
from optplan.models.sharding.last_resorts import Avoiding, LastResort
from optplan.models.sharding.placement import Placement
from optplan.models.sharding.splits import Split, span_of
from optplan.plan import Plan


def attempts(model: CostModel) -> Iterator[tuple[CostModel, bool]]:
    """The model with ever more last resorts among its candidates, each with whether it is the last."""
    job = model.job
    examples = {id(splits): (table, splits) for table, splits in zip(job.tables, model.splits(), strict=True)}
    rules = [
        Avoiding(resort)
        for resort in _resorts(model)
        if any(resort.applies_to(job, table) for table in job.tables)
        and any(resort.is_in(table, split) for table, splits in examples.values() for split in splits)
    ]
    for taken in range(len(rules) + 1):
        yield model.narrowed(*reversed(rules[taken:])), taken == len(rules)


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
    splits, loads = model.splits(), rank_loads(model, placements)
    for index in sorted(offloaded, key=lambda index: job.tables[index].rows * job.tables[index].dim):
        old, own = placements[index], rank_loads(model, [placements[index]])
        rest, fast = loads - own, [split for split in splits[index] if not split.kernel.is_offloaded]
        if found := _best_in_fast_memory(model, placements, old, rest, own.state.sum(), fast, may_move):
            placements[index], loads = found.placement, rest + rank_loads(model, [found.placement])
    if placements == list(plan.placements):
        return plan
    price = check(model, placements)
    bound = min(plan.lower_bound_ms, price.critical_path_ms)
    return replace(plan, placements=tuple(placements), price=price, lower_bound_ms=bound)


def _best_in_fast_memory(
    model: CostModel,
    placements: list[Placement],
    old: Placement,
    rest: RankLoads,
    size: float,
    splits: list[Split],
    may_move: bool,
) -> Alternative | None:
    """`size` is the bytes of the table's weights and state, which rule out most splits before any is priced."""
    topology, dim = model.job.replica, model.job.table(old.table).dim
    free = model.room(topology.fast_memory) - rest.used[list(Memory).index(topology.fast_memory)]
    if not splits or size > free.sum():
        return None

    def may_fit(split: Split) -> bool:
        span, pieces = span_of(split.sharding_type, topology), dim // split.width
        seats = np.floor(free.reshape(-1, span).min(axis=1) * span * pieces / size)
        return split.row_weights is not None or bool(seats.sum() >= pieces)

    beside = RestOfPlan(model, placements, old.table, rest=rest)
    found = [beside.priced_with(replace(old, compute_kernel=ComputeKernel.FUSED))]
    if not any(split.kernel is ComputeKernel.FUSED for split in splits):
        found = []
    if may_move and not any(each.fits for each in found):
        found = list(filter(None, map(beside.best_for, filter(may_fit, splits))))
    return min((each for each in found if each.fits), key=lambda each: each.critical_path_ms, default=None)
