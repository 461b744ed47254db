"""Times plans on real ranks."""

import optplan.runtime  # noqa: F401  (says what to install if torch is missing)
from optplan.measure.calibration import calibrate
from optplan.measure.timing import time_plans

__all__ = ["calibrate", "time_plans"]
