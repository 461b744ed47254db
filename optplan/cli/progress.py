"""One line of live progress, on a terminal only."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from optplan.display.summary import format_ms
from optplan.solvers.control.settings import Progress

_ERASE_LINE = "\r\x1b[K"


@contextmanager
def live_progress() -> Iterator[Callable[[str, Progress], None]]:
    """Gives a function that shows a solver's progress on standard error. The line is erased at the end."""
    _show("Starting; the first run compiles the search, which takes about 20 s")
    try:
        yield lambda solver, progress: _show(_describe(solver, progress))
    finally:
        erase_progress()


def erase_progress() -> None:
    _show("")


def _describe(solver: str, progress: Progress) -> str:
    seconds, best, bound = progress
    parts = [f"{solver} {seconds:5.1f} s", "no plan yet" if best is None else f"best {format_ms(best)} ms"]
    if bound:
        parts.append(f"bound {format_ms(bound)} ms")
    if best is not None:
        parts += [f"gap {max(best / bound - 1, 0):.2%}"] if bound else []
        parts.append("(Ctrl-C keeps it)")
    return "  ".join(parts)


def _show(line: str) -> None:
    if not sys.stderr.isatty() or os.environ.get("TERM") == "dumb":
        return
    columns = os.get_terminal_size(sys.stderr.fileno()).columns or 80
    print(_ERASE_LINE + line[: columns - 1], end="", file=sys.stderr, flush=True)
