"""Plan quality and planning time of each of optplan's solvers beside TorchRec's planner.

    python benchmarks/planner.py [JOB.toml ...] [--time-limit SECONDS] [--rounds N] [--cost-model NAME]

Without job files it runs the shipped examples. The planners take turns in each round, and the medians are printed.
Critical paths are by one cost model, whichever planner made the plan; seconds are measured, and leave out imports and
the one-time compilation of the search.
"drop-in" is `OptimalShardingPlanner` on the job's TorchRec model, offered every sharding type. "drop-in, enumerator" is
the same with its constraints inside an enumerator, so that TorchRec costs every option.
"""

import argparse
import logging
import statistics
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.stats import NoopEmbeddingStats

from optplan import NoPlanFound, Plan, ShardingType, examples, optimize
from optplan.display.summary import describe_size, format_gap, format_ms
from optplan.display.text import Grid, as_text
from optplan.files import read_job
from optplan.models.costs.registry import cost_model_of
from optplan.models.inputs.job import Job
from optplan.plan import priced_plan
from optplan.solvers.control.settings import Solver
from optplan.solvers.warm_up import warm_up
from optplan.torchrec import JobModel, OptimalShardingPlanner, stock_plan

STOCK = "torchrec"
Run = tuple[Plan, float]


def run_stock(job: Job, args: argparse.Namespace) -> Run:
    plan = stock_plan(job, args.stock_time_limit)
    return plan, plan.report.seconds


def run_solver(solver: str, job: Job, args: argparse.Namespace) -> Run:
    started = time.perf_counter()
    plan = optimize(job, solver=solver, time_limit=args.time_limit)
    return plan, time.perf_counter() - started


def run_drop_in(own_enumerator: bool, job: Job, args: argparse.Namespace) -> Run:
    model = JobModel(job)
    arguments = model.planner_arguments()
    for constraints in arguments["constraints"].values():
        constraints.sharding_types = constraints.sharding_types or [kind.value for kind in ShardingType]
    started = time.perf_counter()
    if own_enumerator:
        arguments["enumerator"] = EmbeddingEnumerator(arguments["topology"], job.batch_size, arguments["constraints"])
    arguments |= {"stats": NoopEmbeddingStats(), "time_limit": args.time_limit, "cost_model": job.cost_model}
    planner = OptimalShardingPlanner(**arguments)
    planner.plan(model, model.sharders())
    plan, seconds = planner.last_plan, time.perf_counter() - started
    if own_enumerator and job.cost_model != "torchrec":  # its time and its bound are by TorchRec's estimates
        plan = priced_plan(plan.job.but(cost_model=job.cost_model, perf_model=job.perf_model), plan.placements)
    return plan, seconds


PLANNERS: dict[str, Callable[[Job, argparse.Namespace], Run]] = {
    STOCK: run_stock,
    **{solver.value: partial(run_solver, solver) for solver in Solver},
    "drop-in": partial(run_drop_in, False),
    "drop-in, enumerator": partial(run_drop_in, True),
}


def measure(job: Job, args: argparse.Namespace) -> dict[str, list[Run]]:
    runs = defaultdict(list)
    for _ in range(args.rounds):
        for name in args.planners:
            try:
                runs[name].append(PLANNERS[name](job, args))
            except NoPlanFound:
                continue
    return runs


def table_of(runs: dict[str, list[Run]], names: list[str]) -> Grid:
    medians = {
        name: [
            statistics.median(column)
            for column in zip(*((p.critical_path_ms, p.gap, s) for p, s in found), strict=True)
        ]
        for name, found in runs.items()
        if found
    }
    rows = []
    for name in names:
        if name not in medians:
            rows.append((name, "no plan", *"----"))
            continue
        (ms, gap, seconds), stock = medians[name], medians.get(STOCK)
        faster, sooner = (f"{stock[0] / ms:.2f}x", f"{stock[2] / seconds:.2f}x") if stock else "--"
        rows.append((name, format_ms(ms), faster, format_gap(gap), f"{seconds:.2f}", sooner))
    return Grid(
        ("planner", "critical path ms", "TorchRec's / this", "gap", "seconds", "TorchRec's / this"), "<>>>>>", rows
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help="job files, or names of examples")
    parser.add_argument("--planners", nargs="+", choices=PLANNERS, default=list(PLANNERS), metavar="NAME")
    parser.add_argument("--time-limit", type=float, default=10, help="for optplan (default: %(default)s)")
    parser.add_argument("--stock-time-limit", type=float, default=60, help="for TorchRec (default: %(default)s)")
    parser.add_argument("--cost-model", metavar="NAME", help="hardware or torchrec (default: the job's)")
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    for solver in Solver:
        warm_up(solver)
    for source in args.jobs or examples.NAMES:
        job = examples.load(source) if source in examples.NAMES else read_job(source)
        job = job.naming(cost_model_of(job.naming(args.cost_model or job.cost_model)).job.priced_by)
        title = f"{Path(source).stem}: {describe_size(job)}, by the {job.cost_model} model"
        print(as_text([title, table_of(measure(job, args), args.planners)]), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
