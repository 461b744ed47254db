"""`optplan sweep` plans one job for several clusters."""

import argparse
import json
import os
from pathlib import Path

from optplan.cli import options
from optplan.cli.progress import live_progress
from optplan.files.atomic import atomic_writer, check_writable
from optplan.models.common.errors import InvalidInput
from optplan.models.inputs.presets import PRESETS
from optplan.planning.capacity import Sweep, sweep

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_job_arguments(parser)
    add = parser.add_argument
    add("--preset", metavar="A,B", help=f"of {', '.join(PRESETS)} (default: the job's own hardware)")
    add("--world-size", type=_whole_numbers, metavar="N,M", help="numbers of ranks (default: the job's)")
    add("--global-batch", type=int, metavar="N", help="samples in a step of all ranks together (default: the job's)")
    options.add_solver_arguments(parser)
    add("-o", "--output", metavar="ROWS.json", help="save the rows")
    add("--plot", metavar="FILE", help=f"save a plot, as {', '.join(_PLOT_SUFFIXES)}")
    add("--save-plans", metavar="FOLDER", help="save each plan there, as PRESET-RANKS.json")
    add("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> None:
    if args.output is not None:
        options.check_output(args.output, args.job, args.profile, args.plot)
    if args.plot is not None:
        if Path(args.plot).suffix.lower() not in _PLOT_SUFFIXES:
            raise InvalidInput(f"{args.plot}: a plot's name must end in one of {', '.join(_PLOT_SUFFIXES)}")
        check_writable(args.plot)
    if args.save_plans is not None:
        check_writable(os.path.join(args.save_plans, "plan.json"))
    presets = None if args.preset is None else args.preset.split(",")
    clusters = {"presets": presets, "world_sizes": args.world_size, "global_batch": args.global_batch}
    with live_progress() as show:
        result = sweep(options.job_from(args), **clusters, progress=show, **options.solver_options(args))
    rows = json.dumps(result.figures(), indent=2)
    print(rows if args.json else result, flush=True)
    if args.output is not None:
        with atomic_writer(args.output) as file:
            file.write(f"{rows}\n")
    for row in () if args.save_plans is None else result.rows:
        stem = os.path.join(args.save_plans, f"{row.preset or 'own'}-{row.world_size}")
        if row.plan:
            row.plan.save(f"{stem}.json")
        if row.offloaded and row.plan_without_offloading:
            row.plan_without_offloading.save(f"{stem}-without-offloading.json")
    if args.plot is not None:
        _save_plot(result, args.plot)


def _save_plot(result: Sweep, path: str) -> None:
    from matplotlib.figure import Figure  # only now, as it takes a while

    result.plot(Figure()).savefig(path, dpi=150)


def _whole_numbers(text: str) -> list[int]:
    if not all(word.strip().isdecimal() for word in text.split(",")):
        raise argparse.ArgumentTypeError(f"expected whole numbers such as 8,16,32, not {text!r}")
    return [int(word) for word in text.split(",")]
