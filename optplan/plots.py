"""Plots of plans. Each draws on `ax`, or else on a new figure, and returns the axes. They need matplotlib."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from optplan.display.charts.curves import Resource, progress_chart, trade_off_chart
from optplan.display.charts.drawing import draw
from optplan.display.charts.memory_bars import memory_chart
from optplan.display.charts.placement_map import placement_chart
from optplan.display.charts.timeline import timeline_chart
from optplan.models.common.enums import Memory
from optplan.models.common.errors import InvalidInput
from optplan.models.common.validation import choice, is_list
from optplan.plan import Plan
from optplan.result.priced_plan import require_plan

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["critical_path", "memory", "placement", "progress", "trade_off"]


def critical_path(plan: Plan, ax: "Axes | None" = None) -> "Axes":
    """One step as a timeline by rank and phase. Each phase lasts until its busiest rank is done, and the rest wait."""
    return draw(timeline_chart(require_plan("plan", plan)), ax)


def memory(plan: Plan, ax: "Axes | None" = None, *, kind: Memory | str | None = None) -> "Axes":
    """The memory used on each rank, by sharding type. `kind` is "hbm", "ddr" or "ssd"; by default the kernels' own."""
    fast_memory = require_plan("plan", plan).job.topology.fast_memory
    return draw(memory_chart(plan, fast_memory if kind is None else choice("kind", kind, Memory)), ax)


def placement(plan: Plan, ax: "Axes | None" = None, *, tables: Iterable[str] | str | None = None) -> "Axes":
    """A map of tables by ranks, largest table first. Of many tables, the smaller share a row for each sharding type.

    `tables` picks some by name or by glob.
    """
    return draw(placement_chart(require_plan("plan", plan), tables), ax)


def progress(plans: Plan | Mapping[str, Plan], ax: "Axes | None" = None) -> "Axes":
    """The best plan and the lower bound over solving time: of one plan, or of several by name, as from `compare`."""
    named = plans if isinstance(plans, Mapping) else {"": plans}
    return draw(progress_chart(dict(zip(map(str, named), _plans(named.values()), strict=True))), ax)


def trade_off(
    plans: Iterable[Plan] | Mapping[str, Iterable[Plan]], ax: "Axes | None" = None, *, against: str | None = None
) -> "Axes":
    """The critical paths and bounds of some plans, or of several series of them by name.

    `against` is "memory" or "world_size". By default it is the world size if that differs among the plans.
    """
    named = plans if isinstance(plans, Mapping) and plans else {"": plans}
    series = {str(name): _plans(each) for name, each in named.items()}
    if against is None:
        sizes = {plan.job.topology.world_size for each in series.values() for plan in each}
        against = Resource.WORLD_SIZE if len(sizes) > 1 else Resource.MEMORY
    return draw(trade_off_chart(series, choice("against", against, Resource)), ax)


def _plans(given: Any) -> list[Plan]:
    if isinstance(given, Mapping):
        given = given.values()
    plans = list(given) if is_list(given) and not isinstance(given, Plan) else [given]
    if not plans:
        raise InvalidInput("there are no plans to plot")
    return [require_plan("plan", plan) for plan in plans]
