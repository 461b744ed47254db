"""Results as headings, sentences and tables, which print as plain text or as HTML. Users' text stays text in both."""

import html
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

from rich.cells import cell_len
from rich.console import Console
from rich.segment import Segment, Segments
from rich.table import Table


@dataclass(frozen=True)
class Grid:
    """A table. `align` has "<" or ">" for each column."""

    titles: Sequence[str]
    align: str
    rows: Sequence[Sequence[str]]


Block = str | Grid


class Printable(ABC):
    """A result that shows its `_blocks` as text in a terminal, and as HTML in a notebook."""

    @abstractmethod
    def _blocks(self) -> list[Block]: ...

    def __str__(self) -> str:
        return as_text(self._blocks())

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return as_html(self._blocks())


def as_text(blocks: Iterable[Block]) -> str:
    """Puts sentences on consecutive lines, and sets each table apart with blank lines."""
    parts = [f"\n{_grid_text(block)}\n" if isinstance(block, Grid) else printable(block) for block in blocks]
    return "\n".join(parts).replace("\n\n\n", "\n\n").strip("\n")


def as_html(blocks: Iterable[Block]) -> str:
    parts = [_grid_html(block) if isinstance(block, Grid) else f"<p>{escaped(block)}</p>" for block in blocks]
    # These classes stop Jupyter from typesetting what lies between two dollar signs.
    return '<div class="tex2jax_ignore mathjax_ignore">' + "\n".join(parts) + "</div>"


def printable(text: str) -> str:
    """Spells out control characters, so that a name cannot move the cursor or start a line of its own."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def escaped(text: str) -> str:
    """Returns HTML that is safe both between tags and in a quoted attribute."""
    return html.escape(printable(text))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some_tables(names: Sequence[str]) -> str:
    shown = ", ".join([*map(repr, names[:5]), *(["..."] if len(names) > 5 else [])])
    return f"{counted(len(names), 'table')} ({shown})"


def rank_ranges(ranks: Iterable[int], most: int = 6) -> str:
    """Writes ranks as runs, such as "0-3, 8, 12-15", and cuts the list short after `most` of them."""
    ordered = sorted(set(ranks))
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])]
    shown = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:most])
    return shown if len(runs) <= most else f"{shown}, ... ({len(ordered):,} ranks)"


def _grid_text(grid: Grid) -> str:
    """Gives rich each column as one cell of raw lines. It neither parses nor wraps those, which takes far longer."""
    table, cells = Table.grid(padding=(0, 2, 0, 0)), []
    for side, column in zip(grid.align, zip(grid.titles, *grid.rows, strict=True), strict=True):
        title, *values = map(printable, column)
        width = max(map(cell_len, (title, *values)))
        lines = [title, "-" * width, *values]
        if side == ">":
            lines = [" " * (width - cell_len(line)) + line for line in lines]
        table.add_column(width=width)
        cells.append(Segments(map(Segment, lines), new_lines=True))
    table.add_row(*cells)
    text = "".join(segment.text for segment in Console(width=2**31, height=1).render(table))
    return "\n".join(line.rstrip() for line in text.splitlines())


def _grid_html(grid: Grid) -> str:
    styles = [f"text-align: {'left' if side == '<' else 'right'}" for side in grid.align]
    styles[0] += "; max-width: 40ch; overflow-wrap: anywhere"  # or a long name pushes the other columns off the page

    def row(tag: str, cells: Sequence[str]) -> str:
        styled = zip(styles, cells, strict=True)
        return "<tr>" + "".join(f'<{tag} style="{style}">{escaped(cell)}</{tag}>' for style, cell in styled) + "</tr>"

    body = "\n".join(row("td", cells) for cells in grid.rows)
    return f"<table><thead>{row('th', grid.titles)}</thead><tbody>\n{body}\n</tbody></table>"
