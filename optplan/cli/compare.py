"""`optplan compare` runs every solver on a job."""

import argparse
import json

from optplan.cli import options
from optplan.cli.progress import live_progress
from optplan.files.plan_file import headline
from optplan.planning.comparison import ALL_SOLVERS, compare


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_job_arguments(parser)
    parser.add_argument("--solvers", default=",".join(ALL_SOLVERS), metavar="A,B", help="default: %(default)s")
    options.add_solver_arguments(parser, choose_solver=False)
    parser.add_argument("-o", "--output", metavar="PLAN.json", help="save the best plan")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> None:
    if args.output is not None:
        options.check_output(args.output, args.job, args.profile)
    job = options.job_from(args)
    with live_progress() as show:
        result = compare(job, solvers=args.solvers.split(","), progress=show, **options.solver_options(args))
    figures = {name: {"error": reason} for name, reason in result.failures.items()} | {
        name: headline(plan) | {"cost_model": plan.cost_model, "seconds": plan.report and plan.report.seconds}
        for name, plan in result.items()
    }
    try:
        if args.output is not None:
            result.best.save(args.output)
    finally:
        print(json.dumps(figures, indent=2) if args.json else result)
