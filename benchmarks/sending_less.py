"""Times skewed traffic on a slow network: optplan's plan and runtime beside TorchRec's, exact and on a 16-bit wire.

    sudo python benchmarks/sending_less.py [--mbit 80] [--batch-size 2048] [--wires fp32 fp16]

It needs Linux, root, iproute2 and about 10 GB of memory: `slow_network.py` builds the network. The tables are Criteo's
26, one-hot and 128 wide, and the k-th most popular id has a chance in proportion to k to the power of -1.05. A step is
the embeddings' forward and backward, under SGD. The sides take turns on the same batches, none of which comes twice.
"""

import argparse
import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from slow_network import bytes_to_other_hosts, run_ranks

from optplan import Constraints, Plan, Topology, examples, optimize
from optplan.measure.clock import time_once
from optplan.measure.timing import embeddings_to_time
from optplan.measure.torchrec_step import sharders_for, torchrec_step
from optplan.measure.trial.turn import on_device
from optplan.measure.workload import Workload
from optplan.models.common.enums import Device
from optplan.profiling import Profiler
from optplan.runtime import Batch
from optplan.runtime.comm.ranks import Ranks
from optplan.torchrec import stock_plan

CRITEO = examples.load("criteo-1tb").tables
EXPONENT = 1.05
SCATTER = 7919  # a prime, which spreads the popular ids over a table
PROFILED_BATCHES = 32
WARM_UP = 2
SIDES = ("TorchRec", "TorchRec's plan on optplan", "optplan without distinct rows", "optplan")


def zipf(values: int, size: int, random: np.random.Generator) -> np.ndarray:
    drawn = np.empty(0, np.int64)
    while len(drawn) < size:
        more = random.zipf(EXPONENT, 2 * size)
        drawn = np.append(drawn, more[more <= values] - 1)
    return drawn[:size]


def batches(args: argparse.Namespace, stream: int) -> Iterator[Batch]:
    """Ids are drawn from all of a feature's values and then hashed, so that cutting the rows adds few repeats."""
    for step in count():
        random = np.random.default_rng([stream, step])
        ids = np.concatenate([zipf(t.rows, args.batch_size, random) * SCATTER % min(t.rows, args.rows) for t in CRITEO])
        yield Batch([table.name for table in CRITEO], torch.from_numpy(ids), torch.ones(len(ids), dtype=torch.int64))


def make_plans(args: argparse.Namespace, wire: str) -> list[Plan]:
    """Both planners are told of the same cluster: GPUs with this network, and memory about as fast as a CPU's."""
    tables = [replace(table, rows=min(table.rows, args.rows)) for table in CRITEO]
    links = {"inter_host_bandwidth": args.mbit * 1e6 / 8, "intra_host_bandwidth": 500e6, "hbm_bandwidth": 5e9}
    topology = Topology(args.hosts * args.ranks_per_host, local_world_size=args.ranks_per_host, **links)
    profiler = Profiler(tables)
    for batch in islice(batches(args, topology.world_size), PROFILED_BATCHES):
        profiler.add(dict(zip(batch.features, batch.ids.view(len(tables), -1).numpy(), strict=True)))
    options = {"batch_size": args.batch_size, "optimizer": "sgd", "wire": wire, "profile": profiler.profile()}
    ours = optimize(topology, tables, work_limit=3, **options)
    plain = optimize(ours.job, constraints={"*": Constraints(exchanges="outputs")}, work_limit=3)
    theirs = stock_plan(ours.job, 15, sharders=sharders_for(ours.job))
    return [theirs, theirs, plain, ours]


def measure(args: argparse.Namespace, plans: list[Plan]) -> np.ndarray:
    """By round and side, the slowest rank's seconds and the busiest rank's bytes."""
    ranks, steps = Ranks(), []
    for planned in plans:
        plan = replace(planned, job=on_device(planned.job, Device.CPU))
        workload = Workload(plan.job, iter(list(islice(batches(args, ranks.rank), WARM_UP + args.rounds))))
        steps.append(workload.step_of(embeddings_to_time(plan)) if steps else torchrec_step(plan, workload))
    samples = np.zeros((WARM_UP + args.rounds, len(steps), 2))
    for turn, sample in enumerate(samples):
        for side in np.roll(range(len(steps)), turn):
            before = bytes_to_other_hosts()
            sample[side, 0] = time_once(steps[side], torch.device("cpu"), ranks)
            ranks.barrier()
            sample[side, 1] = bytes_to_other_hosts() - before
    return np.max(ranks.gather(samples[WARM_UP:]), axis=0)


def run_rank(args: argparse.Namespace) -> None:
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", os.environ["INIT_METHOD"], rank=rank, world_size=world_size)
    plans = [Plan.load(args.plans / f"{side}.json") for side in range(len(SIDES))]
    seconds, sent = measure(args, plans).T
    for side, plan, own, own_bytes in zip(SIDES, plans, seconds, sent, strict=True) if rank == 0 else ():
        gains, distinct = seconds[0] / own, sum(each.exchange == "distinct_rows" for each in plan.placements)
        print(
            f"| {plan.job.wire} | {side} | {distinct} | {max(plan.network_bytes) / 1e6:.2f} "
            f"| {np.median(own_bytes) / 1e6:.2f} | {1000 * np.median(own):,.0f} "
            f"| {np.median(gains):.2f} ({gains.min():.2f} to {gains.max():.2f}) |",
            flush=True,
        )
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--hosts", type=int, default=2)
    parser.add_argument("--ranks-per-host", type=int, default=4)
    parser.add_argument("--mbit", type=float, default=80, help="each way, between a rank and all other hosts")
    parser.add_argument("--batch-size", type=int, default=2048, help="of a rank")
    parser.add_argument("--rows", type=int, default=400_000, help="larger tables are cut to this many")
    parser.add_argument("--wires", nargs="+", default=["fp32", "fp16"], help="TorchRec has no bf16 on CPUs")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--plans", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    warnings.simplefilter("ignore")  # of the odd bandwidths
    logging.disable(logging.WARNING)
    if args.plans:
        run_rank(args)
        return
    print("| Wire | Plan and runtime | By distinct rows | Modelled MB | Measured MB | ms | TorchRec's time over it |")
    print("| --- | --- | ---: | ---: | ---: | ---: | ---: |", flush=True)
    for wire in args.wires:
        with tempfile.TemporaryDirectory() as folder:
            for side, plan in enumerate(make_plans(args, wire)):
                plan.save(Path(folder, f"{side}.json"))
            run_ranks([sys.executable, *sys.argv, "--plans", folder], args.hosts, args.ranks_per_host, args.mbit)


if __name__ == "__main__":
    main()
