"""Times the runtime on this hardware, and fits the planner's model to it."""

from optplan.measure.calibration.report import Report
from optplan.measure.calibration.session import calibrate

__all__ = ["Report", "calibrate"]
