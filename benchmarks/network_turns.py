"""What the benchmarks on a slow network share: a script makes plans, and starts itself again as each of their ranks."""

import argparse
import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from slow_network import bytes_to_other_hosts, run_ranks

from optplan import Plan, Topology
from optplan.measure.clock import Task, time_once
from optplan.measure.timing import embeddings_to_time
from optplan.measure.torchrec_step import torchrec_step
from optplan.measure.trial.turn import on_device
from optplan.measure.workload import Workload
from optplan.models.common.enums import Device
from optplan.runtime import Batch
from optplan.runtime.comm.ranks import Ranks

WARM_UP = 2


def parser_for(description: str, batch_size: int, rounds: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--hosts", type=int, default=2)
    parser.add_argument("--ranks-per-host", type=int, default=4)
    parser.add_argument("--mbit", type=float, default=80, help="each way, between a rank and all other hosts")
    parser.add_argument("--batch-size", type=int, default=batch_size, help="of a rank")
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument("--plans", type=Path, help=argparse.SUPPRESS)
    return parser


def topology_for(args: argparse.Namespace) -> Topology:
    """What every planner is told: these are GPUs with this network, and with memory about as fast as a CPU's."""
    links = {"inter_host_bandwidth": args.mbit * 1e6 / 8, "intra_host_bandwidth": 500e6, "hbm_bandwidth": 5e9}
    return Topology(args.hosts * args.ranks_per_host, local_world_size=args.ranks_per_host, **links)


def run(
    args: argparse.Namespace,
    header: str,
    make_plans: Callable[[argparse.Namespace], Iterable[dict[str, Plan]]],
    measure: Callable[[argparse.Namespace, dict[str, Plan]], Iterable[str]],
) -> None:
    """Prints a table. Each set of plans gets new ranks, on all of which `measure` makes the same rows."""
    warnings.simplefilter("ignore")  # of the odd bandwidths
    logging.disable(logging.WARNING)
    if args.plans:
        rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        dist.init_process_group("gloo", os.environ["INIT_METHOD"], rank=rank, world_size=world_size)
        plans = {path.stem.partition(" ")[2]: Plan.load(path) for path in sorted(args.plans.iterdir())}
        for row in measure(args, plans):
            if rank == 0:
                print(row, flush=True)
        dist.barrier()
        dist.destroy_process_group()
        return
    print(header, "| --- " * (header.count("|") - 1) + "|", sep="\n", flush=True)
    for plans in make_plans(args):
        with tempfile.TemporaryDirectory() as folder:
            for number, (name, plan) in enumerate(plans.items()):
                plan.save(Path(folder, f"{number:02} {name}.json"))
            run_ranks([sys.executable, *sys.argv, "--plans", folder], args.hosts, args.ranks_per_host, args.mbit)


def step_of(plan: Plan, batches: Iterator[Batch], rounds: int, on_torchrec: bool = False) -> Task:
    """A step on CPU ranks. Its batches are drawn now, so that this is not timed."""
    plan = replace(plan, job=on_device(plan.job, Device.CPU))
    workload = Workload(plan.job, iter([next(batches) for _ in range(WARM_UP + rounds)]))
    return torchrec_step(plan, workload) if on_torchrec else workload.step_of(embeddings_to_time(plan))


def take_turns(steps: Sequence[Task], rounds: int) -> tuple[np.ndarray, np.ndarray]:
    """Milliseconds, and megabytes to other hosts, each by step, round and rank."""
    ranks, samples = Ranks(), np.zeros((WARM_UP + rounds, len(steps), 2))
    for turn, sample in enumerate(samples):
        for side in np.roll(range(len(steps)), turn):
            before = bytes_to_other_hosts()
            sample[side, 0] = 1000 * time_once(steps[side], torch.device("cpu"), ranks)
            ranks.barrier()
            sample[side, 1] = (bytes_to_other_hosts() - before) / 1e6
    ms, megabytes = np.array(ranks.gather(samples[WARM_UP:])).T
    return ms, megabytes


def timed_cells(plans: Sequence[Plan | None], ms: np.ndarray, megabytes: np.ndarray) -> Iterator[str]:
    """The busiest rank's modelled and measured bytes, the slowest rank's time, and the first side's time over that."""
    for plan, own, sent in zip(plans, ms.max(2), megabytes.max(2), strict=True):
        gains, modelled = ms[0].max(1) / own, f"{max(plan.network_bytes) / 1e6:.2f}" if plan else ""
        yield (
            f"| {modelled} | {np.median(sent):.2f} | {np.median(own):,.0f} "
            f"| {np.median(gains):.2f} ({gains.min():.2f} to {gains.max():.2f}) |"
        )
