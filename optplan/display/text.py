"""Results as headings, sentences and tables, which print as plain text or as HTML. Users' text stays text in both."""

import html
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Grid:
    """A table. `align` has "<" or ">" for each column."""

    titles: Sequence[str]
    align: str
    rows: Sequence[Sequence[str]]


Block = str | Grid


def as_text(blocks: Iterable[Block]) -> str:
    """Sentences go on consecutive lines, and a blank line sets each table apart."""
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
    """HTML that is safe both between tags and in a quoted attribute."""
    return html.escape(printable(text))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def rank_ranges(ranks: Iterable[int], most: int = 6) -> str:
    """Such as "0-3, 8, 12-15", cut short after `most` runs."""
    ordered = sorted(set(ranks))
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    shown = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs[:most])
    return shown if len(runs) <= most else f"{shown}, ... ({len(ordered):,} ranks)"


def _grid_text(grid: Grid) -> str:
    rows = [[printable(cell) for cell in row] for row in (grid.titles, *grid.rows)]
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join("  ".join(map(_pad, row, grid.align, widths)).rstrip() for row in rows)


def _pad(cell: str, side: str, width: int) -> str:
    padding = " " * (width - _width(cell))
    return cell + padding if side == "<" else padding + cell


def _width(cell: str) -> int:
    if cell.isascii():
        return len(cell)
    return sum(1 + (unicodedata.east_asian_width(char) in "WF") for char in cell if not unicodedata.combining(char))


def _grid_html(grid: Grid) -> str:
    styles = [f"text-align: {'left' if side == '<' else 'right'}" for side in grid.align]
    styles[0] += "; max-width: 40ch; overflow-wrap: anywhere"  # or a long name pushes the other columns off the page

    def row(tag: str, cells: Sequence[str]) -> str:
        styled = zip(styles, cells, strict=True)
        return "<tr>" + "".join(f'<{tag} style="{style}">{escaped(cell)}</{tag}>' for style, cell in styled) + "</tr>"

    body = "\n".join(row("td", cells) for cells in grid.rows)
    return f"<table><thead>{row('th', grid.titles)}</thead><tbody>\n{body}\n</tbody></table>"
