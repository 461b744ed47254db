"""Compares predicted with measured step times, over many plans of workloads that the calibration never saw.

    optplan calibrate --world-size 2 -o machine.toml
    python -m benchmarks.calibration machine.toml

A step is the embeddings' forward and backward, from a prebuilt gradient. The plans take turns.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

from benchmarks.calibration_workloads import add_workload_arguments, scaled_job, uncalibrated
from optplan import Constraints, Plan, optimize
from optplan.models.job import Job
from optplan.models.pricing import price
from optplan.runtime.calibration.measure import time_plans
from optplan.runtime.calibration.probes import random_plan
from optplan.runtime.calibration.report import relative_errors
from optplan.runtime.launch import LocalRanks

RIVALS = (["table_wise"], ["column_wise"], ["row_wise"], ["table_wise", "data_parallel"], ["row_wise", "data_parallel"])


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


def row(name: str, predicted: list[float], measured: list[float], picked: int) -> str:
    correlation = spearmanr(predicted, measured).statistic
    error = np.median(relative_errors(predicted, measured))
    return f"| {name} | {correlation:.2f} | {error:.1%} | {measured[picked] / min(measured) - 1:.1%} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_workload_arguments(parser)
    parser.add_argument("--plans", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=12, help="each has three timed steps of every plan")
    parser.add_argument("--json", type=Path, help="a file for every plan's milliseconds")
    args = parser.parse_args()
    jobs = {name: scaled_job(name, args) for name in args.workloads}
    print("| Workload, model | Spearman | Median error | Its pick, over the fastest |\n| --- | ---: | ---: | ---: |")
    records = {}
    topology = jobs[args.workloads[0]].topology
    with LocalRanks(topology.world_size, topology.device) as ranks:
        for name, job in jobs.items():
            plans = varied_plans(job, args)
            measured = [timing.step_ms for timing in ranks.run(time_plans, plans, args.rounds, 3, 0)[0]]
            records[name] = {"measured": measured}
            for picked, (model, priced) in enumerate({"calibrated": job, "stock": uncalibrated(job)}.items()):
                records[name][model] = [price(priced, plan.placements).critical_path_ms for plan in plans]
                print(row(f"{name}, {model}", records[name][model], measured, picked), flush=True)
    if args.json:
        args.json.write_text(json.dumps(records))


if __name__ == "__main__":
    main()
