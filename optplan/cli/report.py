"""`optplan report` writes a saved plan as one HTML page."""

import argparse
from pathlib import Path

from optplan.display.report import as_page
from optplan.files.atomic import atomic_writer
from optplan.models.common.errors import InvalidInput
from optplan.plan import Plan


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("plan", metavar="PLAN.json")
    parser.add_argument("-o", "--output", metavar="PAGE.html", help="default: the plan's path, ending in .html")


def run(args: argparse.Namespace) -> None:
    plan = Plan.load(args.plan)
    output = args.output or str(Path(args.plan).with_suffix(".html"))
    path = Path(output)
    if path.is_file() and (path.samefile(args.plan) or path.suffix.lower() not in (".html", ".htm")):
        raise InvalidInput(f"{output}: is not a report, and would be overwritten; choose a name such as report.html")
    with atomic_writer(output) as file:
        file.write(as_page(plan))
    if path.is_file():  # and not a pipe, which must carry only the page
        print(f"Saved to {output}")
