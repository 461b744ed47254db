"""`optplan explain` shows what a table's other choices would cost."""

import argparse

from optplan.plan import Plan


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("plan", metavar="PLAN.json")
    parser.add_argument("table", metavar="TABLE", help="the name of one of its tables")
    parser.add_argument("--full", action="store_true", help="list every choice")


def run(args: argparse.Namespace) -> None:
    print(Plan.load(args.plan).explain(args.table).describe(args.full))
