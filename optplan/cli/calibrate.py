"""`optplan calibrate`"""

import argparse
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

from optplan.display.text import printable
from optplan.files.atomic import check_writable
from optplan.models.common.enums import Device
from optplan.models.common.errors import InvalidInput, OptplanError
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
    try:
        from optplan.measure.calibration import calibrate
        from optplan.measure.calibration.session import launched_ranks
    except ImportError as error:
        raise OptplanError(str(error)) from None
    with launched_ranks(args.device) if is_launched else nullcontext(), _progress_bar(is_first) as progress:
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


@contextmanager
def _progress_bar(is_shown: bool) -> Iterator[Callable[[float], None]]:
    """It is drawn only between measurements, so that it takes no core from them."""
    console = Console(stderr=True)
    columns = "{task.description}", BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    is_hidden = not (is_shown and console.is_terminal)
    with Progress(*columns, console=console, auto_refresh=False, transient=True, disable=is_hidden) as bar:
        task = bar.add_task("Starting the ranks", total=1)
        yield lambda done: bar.update(
            task, completed=done, description="Timing plans" if done < 1 else "Fitting", refresh=True
        )
