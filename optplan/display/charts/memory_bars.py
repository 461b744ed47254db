"""One memory on each rank, by the sharding type of what fills it."""

from collections import defaultdict

import numpy as np

from optplan.display.charts.chart import (
    INK,
    MUTED,
    TYPE_COLOURS,
    Axis,
    Box,
    Boxes,
    Chart,
    Line,
    byte_unit,
    rank_axis,
    rank_bars,
)
from optplan.models.common.arrays import Floats
from optplan.models.common.enums import Memory, ShardingType
from optplan.models.common.units import format_bytes
from optplan.models.costs.memory import shard_memory
from optplan.models.costs.shard_batch import batches, shard_columns
from optplan.result.priced_plan import PricedPlan

_LEAST_FILL_BESIDE_CAPACITY = 0.1  # below this, a line at the capacity would flatten the bars


def memory_chart(plan: PricedPlan, memory: Memory) -> Chart:
    used, capacity = np.array(plan.price.used[memory]), plan.job.topology.capacity(memory)
    shows_capacity = used.max() >= _LEAST_FILL_BESIDE_CAPACITY * capacity.max()
    top = max(used.max(), capacity.max() * shows_capacity, 1)
    unit, size = byte_unit(top)

    layers: list[Boxes | Line] = []
    below = np.zeros(len(used))
    bars = rank_bars(used, gap=0.24, merge=False)
    for label, colour, amounts in _parts(plan, memory):
        boxes = [
            Box(x, below[rank] / size, width, amount / size, f"{label}: {format_bytes(amount)} on {where}")
            for rank, x, width, where in bars
            if (amount := amounts[rank])
        ]
        layers.insert(0, Boxes(label, colour, boxes))  # so that the legend is in the order of the stack
        below = below + amounts
    if shows_capacity:
        steps = [
            (x + side, capacity[rank] / size) for rank, x, width, _ in rank_bars(capacity, 0) for side in (0, width)
        ]
        layers.append(Line("usable", INK, steps, dashed=True))

    fullest = int(np.argmax(used / np.maximum(capacity, 1)))
    peak = f"{format_bytes(used[fullest])} of {format_bytes(capacity[fullest])} on the fullest"
    y = Axis(unit, 0, 1.05 * top / size)
    return Chart(f"{memory.upper()} by rank: {peak} (modelled)", rank_axis(len(used)), y, layers)


def _parts(plan: PricedPlan, memory: Memory) -> list[tuple[str, str, Floats]]:
    """The label, colour and bytes on each rank of each layer, the most even first."""
    used = np.array(plan.price.used[memory], dtype=np.float64)
    by_type: dict[ShardingType, Floats] = defaultdict(lambda: np.zeros(len(used)))
    ranks, shards = shard_columns(plan.job, plan.placements)
    for index, batch in batches(plan.job, shards):
        if (amounts := shard_memory(batch).used.get(memory)) is not None:
            by_type[batch.sharding_type] += np.bincount(ranks[index], amounts, len(used))
    if not np.allclose(sum(by_type.values()), used, rtol=1e-9, atol=1):  # priced by TorchRec, or by another release
        return [("used", MUTED, used)]
    kinds = sorted(ShardingType, key=lambda kind: (kind.fills_world, kind.fills_host))[::-1]
    return [(kind.value, TYPE_COLOURS[kind], by_type[kind]) for kind in kinds if by_type[kind].any()]
