"""One memory on each rank, by the sharding type of what fills it."""

from collections import defaultdict

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from optplan.display.charts.bars import Box, draw_boxes, mark_ranks, rank_bars
from optplan.display.charts.style import DASHED, INK, MUTED, TYPE_COLOURS, Target, axes_on, byte_unit, finish, fit
from optplan.models.common.arrays import Floats
from optplan.models.common.enums import Memory, ShardingType
from optplan.models.common.units import format_bytes
from optplan.models.costs.registry import stored_cost_model
from optplan.models.costs.shard_batch import batches, shard_columns
from optplan.result.priced_plan import PricedPlan

_LEAST_FILL_BESIDE_CAPACITY = 0.1  # below this, a line at the capacity would flatten the bars


def draw_memory(target: Target, plan: PricedPlan, memory: Memory) -> Axes:
    used, capacity = np.array(plan.price.used[memory]), plan.job.capacity(memory)
    shows_capacity = used.max() >= _LEAST_FILL_BESIDE_CAPACITY * capacity.max()
    top = max(used.max(), capacity.max() * shows_capacity, 1)
    unit, size = byte_unit(top)

    ax = axes_on(target, 2.4)
    legend: list[Artist] = []
    below = np.zeros(len(used))
    bars = rank_bars(used, gap=0.24, merge=False)
    for label, colour, amounts in _parts(plan, memory):
        boxes = [
            Box(x, below[rank] / size, width, amount / size, f"{label}: {format_bytes(amount)} on {where}")
            for rank, x, width, where in bars
            if (amount := amounts[rank])
        ]
        legend.insert(0, draw_boxes(ax, boxes, colour, label))  # so that it is in the order of the stack
        below = below + amounts
    if shows_capacity:
        steps = rank_bars(capacity, gap=0)
        edges = [*(step.start for step in steps), len(used) - 0.5]
        heights = [capacity[step.rank] / size for step in (steps[0], *steps)]
        legend += ax.step(edges, heights, color=INK, label="usable", **DASHED)
    mark_ranks(ax.xaxis, len(used))
    fit(ax, x=(-0.5, len(used) - 0.5), y=(0, 1.05 * top / size))

    fullest = int(np.argmax(used / np.maximum(capacity, 1)))
    peak = f"{format_bytes(used[fullest])} of {format_bytes(capacity[fullest])} on the fullest"
    return finish(ax, f"{memory.upper()} by rank: {peak} (modelled)", "rank", unit, legend, grid=True)


def _parts(plan: PricedPlan, memory: Memory) -> list[tuple[str, str, Floats]]:
    """Returns each layer's label, colour and bytes on each rank. The most even layer comes first, at the bottom."""
    used = np.array(plan.price.used[memory], dtype=np.float64)
    by_type: dict[ShardingType, Floats] = defaultdict(lambda: np.zeros(len(used)))
    model, (ranks, shards) = stored_cost_model(plan.job), shard_columns(plan.job, plan.placements)
    is_fast = memory is plan.job.topology.fast_memory
    for index, batch in batches(plan.job, shards):
        needed = model.memory(batch)
        if memory in needed.used:
            held = np.bincount(ranks[index], needed.used[memory], plan.job.replica.world_size)
            by_type[batch.sharding_type] += np.tile(held, plan.replicas) + np.sum(needed.shared) * is_fast
    common = np.full(len(used), model.common_bytes() * is_fast, np.float64)
    if not np.allclose(sum(by_type.values()) + common, used, rtol=1e-9, atol=1):  # another model priced it
        return [("used", MUTED, used)]
    kinds = sorted(ShardingType, key=lambda kind: (kind.fills_world, kind.fills_host))[::-1]
    layers = [("own outputs", MUTED, common), *((kind.value, TYPE_COLOURS[kind], by_type[kind]) for kind in kinds)]
    return [layer for layer in layers if layer[2].any()]
