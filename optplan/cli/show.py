"""`optplan show` prints a saved plan."""

import argparse
import sys

from optplan.cli import options
from optplan.files.plan_file import write_plan
from optplan.plan import Plan


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("plan", metavar="PLAN.json")
    options.add_view_arguments(parser)


def run(args: argparse.Namespace) -> None:
    print_plan(Plan.load(args.plan), args)


def print_plan(plan: Plan, args: argparse.Namespace) -> None:
    if args.json:
        write_plan(plan, sys.stdout)
    else:
        print(plan.describe(args.full))
