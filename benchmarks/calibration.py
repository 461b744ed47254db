"""Compares predicted with measured step times, over many plans of workloads that the calibration never saw.

    optplan calibrate --world-size 2 -o machine.toml
    python -m benchmarks.calibration machine.toml

A step is the embeddings' forward and backward, from a prebuilt gradient. The plans take turns. The least of many
noisy times is too low, so the fastest plans meet the picks again in a playoff. A shared machine's speed drifts, so a
second calibration, as long as the usual one, is made between each workload's rounds. It too sees only its own probes.
"""

import argparse
import json
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

from benchmarks.calibration_workloads import add_workload_arguments, scaled_job, uncalibrated
from optplan import Constraints, Plan, Topology, optimize
from optplan.measure.calibration.fit import Sample, cross_validated_fit
from optplan.measure.calibration.probes import random_plan
from optplan.measure.calibration.report import relative_errors
from optplan.measure.calibration.session import DEFAULT_SECONDS, measure_probe
from optplan.measure.timing import Timing, time_plans
from optplan.models.costs.pricing import price
from optplan.models.costs.registry import cost_model_of
from optplan.models.inputs.job import Job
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


def rounds_in(seconds: float, job: Job, plans: list[Plan]) -> int:
    """As many as the model expects to fit in that time."""
    return math.ceil(1000 * seconds / (STEPS + 1) / sum(predict(job, plans)))


def predict(job: Job, plans: list[Plan]) -> list[float]:
    return [price(cost_model_of(job), plan.placements).critical_path_ms for plan in plans]


def time_with_probes(plans: list[Plan], rounds: int, topology: Topology) -> tuple[list[Timing], list[list[Sample]]]:
    """On every rank."""
    probes, spent = [], 0.0

    def keep_up(done: float) -> None:
        nonlocal spent
        while spent < done * DEFAULT_SECONDS:
            samples, elapsed = measure_probe(topology, len(probes))
            probes.append(samples)
            spent += elapsed

    return time_plans(plans, rounds, STEPS, 0, keep_up), probes


def compare(job: Job, ranks: LocalRanks, args: argparse.Namespace) -> dict[str, list[float]]:
    """Each plan's milliseconds. A `playoff` has the two picks and then the fastest others, timed again."""
    plans, stock = varied_plans(job, args), uncalibrated(job)
    rounds = args.rounds or rounds_in(args.seconds, job, plans)
    timings, probes = ranks.run(time_with_probes, plans, rounds, stock.topology)[0]
    measured = [timing.step_ms for timing in timings]
    fastest = [index for index in np.argsort(measured) if index >= 2][:FINALISTS]
    finalists = [plans[index] for index in (0, 1, *fastest)]
    rounds = 4 * args.rounds or rounds_in(args.seconds / 4, job, finalists)
    interleaved = cross_validated_fit(probes, job.topology.calibration.widest_in_loop)[0]
    return {
        "calibrated": predict(job, plans),
        "interleaved": predict(replace(job, topology=replace(job.topology, calibration=interleaved)), plans),
        "stock": predict(stock, plans),
        "measured": measured,
        "playoff": [timing.step_ms for timing in ranks.run(time_plans, finalists, rounds, STEPS, 0)[0]],
    }


def rows(name: str, ms: dict[str, list[float]]) -> Iterator[str]:
    """The interleaved calibration came too late to pick a plan."""
    for model, picked in {"calibrated": 0, "interleaved": None, "stock": 1}.items():
        correlation = spearmanr(ms[model], ms["measured"]).statistic
        factor = np.median(np.divide(ms[model], ms["measured"]))
        error, rest = (np.median(relative_errors(np.divide(ms[model], by), ms["measured"])) for by in (1, factor))
        behind = " | ".join(
            "" if picked is None else f"{ms[run][picked] / min(ms[run]) - 1:.1%}" for run in ("measured", "playoff")
        )
        yield f"| {name} | {model} | {correlation:.2f} | {error:.1%} | {factor:.2f} | {rest:.1%} | {behind} |"


def run(args: argparse.Namespace) -> None:
    topology, records = Topology.load(args.machine), {}
    print(
        "| Workload | Model | Spearman | Median error | Common factor | Less that | Pick over the fastest | Playoff |"
    )
    print("| --- | --- | ---: | ---: | ---: | ---: | ---: | ---: |")
    with LocalRanks(topology.world_size, topology.device) as ranks:
        for name in args.workloads:
            records[name] = compare(scaled_job(name, args), ranks, args)
            print(*rows(name, records[name]), sep="\n", flush=True)
            if args.json:
                args.json.write_text(json.dumps(records))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_plan_arguments(parser)
    parser.add_argument("--seconds", type=float, default=240, help="about how long to time each workload's plans")
    parser.add_argument("--rounds", type=int, default=0, help="a number of turns for each plan, in place of --seconds")
    parser.add_argument("--json", type=Path, help="a file for every plan's milliseconds")
    run(parser.parse_args())


if __name__ == "__main__":
    main()
