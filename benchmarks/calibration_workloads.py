"""Public workloads, with their tables cut down so that a CPU can hold many plans of each at once."""

import argparse
from dataclasses import replace

from optplan import Topology, examples
from optplan.models.job import Job

# The most rows of a table, and the batch size. No calibration measures any of them.
WORKLOADS = {
    "mlperf-dlrm": (40_000, 128),
    "criteo-1tb": (40_000, 512),
    "nvidia-small": (40_000, 256),
    "hugectr-7": (60_000, 128),
    "nvidia-tiny": (100_000, 512),
    "hugectr-180": (2_000, 16),
}
HELD_OUT = list(WORKLOADS)[:3]  # the others were used to choose the model's terms


def add_workload_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("machine", metavar="machine.toml", help="from `optplan calibrate`")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=HELD_OUT)
    parser.add_argument("--optimizer", default="rowwise_adagrad")
    parser.add_argument("--time-limit", type=float, default=3, help="of `optimize`")


def scaled_job(name: str, args: argparse.Namespace) -> Job:
    most_rows, batch_size = WORKLOADS[name]
    tables = [replace(table, rows=min(table.rows, most_rows)) for table in examples.load(name).tables]
    return Job(Topology.load(args.machine), tables, batch_size=batch_size, optimizer=args.optimizer)


def uncalibrated(job: Job) -> Job:
    """With the measured bandwidths, but TorchRec's formulas."""
    return replace(job, topology=replace(job.topology, calibration=None))
