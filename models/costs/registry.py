"""Which cost model prices a job."""

from optplan.models.common.errors import InvalidInput
from optplan.models.common.validation import suggestion
from optplan.models.costs.calibrated_model import CalibratedModel
from optplan.models.costs.cost_model import CostModel
from optplan.models.costs.hardware_model import HardwareModel
from optplan.models.costs.torchrec_model import TorchRecModel
from optplan.models.inputs.job import Job

COST_MODELS: dict[str, type[CostModel]] = {
    "hardware": HardwareModel,
    "torchrec": TorchRecModel,
    "calibrated": CalibratedModel,
}
DEFAULT_COST_MODEL = "hardware"


def cost_model_of(job: Job) -> CostModel:
    """The model that a job names, or else its topology's calibration, or else the default.

    A plan must hold the model's `job`, which names the default, so that it is never taken for a plan of version 0.1.
    """
    if job.cost_model is None and job.topology.calibration is None:
        job = job.naming(DEFAULT_COST_MODEL)
    return stored_cost_model(job)


def stored_cost_model(job: Job) -> CostModel:
    """The model that priced a plan with this job."""
    name = job.priced_by
    if name not in COST_MODELS:
        raise InvalidInput(f"unknown cost_model {name!r}; {suggestion(name, COST_MODELS)}")
    return COST_MODELS[name](job)
