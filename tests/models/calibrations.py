"""Made-up calibrations, and jobs that use them."""

from dataclasses import replace

import numpy as np

from optplan.models.inputs.calibration import ACTIVITIES, Calibration

_ONCE_A_STEP = {"steps", "collectives", "lookups", "shards", "features", "own_features", "blocks"}


def random_calibration(seed, leave_out=()):
    """Fixed costs and costs per value are scaled so that both matter to a small job."""
    random = np.random.default_rng(seed)

    def cost(unit):
        return 0 if unit in leave_out else random.lognormal() * (20_000 if unit in _ONCE_A_STEP else 0.5)

    return Calibration(2**22, 32, {name: {unit: cost(unit) for unit in units} for name, units in ACTIVITIES.items()})


def only(activity, unit, nanoseconds):
    """A calibration in which all else is free."""
    costs = {name: dict.fromkeys(units, 0) for name, units in ACTIVITIES.items()}
    costs[activity][unit] = nanoseconds
    return Calibration(2**22, 32, costs)


def calibrated(job, calibration):
    return replace(job, topology=replace(job.topology, calibration=calibration))
