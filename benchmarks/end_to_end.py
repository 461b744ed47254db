"""Times our plan and TorchRec's, each on both runtimes.

    optplan calibrate --world-size 2 -o machine.toml
    python -m benchmarks.end_to_end machine.toml

A step is the embeddings' forward and backward, from a prebuilt gradient, and the update of any replicated tables.
TorchRec's planner plans twice, with its own bandwidths and with the measured ones, and the faster plan counts.
"""

import argparse
import logging
import warnings
from contextlib import suppress
from dataclasses import replace

import numpy as np

from benchmarks.calibration_workloads import add_workload_arguments, scaled_job, uncalibrated
from optplan import InvalidInput, Plan, Topology, optimize
from optplan.measure.clock import time_in_turns
from optplan.measure.torchrec_step import keyed, torchrec_step
from optplan.measure.workload import Workload
from optplan.runtime import ShardedEmbeddings
from optplan.runtime.launch import LocalRanks
from optplan.torchrec import stock_plan


def silence_torchrec() -> None:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")


def measure(plans: list[Plan], rounds: int) -> np.ndarray:
    """Median milliseconds, by runtime (TorchRec's, then ours) and plan. NaN if TorchRec cannot run the plan."""
    silence_torchrec()
    workload = Workload(plans[0].job)
    as_keyed = Workload(workload.job, map(keyed, workload.batches))  # so that both runtimes get the same kind of batch
    steps = {(1, index): as_keyed.step_of(ShardedEmbeddings(plan, 0.01)) for index, plan in enumerate(plans)}
    for index, plan in enumerate(plans):
        with suppress(InvalidInput):
            steps[0, index] = torchrec_step(plan, workload)
    ms = np.full((2, len(plans)), np.nan)
    ms[*np.transpose(list(steps))] = time_in_turns(list(steps.values()), rounds, 3, workload.device)
    return ms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_workload_arguments(parser)
    parser.add_argument("--rounds", type=int, default=25, help="each has three timed steps of every pairing")
    args = parser.parse_args()
    silence_torchrec()
    topology = Topology.load(args.machine)
    nominal = Topology(topology.world_size, local_world_size=topology.local_world_size, device=topology.device)
    print("| Workload | TorchRec | Our plan, its runtime | Its plan, our runtime | optplan | Speed-up |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    with LocalRanks(topology.world_size, topology.device) as ranks:
        for name in args.workloads:
            job = scaled_job(name, args)
            theirs = [stock_plan(uncalibrated(job)), stock_plan(replace(job, topology=nominal))]
            ms = ranks.run(measure, [*theirs, optimize(job, time_limit=args.time_limit)], args.rounds)[0]
            stock = np.nanargmin(ms[0, :-1])
            cells = " | ".join(
                "cannot run" if np.isnan(each) else f"{each:.1f} ms" for each in ms[:, [stock, -1]].ravel()
            )
            print(f"| {name} | {cells} | {ms[0, stock] / ms[1, -1]:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
