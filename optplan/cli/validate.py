"""`optplan validate` checks that a saved plan was made for a job."""

import argparse

from optplan.cli import options
from optplan.plan import Plan
from optplan.result.fingerprint import require_same_inputs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("plan", metavar="PLAN.json")
    options.add_job_arguments(parser)


def run(args: argparse.Namespace) -> None:
    plan = Plan.load(args.plan)
    require_same_inputs(plan.job, options.job_from(args), what=args.plan)
    print(f"{args.plan} was made for these inputs (fingerprint {plan.fingerprint})")
