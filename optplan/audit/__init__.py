"""Reads the statistics that TorchRec's planner logs, and prices its plan beside ours. It needs no torch."""

from optplan.audit.rebuild import LoggedPlan, read_logged_plan

__all__ = ["LoggedPlan", "read_logged_plan"]
