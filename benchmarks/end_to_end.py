"""Times our plan and TorchRec's, each on both runtimes.

    optplan calibrate --world-size 2 -o machine.toml
    python -m benchmarks.end_to_end machine.toml

A step is the embeddings' forward and backward, from a prebuilt gradient, and the update of any replicated tables.
TorchRec's planner plans twice, with its own bandwidths and with the measured ones, and the faster plan counts.
"""

import argparse
import logging
import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
from torch import Tensor
from torchrec import KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel

from benchmarks.calibration_workloads import add_workload_arguments, scaled_job, uncalibrated
from optplan import InvalidInput, Plan, ShardingType, Topology, optimize
from optplan.measure.timing import Workload, time_in_turns
from optplan.runtime import Batch, ShardedEmbeddings
from optplan.runtime.launch import LocalRanks
from optplan.torchrec import JobModel, stock_plan, to_sharding_plan


def silence_torchrec() -> None:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")


def keyed(batch: Batch) -> KeyedJaggedTensor:
    """A new one for each step, as from a data loader."""
    return KeyedJaggedTensor(list(batch.features), batch.ids, lengths=batch.lengths)


def our_step(plan: Plan, workload: Workload) -> Callable[[], None]:
    embeddings = ShardedEmbeddings(plan)
    return partial(workload.step, lambda batch: embeddings(keyed(batch)))


def torchrec_step(plan: Plan, workload: Workload) -> Callable[[], None]:
    model = JobModel(plan.job)
    [optimizer_class] = next(model.parameters())._optimizer_classes
    sharding = to_sharding_plan(plan, model)
    sharded = DistributedModelParallel(model, device=workload.device, plan=sharding, sharders=model.sharders())
    replicated = [name for name in plan if plan[name].sharding_type is ShardingType.DATA_PARALLEL]
    weights = [weight for name, weight in sharded.named_parameters() if name.split(".")[-2] in replicated]
    optimizers = [optimizer_class(weights, lr=0.01)] if weights else []  # TorchRec leaves these tables to the user

    def forward(batch: Batch) -> dict[str, Tensor]:
        [output] = sharded(keyed(batch)).values()
        if plan.job.tables[0].is_sequence:
            return {feature: vectors.values() for feature, vectors in output.items()}
        return output.to_dict()

    def step() -> None:
        workload.step(forward)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return step


def measure(plans: list[Plan], rounds: int) -> np.ndarray:
    """Median milliseconds, by runtime (TorchRec's, then ours) and plan. NaN if TorchRec cannot run the plan."""
    os.environ["LOCAL_WORLD_SIZE"] = str(plans[0].job.topology.local_world_size)
    silence_torchrec()
    workload = Workload(plans[0].job)
    steps = {(1, index): our_step(plan, workload) for index, plan in enumerate(plans)}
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
