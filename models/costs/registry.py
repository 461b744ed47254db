"""Which cost model prices a job."""

from optplan.models.costs.calibrated_model import CalibratedModel
from optplan.models.costs.cost_model import CostModel
from optplan.models.costs.torchrec_model import TorchRecModel
from optplan.models.inputs.job import Job

COST_MODELS: dict[str, type[CostModel]] = {
    "torchrec": TorchRecModel,
    "calibrated": CalibratedModel,
}


def cost_model_of(job: Job) -> CostModel:
    return COST_MODELS["torchrec" if job.topology.calibration is None else "calibrated"](job)
