"""A plan as one HTML page, which needs no script or network to read."""

from optplan.result.priced_plan import PricedPlan

__all__ = ["as_page"]


def as_page(plan: PricedPlan) -> str:
    """Returns the text of a self-contained HTML page."""
    from optplan.display.report.page import page  # only now, as it imports matplotlib

    return page(plan)
