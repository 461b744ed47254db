"""Which ranks hold which tables."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from matplotlib.axes import Axes

from optplan.display.charts.bars import Box, draw_boxes, mark_ranks, rank_bars
from optplan.display.charts.style import FAINT, TYPE_COLOURS, Target, axes_on, finish, fit, literal, shortened
from optplan.display.summary import weight_bytes
from optplan.display.text import counted
from optplan.models.common.enums import ShardingType
from optplan.models.common.errors import InvalidInput
from optplan.models.common.units import format_bytes
from optplan.models.common.validation import one_or_many, suggestion
from optplan.models.sharding.placement import Placement
from optplan.result.priced_plan import PricedPlan

_MOST_ROWS = 36
_NAMED_OF_MANY = 24
_ROW_HEIGHT = 0.8
_GAP = 0.06
_PALEST = 0.25
_MOST_HOST_LINES = 32


def draw_placement(target: Target, plan: PricedPlan, tables: Iterable[str] | str | None = None) -> Axes:
    topology = plan.job.topology
    chosen = sorted(_chosen(plan, tables), key=lambda placement: -_size(plan, [placement]))
    named = len(chosen) if len(chosen) <= _MOST_ROWS else _NAMED_OF_MANY
    rows = [(shortened(placement.table), [placement]) for placement in chosen[:named]]
    for kind in ShardingType:
        if rest := [placement for placement in chosen[named:] if placement.sharding_type is kind]:
            rows.append((f"{len(rest):,} more {kind}", rest))

    cells: dict[ShardingType, list[Box]] = defaultdict(list)
    for row, (label, placements) in enumerate(rows):
        cells[placements[0].sharding_type] += _cells(plan, row, label, placements)

    ax = axes_on(target, max(0.18 * len(rows), 0.9), legend_rows=len(cells))
    empty = rank_bars([0] * topology.world_size, _GAP)
    ground = [Box(x, row - _ROW_HEIGHT / 2, width, _ROW_HEIGHT) for row in range(len(rows)) for _, x, width, _ in empty]
    draw_boxes(ax, ground, FAINT)
    hosts = np.arange(topology.local_world_size, topology.world_size, topology.local_world_size)
    if len(hosts) <= _MOST_HOST_LINES and topology.local_world_size > 1:
        ax.vlines(hosts - 0.5, -0.5, len(rows) - 0.5, color="white", zorder=1)
    legend = [draw_boxes(ax, cells[kind], colour, kind) for kind, colour in TYPE_COLOURS.items() if kind in cells]
    labels = [f"{label}{_offloaded(each)} · {format_bytes(_size(plan, each))}" for label, each in rows]
    ax.set_yticks(range(len(rows)), [literal(label) for label in labels])
    mark_ranks(ax.xaxis, topology.world_size)
    fit(ax, x=(-0.5, topology.world_size - 0.5), y=(-0.5, len(rows) - 0.5))
    ax.yaxis.set_inverted(True)
    is_shaded = any(box.opacity < 1 for boxes in cells.values() for box in boxes)
    x_label = "rank (paler: it holds less of that row)" if is_shaded else "rank"
    return finish(ax, f"Placement of {counted(len(chosen), 'table')}, largest first", x_label, "", legend)


def _chosen(plan: PricedPlan, tables: Iterable[str] | str | None) -> Sequence[Placement]:
    if tables is None:
        return plan.placements
    names = []
    for pattern in map(str, one_or_many("tables", tables)):
        if not (matches := plan.job.names_matching(pattern)):
            raise InvalidInput(f"{pattern!r} matches no table; {suggestion(pattern, plan)}")
        names += matches
    return [plan[name] for name in dict.fromkeys(names)]


def _size(plan: PricedPlan, placements: Sequence[Placement]) -> int:
    return sum(weight_bytes(plan.job.table(placement.table)) for placement in placements)


def _offloaded(placements: Sequence[Placement]) -> str:
    kernels = [p.compute_kernel for p in placements if p.compute_kernel.is_offloaded]
    if not kernels:
        return ""
    return f" ({kernels[0]})" if len(placements) == 1 else f" ({len(kernels):,} offloaded)"


def _cells(plan: PricedPlan, row: int, label: str, placements: Sequence[Placement]) -> list[Box]:
    world_size = plan.job.replica.world_size
    held = np.zeros(world_size)
    for placement in placements:
        ranks, _, _, rows, widths = placement.shards.array.T
        held += np.bincount(ranks, rows * (widths * plan.job.table(placement.table).dtype.bits / 8), world_size)
    held = np.tile(held, plan.replicas)
    opacity = _PALEST + (1 - _PALEST) * held / held.max()
    top = row - _ROW_HEIGHT / 2
    return [
        Box(x, top, width, _ROW_HEIGHT, f"{label}: {format_bytes(held[rank])} on {where}", round(opacity[rank], 1))
        for rank, x, width, where in rank_bars(held, _GAP)
        if held[rank]
    ]
