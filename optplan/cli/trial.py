"""`optplan trial` times TorchRec's plan and some of ours on the job's own cluster, and saves the fastest."""

import argparse
import json
import os
from functools import partial
from typing import TYPE_CHECKING

from rich.markup import escape
from rich.progress import BarColumn, TimeElapsedColumn

from optplan.cli import options
from optplan.cli.progress import progress_line
from optplan.cli.report import check_page, write_page
from optplan.display.text import printable
from optplan.models.common.enums import Device, Runtime
from optplan.models.common.errors import InvalidInput, OptplanError
from optplan.models.common.validation import number, whole_number
from optplan.models.inputs.job import Job
from optplan.plan import Plan
from optplan.planning.optimize import as_job, optimize
from optplan.solvers.control.result import Termination
from optplan.solvers.control.settings import Settings

if TYPE_CHECKING:
    from optplan.measure.trial.result import Trial


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_job_arguments(parser, choose_runtime=False)
    options.add_solver_arguments(parser)
    add = parser.add_argument
    add("-o", "--output", metavar="PLAN.json", help="save the fastest plan")
    add("--report", metavar="PAGE.html", help="write it as a page, with the times and beside TorchRec's plan")
    add("--json", action="store_true", help="print JSON")
    add(
        "--runtime",
        dest="runs_on",
        choices=[*map(str, Runtime), "both"],
        help="default: torchrec, if it can run the job",
    )
    add("--plans", type=int, default=3, metavar="N", help="how many of ours to time, at most (default: %(default)s)")
    add("--against", action="append", default=[], metavar="PLAN.json", help="also time this plan; may be repeated")
    add("--rounds", type=int, default=5, metavar="N", help="turns for each plan (default: %(default)s)")
    add("--steps", type=int, default=10, metavar="N", help="in each of a turn's three runs (default: %(default)s)")
    add("--warm-up", type=int, default=5, metavar="N", help="steps before those (default: %(default)s)")
    add("--timeout", type=float, default=1800, metavar="SECONDS", help="for one turn (default: %(default)g)")
    add("--device", choices=[*map(str, Device)], help="default: the job's, or cpu if there is no GPU")
    add("--storage-dir", metavar="FOLDER", help="where key_value tables keep their rows, on every host")
    parser.epilog = "Launch it as you launch training. Without a launcher, it starts the job's ranks on this machine."


def run(args: argparse.Namespace) -> None:
    from optplan.measure.calibration.session import chosen_device  # only now, as they import torch
    from optplan.measure.trial.launched import launched_ranks
    from optplan.measure.trial.session import run_trial
    from optplan.measure.trial.turn import Rules

    def progress(done: float, whose: str) -> None:
        update(completed=done, description=escape(printable(f"Timing {whose}")))

    with launched_ranks() as launched:
        if launched and launched.rank:
            launched.follow()
            return
        _check(args)
        given = {path: Plan.load(path) for path in args.against}
        job = (
            _job_of(given[args.against[0]], args)
            if given and not (args.job or args.example)
            else options.job_from(args)
        )
        device = chosen_device(args.device or (Device.CPU if job.topology.device is Device.CPU else None))
        rules = Rules(device, args.rounds, args.steps, args.warm_up, args.timeout, args.storage_dir)
        choices = {"plans": args.plans, "given": given, "runtime": args.runs_on}
        with progress_line("Planning", BarColumn(), TimeElapsedColumn()) as update:
            trial = run_trial(job, partial(_solve, args), rules, **choices, launched=launched, progress=progress)
        _finish(trial, args)  # before the other ranks leave, which some launchers take for the end


def _check(args: argparse.Namespace) -> None:
    """No planning or timing must be lost to a mistake."""
    if args.output is not None:
        options.check_output(args.output, args.job, args.profile)
    check_page(args.report, args.output, args.job, args.profile, *args.against)
    Settings(**options.solver_options(args))
    for flag in ("plans", "rounds", "steps", "warm_up"):
        whole_number(f"--{flag.replace('_', '-')}", getattr(args, flag), 1, 10**5)
    number("--timeout", args.timeout, 1, 10**6)
    if args.storage_dir is not None and not os.path.isdir(args.storage_dir):
        raise InvalidInput(f"--storage-dir: there is no folder {args.storage_dir}")


def _job_of(plan: Plan, args: argparse.Namespace) -> Job:
    """A TorchRec job has no job file, but its plans hold the job. They hold only the name of a user's perf model."""
    return as_job(plan.job, perf_model="critical_path", **options.job_options(args))


def _solve(args: argparse.Namespace, job: Job, share: float) -> Plan:
    limits = {"time_limit": args.time_limit * share, "work_limit": args.work_limit and args.work_limit * share}
    plan = optimize(job, **options.solver_options(args) | limits)
    if plan.report and plan.report.termination == Termination.INTERRUPTED:
        raise KeyboardInterrupt
    return plan


def _finish(trial: "Trial", args: argparse.Namespace) -> None:
    fastest, rival = trial.fastest, trial.rival
    try:
        if fastest and fastest.plan and args.output is not None:
            fastest.plan.save(args.output)
    finally:  # a full disk must not cost the user the result
        print(json.dumps(trial.figures(), indent=2) if args.json else trial, flush=True)
    if fastest is None or fastest.plan is None:
        if not all(entry.failure for entry in trial.entries):
            raise KeyboardInterrupt
        only_torchrec = all(entry.runtime == "torchrec" for entry in trial.entries)
        advice = "; --runtime optplan runs more" if only_torchrec else ""
        raise OptplanError(f"no plan could run, so none was saved{advice}")
    write_page(args.report, fastest.plan, rival and rival.plan, str(rival), trial)
    if args.output is not None and not args.json:
        print(printable(f"Saved to {args.output}"), flush=True)
