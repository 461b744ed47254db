"""Times skewed traffic on a slow network: optplan's plan and runtime beside TorchRec's, exact and on a 16-bit wire.

    sudo python benchmarks/sending_less.py [--mbit 80] [--batch-size 2048] [--wires fp32 fp16]

It needs Linux, root, iproute2 and about 10 GB of memory: `slow_network.py` builds the network. The tables are Criteo's
26, one-hot and 128 wide, and the k-th most popular id has a chance in proportion to k to the power of -1.05. A step is
the embeddings' forward and backward, under SGD. The sides take turns on the same batches, none of which comes twice.
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice

import numpy as np
import torch
import torch.distributed as dist
from network_turns import parser_for, run, step_of, take_turns, timed_cells, topology_for

from optplan import Constraints, Plan, examples, optimize
from optplan.measure.torchrec_step import sharders_for
from optplan.profiling import Profiler
from optplan.runtime import Batch
from optplan.torchrec import stock_plan

CRITEO = examples.load("criteo-1tb").tables
EXPONENT = 1.05
SCATTER = 7919  # a prime, which spreads the popular ids over a table
PROFILED_BATCHES = 32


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


def make_plans(args: argparse.Namespace) -> Iterator[dict[str, Plan]]:
    tables, topology = [replace(table, rows=min(table.rows, args.rows)) for table in CRITEO], topology_for(args)
    profiler = Profiler(tables)
    for batch in islice(batches(args, topology.world_size), PROFILED_BATCHES):
        profiler.add(dict(zip(batch.features, batch.ids.view(len(tables), -1).numpy(), strict=True)))
    options = {"batch_size": args.batch_size, "optimizer": "sgd", "profile": profiler.profile()}
    for wire in args.wires:
        ours = optimize(topology, tables, wire=wire, work_limit=3, **options)
        plain = optimize(ours.job, constraints={"*": Constraints(exchanges="outputs")}, work_limit=3)
        theirs = stock_plan(ours.job, 15, sharders=sharders_for(ours.job))
        yield {"TorchRec's": theirs, "optplan's, without distinct rows": plain, "optplan's": ours}


def measure(args: argparse.Namespace, plans: dict[str, Plan]) -> Iterator[str]:
    sides, rank = [("TorchRec's", "TorchRec"), *((name, "optplan") for name in plans)], dist.get_rank()
    steps = [step_of(plans[name], batches(args, rank), args.rounds, runtime == "TorchRec") for name, runtime in sides]
    timed = timed_cells([None, *plans.values()], *take_turns(steps, args.rounds))
    for (name, runtime), cells in zip(sides, timed, strict=True):
        distinct = sum(each.exchange == "distinct_rows" for each in plans[name].placements)
        yield f"| {plans[name].job.wire} | {name} | {runtime} | {distinct} {cells}"


if __name__ == "__main__":
    parser = parser_for(__doc__, batch_size=2048, rounds=5)
    parser.add_argument("--rows", type=int, default=400_000, help="larger tables are cut to this many")
    parser.add_argument("--wires", nargs="+", default=["fp32", "fp16"], help="TorchRec has no bf16 on CPUs")
    header = "| Wire | Plan | Runtime | Tables by distinct rows | MB, modelled | MB | ms | TorchRec's time over it |"
    run(parser.parse_args(), header, make_plans, measure)
