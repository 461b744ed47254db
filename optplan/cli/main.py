"""The `optplan` command.

Each command is the module of this package that has its name, with `add_arguments(parser)` and `run(args)`. Only the
chosen command's module is imported, so none pays for another's libraries.
"""

import argparse
import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence

from optplan.display.text import printable
from optplan.models.common.errors import OptplanError
from optplan.models.common.validation import suggestion

COMMANDS = {
    "plan": "find the best sharding plan for a job",
    "profile": "measure sample batches, so that plans size caches and see skewed ids",
    "size": "find the capacities of tables of raw ids, for a miss rate or for so much memory",
    "calibrate": "time this hardware, so that plans answer to the clock",
    "compare": "run every solver on a job, side by side",
    "sweep": "plan a job for several GPUs and cluster sizes, and find the smallest that fits",
    "export": "write a job's integer program as an LP or MPS file",
    "bench": "run a job, scaled down, on this machine, and compare the model with the clock",
    "trial": "time TorchRec's plan and some of optplan's on your cluster, and save the fastest",
    "audit": "price the plan in a TorchRec job's log, and show what optplan's would save",
    "show": "print a saved plan, or the versions in a published folder",
    "explain": "show what a table's other choices would cost",
    "report": "write a saved plan as one HTML page, with plots",
    "validate": "check that a saved plan was made for a job",
    "diff": "show what changes between two plans, and how many bytes move",
    "store": "list, show, name, export, roll back and remove stored plans",
}

EXIT_INTERRUPTED = 130
EXIT_BROKEN_PIPE = 141


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a table's name need not fit the terminal's encoding
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _complain("warning", message)
        try:
            exit_code = _run(list(sys.argv[1:] if argv is None else argv))
            sys.stdout.flush()
        except OptplanError as error:
            _complain("error", error)
            return error.exit_code
        except KeyboardInterrupt:
            _complain("error", "interrupted")
            return EXIT_INTERRUPTED
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains as it exits
            return EXIT_BROKEN_PIPE
        except (OSError, MemoryError, ImportError) as error:  # some commands need torch, which is optional
            _complain("error", str(error) or "out of memory")
            return 1
    return exit_code


def _run(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="optplan", description="Shards a recommendation model's embedding tables over a cluster."
    )
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if argv[:1] == [name]:
            module = importlib.import_module(f"optplan.cli.{name}")
            module.add_arguments(command)
            return module.run(_parse(command, argv[1:])) or 0
    if argv and not argv[0].startswith("-"):
        parser.error(f"unknown command {argv[0]!r}; {suggestion(argv[0], COMMANDS)}")
    if parser.parse_args(argv).version:
        from importlib.metadata import version

        print("optplan", version("optplan"))
        return 0
    parser.print_help(sys.stderr)
    return 2


def _parse(command: argparse.ArgumentParser, argv: list[str]) -> argparse.Namespace:
    args, unknown = command.parse_known_args(argv)
    for word in unknown:
        options = [option for option in command._option_string_actions if option.startswith("--")]
        advice = f"; {suggestion(word.partition('=')[0], options)}" if word.startswith("-") else ""
        command.error(f"unexpected argument {word!r}{advice}")
    return args


def _complain(kind: str, message: object) -> None:
    lines = f"optplan: {kind}: {message}".split("\n")
    print("\n".join(map(printable, lines)), file=sys.stderr)
