"""Public workloads, with their tables cut down so that a CPU can hold many plans of each at once."""

import argparse
from collections.abc import Sequence
from dataclasses import replace

from optplan import Table, Topology, examples
from optplan.examples.workloads import Group, tables_of
from optplan.models.common.enums import Pooling
from optplan.models.inputs.job import Job

# The most rows of a table, and the batch size. No fit sees any of them.
WORKLOADS = {
    "mlperf-dlrm": (40_000, 128),
    "criteo-1tb": (40_000, 512),
    "nvidia-small": (40_000, 256),
    "nvidia-medium": (5_000, 32),
    "nvidia-large": (2_000, 16),
    "mlperf-hstu": (5_000, 1),
    "nvidia-jumbo": (500, 8),
    "hugectr-7": (60_000, 128),
    "nvidia-tiny": (100_000, 512),
    "hugectr-180": (2_000, 16),
}
REPORTED = list(WORKLOADS)[:7]  # the others were used to choose the model's terms

# Source: NVIDIA-Merlin/distributed-embeddings, examples/benchmarks/synthetic_models/config_v3.py (Apache-2.0).
_NVIDIA_LARGE = (
    Group(40, 100_000, 64, (1, 100)),
    Group(16, 15_000_000, 64, (1, 100)),
    Group(1, 200_000_000, 128, (1, 100)),
    Group(1, 200_000_000, 128),
    Group(100, 10, 32),
    Group(100, 10_000, 32),
    Group(160, 100_000, 64),
    Group(50, 500_000, 64),
    Group(144, 15_000_000, 64),
)
_NVIDIA_JUMBO = (
    Group(50, 100_000, 128, (1, 200)),
    Group(24, 20_000_000, 128, (1, 200)),
    Group(1, 400_000_000, 256, (1, 200)),
    Group(1, 400_000_000, 256),
    Group(100, 10, 32),
    Group(200, 10_000, 64),
    Group(350, 100_000, 128),
    Group(80, 1_000_000, 128),
    Group(216, 20_000_000, 128),
)
# Sequence tables, all of a million rows or more. Source: mlcommons/training, recommendation_v4 (Apache-2.0).
_MLPERF_HSTU = (Group(3, 1_000_000, 512, (4086, 1)), Group(8, 1_000_000, 512))


def add_workload_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("machine", metavar="machine.toml", help="from `optplan calibrate`")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=REPORTED)
    parser.add_argument("--optimizer", default="rowwise_adagrad")
    parser.add_argument("--time-limit", type=float, default=3, help="of `optimize`")


def scaled_job(name: str, args: argparse.Namespace) -> Job:
    most_rows, batch_size = WORKLOADS[name]
    tables = [replace(table, rows=min(table.rows, most_rows)) for table in _tables(name)]
    return Job(Topology.load(args.machine), tables, batch_size=batch_size, optimizer=args.optimizer)


def uncalibrated(job: Job) -> Job:
    """With the measured bandwidths, but TorchRec's formulas."""
    return replace(job, topology=replace(job.topology, calibration=None), cost_model="torchrec")


def _tables(name: str) -> Sequence[Table]:
    if name == "mlperf-hstu":
        return [replace(table, pooling=Pooling.NONE) for table in tables_of(_MLPERF_HSTU)]
    groups = {"nvidia-large": _NVIDIA_LARGE, "nvidia-jumbo": _NVIDIA_JUMBO}
    return tables_of(groups[name]) if name in groups else examples.load(name).tables
