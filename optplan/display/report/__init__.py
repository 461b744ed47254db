"""A plan as one HTML page, which needs no script or network to read."""

from optplan.display.text import Printable
from optplan.result.priced_plan import PricedPlan, require_plan

__all__ = ["as_page"]


def as_page(
    plan: PricedPlan, against: PricedPlan | None = None, name: str = "the other plan", measured: Printable | None = None
) -> str:
    """Returns the text of a self-contained HTML page.

    Args:
        against: A plan to compare with, which the page calls `name`.
        measured: What a trial found, for the top of the page.
    """
    from optplan.display.report.page import page  # only now, as it imports matplotlib

    return page(plan, None if against is None else require_plan("against", against), name, measured)
