"""`optplan calibrate` times this hardware, and writes a topology with its costs."""

import argparse
import os
from contextlib import nullcontext
from pathlib import Path

from rich.progress import BarColumn, TaskProgressColumn, TimeElapsedColumn

from optplan.cli.progress import progress_line
from optplan.display.text import printable
from optplan.files.atomic import check_writable
from optplan.models.common.enums import Device
from optplan.models.common.errors import InvalidInput
from optplan.models.common.text_files import read_toml


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--world-size", type=int, metavar="N", help="ranks to start here; not needed under torchrun")
    parser.add_argument("-o", "--output", default="machine.toml", metavar="FILE", help="default: %(default)s")
    parser.add_argument("--device", choices=[*map(str, Device)], help="default: cuda if there is a GPU")
    parser.add_argument("--seconds", type=float, default=110, help="how long to measure for (default: %(default)g)")


def run(args: argparse.Namespace) -> None:
    is_launched = "RANK" in os.environ and "WORLD_SIZE" in os.environ
    is_first = not is_launched or os.environ["RANK"] == "0"
    if is_first:
        _check_output(args.output)
    from optplan.measure.calibration.session import calibrate, launched_ranks  # only now, as it imports torch

    def progress(done: float) -> None:
        update(completed=done, description="Timing plans" if done < 1 else "Fitting")

    bar = progress_line("Starting the ranks", BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), shown=is_first)
    with launched_ranks(args.device) if is_launched else nullcontext(), bar as update:
        report = calibrate(args.world_size, device=args.device, seconds=args.seconds, progress=progress)
    if is_first:
        report.save(args.output)
        print(report)
        print(printable(f'Wrote {args.output}. To plan with it, put topology = "{args.output}" in a job file.'))


def _check_output(path: str) -> None:
    """Two minutes of measuring must not be lost to a bad path, nor a job file to a mistaken one."""
    check_writable(path)
    if not Path(path).is_file():
        return
    try:
        is_machine_file = read_toml(path).keys() <= {"topology"}
    except InvalidInput:
        is_machine_file = False
    if not is_machine_file:
        raise InvalidInput(f"{path}: holds more than a topology, and would be overwritten; choose another name")
