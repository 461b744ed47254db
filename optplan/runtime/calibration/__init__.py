"""Times the runtime on this hardware, and fits the planner's model to it."""

from optplan.runtime.calibration.report import Report
from optplan.runtime.calibration.session import calibrate

__all__ = ["Report", "calibrate"]
