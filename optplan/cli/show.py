"""`optplan show` prints a saved plan, or the versions in a published folder."""

import argparse
import json
import os
import sys

from optplan.cli import options
from optplan.files.plan_file import write_plan
from optplan.plan import Plan
from optplan.published.folder import Folder
from optplan.published.listing import Listing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("plan", metavar="PLAN.json|FOLDER")
    options.add_view_arguments(parser)


def run(args: argparse.Namespace) -> None:
    if not os.path.isdir(args.plan):
        print_plan(Plan.load(args.plan), args)
        return
    listing = Listing(Folder(args.plan))
    print(json.dumps(listing.as_data(), indent=2) if args.json else listing.describe(args.full))
    if listing.fault:
        raise listing.fault


def print_plan(plan: Plan, args: argparse.Namespace) -> None:
    if args.json:
        write_plan(plan, sys.stdout)
    else:
        print(plan.describe(args.full))
