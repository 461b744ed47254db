"""The arguments that several commands share."""

import argparse
import os
from functools import partial
from pathlib import Path
from typing import Any

from optplan import examples
from optplan.cli.progress import live_progress
from optplan.files.atomic import check_writable
from optplan.files.job_file import read_job
from optplan.models.common.errors import InvalidInput
from optplan.models.inputs.job import DEFAULT_GAP_LIMIT, JOB_OPTIONS, Job
from optplan.plan import Plan
from optplan.planning.optimize import as_job, optimize
from optplan.solvers.control.settings import Settings, Solver


def add_job_arguments(parser: argparse.ArgumentParser, choose_runtime: bool = True) -> None:
    parser.add_argument("job", nargs="?", metavar="JOB.toml", help="a job file")
    parser.add_argument("--example", metavar="NAME", help=f"in place of a job file: {', '.join(examples.NAMES)}")
    parser.add_argument("--profile", metavar="FILE", help="measured traffic, from `optplan profile`")
    add_model_arguments(parser)
    if choose_runtime:
        parser.add_argument("--runtime", metavar="NAME", help="what runs the plan: optplan (the default) or torchrec")
    parser.add_argument("--wire", metavar="TYPE", help="fp32 (the default), bf16 or fp16, for outputs and gradients")
    parser.add_argument("--replicas", type=_number_or_word, metavar="N", help="whole copies of the tables, or auto")
    parser.add_argument(
        "--features-by-name",
        action=argparse.BooleanOptionalAction,
        help="the model reads pooled features by name, so a replan may reorder a KeyedTensor's keys",
    )
    parser.add_argument("--sync-every", type=int, metavar="STEPS", help="between two averagings of the replicas")
    parser.add_argument(
        "--balance-memory", action=argparse.BooleanOptionalAction, help="the lowest peak within 2%% of the best plan"
    )


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cost-model", metavar="NAME", help="hardware (the default, unless calibrated) or torchrec")
    parser.add_argument(
        "--pipelined", action=argparse.BooleanOptionalAction, help="ids and cache misses travel during the step before"
    )
    parser.add_argument("--dense-ms", type=float, metavar="MS", help="what the rest of the model takes in a step")
    parser.add_argument("--dense-bytes", metavar="AMOUNT", help="its memory on each rank, such as 12GiB")
    parser.add_argument(
        "--exact-training",
        action=argparse.BooleanOptionalAction,
        help="keep columns whole under row-wise Adagrad, unless nothing else fits (the default)",
    )


def _number_or_word(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def job_options(args: argparse.Namespace) -> dict[str, Any]:
    """Returns the flags that were given and describe the job, as keywords for `optimize`."""
    return {key: value for key in JOB_OPTIONS if (value := getattr(args, key, None)) is not None}


def job_from(args: argparse.Namespace) -> Job:
    if (args.job is None) == (args.example is None):
        raise InvalidInput("give either a job file or an example, such as --example mlperf-dlrm")
    overrides = job_options(args)
    return as_job(examples.load(args.example), **overrides) if args.job is None else read_job(args.job, **overrides)


def add_solver_arguments(parser: argparse.ArgumentParser, choose_solver: bool = True) -> None:
    if choose_solver:
        parser.add_argument("--solver", default=Settings.solver, help=f"{', '.join(Solver)} (default: %(default)s)")
    parser.add_argument(
        "--time-limit", type=float, default=Settings.time_limit, metavar="SECONDS", help="default: %(default)g"
    )
    parser.add_argument(
        "--work-limit",
        type=float,
        metavar="UNITS",
        help="a fixed amount of work in place of the clock, for the same plan on any machine; a unit is about 1 s",
    )
    parser.add_argument(
        "--gap-limit", type=float, metavar="PART", help=f"stop once this gap is proved (default: {DEFAULT_GAP_LIMIT:g})"
    )
    parser.add_argument("--seed", type=int, default=Settings.seed, help="default: %(default)s")


def solver_options(args: argparse.Namespace) -> dict[str, Any]:
    """Returns the solver's arguments as keywords for `optimize`."""
    return {key: getattr(args, key) for key in ("solver", "time_limit", "work_limit", "seed") if key in args}


def solve(job: Job, args: argparse.Namespace, **keywords: Any) -> Plan:
    """Calls `optimize` with the solver's arguments and these keywords, and shows its progress."""
    with live_progress() as show:
        return optimize(job, progress=partial(show, args.solver), **solver_options(args), **keywords)


def add_view_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--full", action="store_true", help="list every rank and table, however many there are")
    parser.add_argument("--json", action="store_true", help="print JSON")


def check_output(output: str, *inputs: str | None) -> None:
    """Refuses, before any work is done, a path for a plan that cannot be written or would destroy an input."""
    check_writable(output)
    is_input = any(path and os.path.realpath(path) == os.path.realpath(output) for path in inputs)
    if is_input or (Path(output).suffix.lower() in (".csv", ".tsv", ".toml") and Path(output).exists()):
        raise InvalidInput(f"{output}: looks like an input, and would be overwritten; choose a name such as plan.json")
