"""Times our plan and TorchRec's, each on both runtimes, where the network is the limit and ids are uniform.

    sudo python benchmarks/network_plans.py hugectr-7 nvidia-small mlperf-dlrm
    sudo python benchmarks/network_plans.py criteo-1tb --hosts 4 --ranks-per-host 2

It needs what `slow_network.py` does. An example's rows shrink as its global batch does. A step is the embeddings'
forward and backward, under SGD. The sides take turns on the same batches, none of which comes twice.
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from network_turns import parser_for, run, step_of, take_turns, timed_cells, topology_for

from optplan import Plan, examples, optimize
from optplan.measure.trial.turn import on_device
from optplan.measure.workload import fresh_batches
from optplan.models.common.enums import Device
from optplan.torchrec import stock_plan

MOST_VALUES = 2**22  # of a table, so that all sides fit in memory


def make_plans(args: argparse.Namespace) -> Iterator[dict[str, Plan]]:
    topology = topology_for(args)
    for name in args.examples:
        job, ranks = examples.load(name), topology.world_size
        scale = args.batch_size * ranks / (job.batch_size * job.topology.world_size)
        tables = [replace(t, rows=max(min(int(t.rows * scale), MOST_VALUES // t.dim), ranks**2)) for t in job.tables]
        ours = optimize(topology, tables, batch_size=args.batch_size, optimizer="sgd")
        yield {f"{name}, TorchRec's": stock_plan(ours.job, 15), f"{name}, optplan's": ours}


def measure(args: argparse.Namespace, plans: dict[str, Plan]) -> Iterator[str]:
    sides, job = list(product(["TorchRec", "optplan"], plans)), on_device(next(iter(plans.values())).job, Device.CPU)
    steps = [step_of(plans[name], fresh_batches(job), args.rounds, runtime == "TorchRec") for runtime, name in sides]
    modelled = [plans[name] if runtime == "optplan" else None for runtime, name in sides]
    for (runtime, name), cells in zip(sides, timed_cells(modelled, *take_turns(steps, args.rounds)), strict=True):
        yield f"| {name} | {runtime} {cells}"


if __name__ == "__main__":
    parser = parser_for(__doc__, batch_size=256, rounds=9)
    parser.add_argument("examples", nargs="+")
    header = "| Workload and plan | Runtime | MB, modelled | MB | ms | TorchRec's time over it |"
    run(parser.parse_args(), header, make_plans, measure)
