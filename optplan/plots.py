"""Plots of plans. Each draws on `ax`, or else on a new figure, and returns the axes.

Each function imports its own chart, so that `import optplan` does not wait for matplotlib.
"""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from optplan.models.common.enums import Memory
from optplan.models.common.errors import InvalidInput
from optplan.models.common.validation import choice, is_list
from optplan.plan import Plan
from optplan.result.priced_plan import require_plan

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["critical_path", "memory", "placement", "progress", "trade_off"]


def critical_path(plan: Plan, ax: "Axes | None" = None) -> "Axes":
    """Draws one step as a timeline by rank and phase. A phase lasts until its busiest rank is done; the rest wait."""
    from optplan.display.charts.timeline import draw_timeline

    return draw_timeline(ax, require_plan("plan", plan))


def memory(plan: Plan, ax: "Axes | None" = None, *, kind: Memory | str | None = None) -> "Axes":
    """Draws each rank's memory by sharding type. `kind` is "hbm", "ddr" or "ssd", and by default the kernels' own."""
    from optplan.display.charts.memory_bars import draw_memory

    fast_memory = require_plan("plan", plan).job.topology.fast_memory
    return draw_memory(ax, plan, fast_memory if kind is None else choice("kind", kind, Memory))


def placement(plan: Plan, ax: "Axes | None" = None, *, tables: Iterable[str] | str | None = None) -> "Axes":
    """Maps tables to ranks, largest table first. Of many tables, the smaller share a row for each sharding type.

    `tables` picks some by name or by glob.
    """
    from optplan.display.charts.placement_map import draw_placement

    return draw_placement(ax, require_plan("plan", plan), tables)


def progress(plans: Plan | Mapping[str, Plan], ax: "Axes | None" = None) -> "Axes":
    """Draws the best plan and the bound over solving time, for one plan or for several by name, as from `compare`."""
    from optplan.display.charts.curves import draw_progress

    named = plans if isinstance(plans, Mapping) else {"": plans}
    return draw_progress(ax, dict(zip(map(str, named), _plans(named.values()), strict=True)))


def trade_off(
    plans: Iterable[Plan] | Mapping[str, Iterable[Plan]], ax: "Axes | None" = None, *, against: str | None = None
) -> "Axes":
    """Draws the critical paths and bounds of some plans, or of several series of them by name.

    `against` is "memory" or "world_size". By default it is the world size if that differs among the plans.
    """
    from optplan.display.charts.curves import Resource, draw_trade_off

    named = plans if isinstance(plans, Mapping) and plans else {"": plans}
    series = {str(name): _plans(each) for name, each in named.items()}
    if against is None:
        sizes = {plan.job.topology.world_size for each in series.values() for plan in each}
        against = Resource.WORLD_SIZE if len(sizes) > 1 else Resource.MEMORY
    return draw_trade_off(ax, series, choice("against", against, Resource))


def _plans(given: Any) -> list[Plan]:
    if isinstance(given, Mapping):
        given = given.values()
    plans = list(given) if is_list(given) and not isinstance(given, Plan) else [given]
    if not plans:
        raise InvalidInput("there are no plans to plot")
    return [require_plan("plan", plan) for plan in plans]
