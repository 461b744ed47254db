"""`optplan report` writes a saved plan as one HTML page. Other commands' `--report` writes the same."""

import argparse
import os
from pathlib import Path
from typing import Any

from optplan.display.report import as_page
from optplan.files.atomic import atomic_writer, check_writable
from optplan.models.common.errors import InvalidInput
from optplan.plan import Plan


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("plan", metavar="PLAN.json")
    parser.add_argument("--against", metavar="OTHER.json", help="a plan to compare with")
    parser.add_argument("-o", "--output", metavar="PAGE.html", help="default: the plan's path, ending in .html")


def run(args: argparse.Namespace) -> None:
    plan, against = Plan.load(args.plan), None if args.against is None else Plan.load(args.against)
    output = args.output or str(Path(args.plan).with_suffix(".html"))
    check_page(output, args.plan, args.against)
    write_page(output, plan, against, Path(args.against or "").name)
    if Path(output).is_file():  # and not a pipe, which must carry only the page
        print(f"Saved to {output}")


def check_page(output: str | None, *others: str | None) -> None:
    """Refuses, before any work is done, a path for a page that cannot be written or would destroy another file."""
    if output is None:
        return
    check_writable(output)
    is_taken = any(other and os.path.realpath(other) == os.path.realpath(output) for other in others)
    if is_taken or (Path(output).is_file() and Path(output).suffix.lower() not in (".html", ".htm")):
        raise InvalidInput(f"{output}: is not a report, and would be overwritten; choose a name such as report.html")


def write_page(output: str | None, plan: Plan, *comparison: Any) -> None:
    """Writes a page if there is a path for it. `comparison` is the further arguments of `as_page`."""
    if output is not None:
        with atomic_writer(output) as file:
            file.write(as_page(plan, *comparison))
