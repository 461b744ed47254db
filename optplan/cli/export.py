"""`optplan export` writes a job's integer program."""

import argparse

from optplan.cli import options
from optplan.planning.export import export_program


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_job_arguments(parser)
    parser.add_argument("-o", "--output", default="model.lp", metavar="FILE", help=".lp or .mps (default: %(default)s)")


def run(args: argparse.Namespace) -> None:
    options.check_output(args.output, args.job, args.profile)
    model = export_program(options.job_from(args), args.output).model
    print(f"Wrote {model.numVariables():,} variables and {model.numConstraints():,} constraints to {args.output}")
