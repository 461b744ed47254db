"""One line of live progress on standard error, if that is a terminal. It is erased at the end."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import rich.progress
from rich.console import Console

from optplan.display.summary import format_ms
from optplan.solvers.control.settings import Progress


@contextmanager
def progress_line(
    text: str, *columns: rich.progress.ProgressColumn, shown: bool = True
) -> Iterator[Callable[..., None]]:
    """Yields a function that sets the line's `description`, or the part `completed`. Warnings print above the line.

    The line is drawn only when that function is called, so that it takes no core from the work.
    """
    console = Console(stderr=True, soft_wrap=True)
    console.quiet = not (shown and console.is_interactive and console.file.isatty())
    with rich.progress.Progress(
        "{task.description}",
        *columns,
        console=console,
        auto_refresh=False,
        transient=True,
        disable=console.quiet,
        redirect_stdout=False,
    ) as line:
        yield partial(line.update, line.add_task(text, total=1), refresh=True)


@contextmanager
def live_progress() -> Iterator[Callable[[str, Progress], None]]:
    """Yields a function that shows the progress of the named solver."""
    with progress_line("Starting; the first run compiles the search, which takes about a minute") as update:
        yield lambda solver, progress: update(description=_describe(solver, progress))


def _describe(solver: str, progress: Progress) -> str:
    seconds, best, bound = progress
    parts = [f"{solver} {seconds:5.1f} s", "no plan yet" if best is None else f"best {format_ms(best)} ms"]
    if bound:
        parts.append(f"bound {format_ms(bound)} ms")
    if best is not None:
        parts += [f"gap {max(best / bound - 1, 0):.2%}"] if bound else []
        parts.append("(Ctrl-C keeps it)")
    return "  ".join(parts)
