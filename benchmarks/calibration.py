"""Compares predicted with measured step times, over many plans of workloads that the calibration never saw.

    optplan calibrate --world-size 2 -o machine.toml
    python -m benchmarks.calibration machine.toml

A step is the embeddings' forward and backward, from a prebuilt gradient. The plans take turns. The least of many
noisy times is too low, so the fastest plans meet the picks again in a playoff.
"""

import argparse
import json
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

from benchmarks.calibration_workloads import add_workload_arguments, scaled_job, uncalibrated
from optplan import Constraints, Plan, Topology, optimize
from optplan.models.job import Job
from optplan.models.pricing import price
from optplan.runtime.bench.timing import time_plans
from optplan.runtime.calibration.probes import random_plan
from optplan.runtime.calibration.report import relative_errors
from optplan.runtime.launch import LocalRanks

FINALISTS = 4
STEPS = 3  # timed in each turn of a plan, after one to warm up
RIVALS = (["table_wise"], ["column_wise"], ["row_wise"], ["table_wise", "data_parallel"], ["row_wise", "data_parallel"])


def add_plan_arguments(parser: argparse.ArgumentParser) -> None:
    add_workload_arguments(parser)
    parser.add_argument("--plans", type=int, default=24)


def varied_plans(job: Job, args: argparse.Namespace) -> list[Plan]:
    """First the plan that `optimize` picks with the calibration, and then the one without, which may be the same."""
    plans = [optimize(each, time_limit=args.time_limit) for each in (job, uncalibrated(job))]
    rivals = [optimize(job, constraints={"*": Constraints(sharding_types=kinds)}, solver="greedy") for kinds in RIVALS]
    random = np.random.default_rng(0)
    while len(plans) < args.plans:
        plan = rivals.pop() if rivals else random_plan(job, random)
        if all(plan.placements != other.placements for other in plans):
            plans.append(plan)
    return plans


def time_for(seconds: float, job: Job, plans: list[Plan], ranks: LocalRanks, rounds: int = 0) -> list[float]:
    """Each plan's milliseconds, by default from as many rounds as the model expects to fit in that time."""
    round_ms = (STEPS + 1) * sum(price(job, plan.placements).critical_path_ms for plan in plans)
    rounds = rounds or math.ceil(1000 * seconds / round_ms)
    return [timing.step_ms for timing in ranks.run(time_plans, plans, rounds, STEPS, 0)[0]]


def compare(job: Job, ranks: LocalRanks, args: argparse.Namespace) -> dict[str, list[float]]:
    """Each plan's milliseconds. A `playoff` has the two picks and then the fastest others, timed again."""
    plans = varied_plans(job, args)
    measured = time_for(args.seconds, job, plans, ranks, args.rounds)
    fastest = [index for index in np.argsort(measured) if index >= 2][:FINALISTS]
    finalists = [plans[index] for index in (0, 1, *fastest)]
    return {
        "calibrated": [price(job, plan.placements).critical_path_ms for plan in plans],
        "stock": [price(uncalibrated(job), plan.placements).critical_path_ms for plan in plans],
        "measured": measured,
        "playoff": time_for(args.seconds / 4, job, finalists, ranks, 4 * args.rounds),
    }


def rows(name: str, ms: dict[str, list[float]]) -> Iterator[str]:
    for picked, model in enumerate(["calibrated", "stock"]):
        correlation = spearmanr(ms[model], ms["measured"]).statistic
        factor = np.median(np.divide(ms[model], ms["measured"]))
        error, rest = (np.median(relative_errors(np.divide(ms[model], by), ms["measured"])) for by in (1, factor))
        behind = " | ".join(f"{ms[run][picked] / min(ms[run]) - 1:.1%}" for run in ("measured", "playoff"))
        yield f"| {name} | {model} | {correlation:.2f} | {error:.1%} | {rest:.1%} | {behind} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_plan_arguments(parser)
    parser.add_argument("--seconds", type=float, default=240, help="about how long to time each workload's plans")
    parser.add_argument("--rounds", type=int, default=0, help="a number of turns for each plan, in place of --seconds")
    parser.add_argument("--json", type=Path, help="a file for every plan's milliseconds")
    args = parser.parse_args()
    topology, records = Topology.load(args.machine), {}
    print("| Workload | Model | Spearman | Median error | Less a common factor | Pick over the fastest | Playoff |")
    print("| --- | --- | ---: | ---: | ---: | ---: | ---: |")
    with LocalRanks(topology.world_size, topology.device) as ranks:
        for name in args.workloads:
            records[name] = compare(scaled_job(name, args), ranks, args)
            print(*rows(name, records[name]), sep="\n", flush=True)
    if args.json:
        args.json.write_text(json.dumps(records))


if __name__ == "__main__":
    main()
