"""Public workloads, ready to plan: `optimize(examples.load("mlperf-dlrm"))`.

The tables are their sources'. The clusters and batch sizes are plausible choices of ours.
"""

from typing import NamedTuple

from optplan.examples import workloads
from optplan.models.common.errors import InvalidInput
from optplan.models.common.validation import suggestion
from optplan.models.inputs.job import Job
from optplan.models.inputs.topology import Topology

__all__ = ["NAMES", "load"]


class _Example(NamedTuple):
    groups: workloads.Workload
    preset: str
    world_size: int
    batch_size: int
    optimizer: str


_EXAMPLES = {
    "mlperf-dlrm": _Example(workloads.MLPERF_DLRM, "a100-40", 8, 8192, "adagrad"),
    "criteo-1tb": _Example(workloads.CRITEO_1TB, "a100-40", 8, 8192, "rowwise_adagrad"),
    "hugectr-7": _Example(workloads.HUGECTR_7, "h100", 32, 2048, "sgd"),
    "hugectr-180": _Example(workloads.HUGECTR_180, "h100", 16, 2048, "sgd"),
    "nvidia-tiny": _Example(workloads.NVIDIA_TINY, "a100", 4, 16384, "adagrad"),
    "nvidia-small": _Example(workloads.NVIDIA_SMALL, "a100", 16, 4096, "adagrad"),
    "nvidia-medium": _Example(workloads.NVIDIA_MEDIUM, "a100", 8, 8192, "adagrad"),
}

NAMES = tuple(_EXAMPLES)


def load(name: str) -> Job:
    """One of `NAMES`, with its `topology`, `tables`, `batch_size` and `optimizer`."""
    example = _EXAMPLES.get(str(name).lower().replace("_", "-"))
    if example is None:
        raise InvalidInput(f"unknown example {name!r}; {suggestion(name, NAMES)}")
    topology = Topology.preset(example.preset, example.world_size)
    tables = workloads.tables_of(example.groups)
    return Job(topology, tables, batch_size=example.batch_size, optimizer=example.optimizer)
