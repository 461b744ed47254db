"""Public workloads, ready to plan: `optimize(examples.load("mlperf-dlrm"))`.

The tables are their sources'. The clusters and batch sizes are plausible choices of ours.
"""

from optplan.examples import dlrmv4, workloads
from optplan.models.common.errors import InvalidInput
from optplan.models.common.validation import suggestion
from optplan.models.inputs.job import Job
from optplan.models.inputs.topology import Topology

__all__ = ["NAMES", "load"]

# Each example has its tables, its preset, its world size, its batch size and its optimizer.
_EXAMPLES = {
    "mlperf-dlrm": (workloads.MLPERF_DLRM, "a100-40", 8, 8192, "adagrad"),
    "criteo-1tb": (workloads.CRITEO_1TB, "a100-40", 8, 8192, "rowwise_adagrad"),
    "hugectr-7": (workloads.HUGECTR_7, "h100", 32, 2048, "sgd"),
    "hugectr-180": (workloads.HUGECTR_180, "h100", 16, 2048, "sgd"),
    "nvidia-tiny": (workloads.NVIDIA_TINY, "a100", 4, 16384, "adagrad"),
    "nvidia-small": (workloads.NVIDIA_SMALL, "a100", 16, 4096, "adagrad"),
    "nvidia-medium": (workloads.NVIDIA_MEDIUM, "a100", 8, 8192, "adagrad"),
}

NAMES = (*_EXAMPLES, "mlperf-dlrmv4")


def load(name: str) -> Job:
    """Returns the job of one of `NAMES`, with its `topology`, `tables`, `batch_size` and `optimizer`."""
    key = str(name).lower().replace("_", "-")
    if key == "mlperf-dlrmv4":
        return dlrmv4.job()
    example = _EXAMPLES.get(key)
    if example is None:
        raise InvalidInput(f"unknown example {name!r}; {suggestion(name, NAMES)}")
    workload, preset, world_size, batch_size, optimizer = example
    tables = workloads.tables_of(workload)
    return Job(Topology.preset(preset, world_size), tables, batch_size=batch_size, optimizer=optimizer)
