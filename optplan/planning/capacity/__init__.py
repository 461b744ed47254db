"""Answers "how many GPUs?" by planning one job for several clusters."""

from optplan.planning.capacity.result import Sweep, SweepRow
from optplan.planning.capacity.search import sweep

__all__ = ["Sweep", "SweepRow", "sweep"]
