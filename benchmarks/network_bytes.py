"""Counts the bytes that a narrow wire, distinct rows and replicas save, beside `plan.network_bytes`.

    sudo python benchmarks/network_bytes.py

It needs what `slow_network.py` does. Bytes are those that all ranks send to other hosts in a step, and the mean of the
rounds, which should be a multiple of `--sync-every`. A profile is of other batches than those that are sent.
"""

import argparse
from collections.abc import Iterator, Sequence
from itertools import count, islice

import numpy as np
import torch
import torch.distributed as dist
from network_turns import parser_for, run, step_of, take_turns, topology_for

from optplan import Constraints, Plan, Table, optimize
from optplan.profiling import Profiler
from optplan.runtime import Batch

ONE_HOT = [Table(f"t{index}", 50_000, 128) for index in range(16)]
HISTORY = Table("history", 4_000_000, 64, pooling="none", pooling_factors=100)
SCATTER = 7919  # a prime, which spreads the popular ids over a table
PROFILED_BATCHES = 24


def batches(name: str, tables: Sequence[Table], batch_size: int, stream: int) -> Iterator[Batch]:
    """All the tables have equally many rows, and ids a sample."""
    rows, length = tables[0].rows, int(tables[0].pooling_factors[0])
    lengths = torch.full([len(tables) * batch_size], length)
    for step in count():
        random, size = np.random.default_rng([stream, step]), len(lengths) * length
        ids = random.zipf(1.2, size) % rows * SCATTER % rows if "Zipf" in name else random.integers(rows, size=size)
        yield Batch([table.name for table in tables], torch.from_numpy(ids), lengths)


def make_plans(args: argparse.Namespace) -> Iterator[dict[str, Plan]]:
    topology, plans = topology_for(args), {}
    job = {"batch_size": args.batch_size, "optimizer": "sgd", "work_limit": 1}
    replicas = {"replicas": args.hosts, "sync_every": args.sync_every}
    for name, means in {"plain": {}, "bf16": {"wire": "bf16"}, "fp16": {"wire": "fp16"}, "replicas": replicas}.items():
        plans[f"one-hot, {name}"] = optimize(topology, ONE_HOT, **job, **means)
    for name in ("Zipf sequences", "uniform sequences"):
        profiler = Profiler([HISTORY])
        for batch in islice(batches(name, [HISTORY], args.batch_size, topology.world_size), PROFILED_BATCHES):
            profiler.add({HISTORY.name: (batch.ids.numpy(), batch.lengths.numpy())})
        chosen = optimize(topology, [HISTORY], profile=profiler.profile(), **job)
        plain = optimize(chosen.job, constraints={"*": Constraints(exchanges="outputs")}, work_limit=1)
        plans |= {f"{name}, plain": plain, f"{name}, the solver's {chosen[HISTORY.name].exchange}": chosen}
    yield plans


def measure(args: argparse.Namespace, plans: dict[str, Plan]) -> Iterator[str]:
    for name, plan in plans.items():
        step = step_of(plan, batches(name, plan.job.tables, args.batch_size, dist.get_rank()), args.rounds)
        sent = take_turns([step], args.rounds)[1][0].sum(1)
        if name.endswith("plain"):
            plain = sent.mean()
        yield f"| {name} | {sum(plan.network_bytes) / 1e6:.2f} | {sent.mean():.2f} | {sent.mean() / plain:.3f} |"
        if plan.replicas > 1:
            yield f"| {name}, between averagings | | {np.median(sent):.3f} | {np.median(sent) / plain:.4f} |"


if __name__ == "__main__":
    parser = parser_for(__doc__, batch_size=256, rounds=4)
    parser.add_argument("--sync-every", type=int, default=4)
    run(parser.parse_args(), "| Job and means | MB, modelled | MB | Over the plain plan's |", make_plans, measure)
