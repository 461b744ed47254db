"""Times TorchRec's plan and ours on each runtime, where the network is the limit and ids are uniform.

    sudo python benchmarks/network_plans.py hugectr-7 nvidia-small mlperf-dlrm
    sudo python benchmarks/network_plans.py criteo-1tb --hosts 4 --ranks-per-host 2

It needs what `slow_network.py` does. An example's rows shrink as its global batch does. A step is the embeddings'
forward and backward, under SGD. The sides take turns on the same batches, none of which comes twice.
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from network_turns import parser_for, run, step_of, take_turns, timed_cells, topology_for

from optplan import Plan, examples, optimize
from optplan.measure.trial.turn import on_device
from optplan.measure.workload import fresh_batches
from optplan.models.common.enums import Device
from optplan.torchrec import stock_plan

RUNTIMES = ("TorchRec", "optplan")
MOST_VALUES = 2**22  # of a table, so that all sides fit in memory


def make_plans(args: argparse.Namespace) -> Iterator[dict[str, Plan]]:
    topology = topology_for(args)
    for name in args.examples:
        job, ranks = examples.load(name), topology.world_size
        scale = args.batch_size * ranks / (job.batch_size * job.topology.world_size)
        tables = [replace(t, rows=max(min(int(t.rows * scale), MOST_VALUES // t.dim), ranks**2)) for t in job.tables]
        plan_for = partial(optimize, topology, tables, batch_size=args.batch_size, optimizer="sgd", time_limit=5)
        ours = {runtime: plan_for(runtime=runtime.lower()) for runtime in RUNTIMES}
        stock = stock_plan(ours["TorchRec"].job, 15)
        ported = Plan.from_placements(topology, tables, stock.placements, batch_size=args.batch_size, optimizer="sgd")
        theirs = dict(zip(RUNTIMES, (stock, ported), strict=True))
        yield {
            f"{name}, {planner}'s | {runtime}": plans[runtime]
            for runtime in RUNTIMES
            for planner, plans in zip(RUNTIMES, (theirs, ours), strict=True)
        }


def measure(args: argparse.Namespace, plans: dict[str, Plan]) -> Iterator[str]:
    job = on_device(next(iter(plans.values())).job, Device.CPU)
    steps = [step_of(plan, fresh_batches(job), args.rounds, plan.job.runtime == "torchrec") for plan in plans.values()]
    modelled = [plan if plan.job.runtime == "optplan" else None for plan in plans.values()]
    for name, cells in zip(plans, timed_cells(modelled, *take_turns(steps, args.rounds)), strict=True):
        yield f"| {name} {cells}"


if __name__ == "__main__":
    parser = parser_for(__doc__, batch_size=256, rounds=9)
    parser.add_argument("examples", nargs="+")
    header = "| Workload and plan | Runtime | MB, modelled | MB | ms | TorchRec's time over it |"
    run(parser.parse_args(), header, make_plans, measure)
