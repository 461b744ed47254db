"""A plan as one HTML page. It needs no matplotlib to write, and no script or network to read."""

from optplan.display.report.page import as_page

__all__ = ["as_page"]
