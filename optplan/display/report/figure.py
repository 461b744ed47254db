"""Embeds a chart in the page as SVG."""

import io
import re
import warnings
from collections.abc import Callable
from typing import Any

from matplotlib import style
from matplotlib.figure import Figure

from optplan.display.text import escaped

# Text stays text, for the browser to draw in any script. The salt makes the ids, and so the page, the same each time.
_SETTINGS = {"svg.fonttype": "none", "svg.hashsalt": "optplan"}


def as_figure(draw: Callable[..., object], *arguments: Any) -> str:
    """Returns the HTML of the chart that `draw(figure, *arguments)` makes, whatever the user's matplotlib style is."""
    file, notes = io.StringIO(), list[str]()
    with style.context(["default", _SETTINGS]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        draw(figure := Figure(), *arguments)
        # matplotlib has no tooltips, so a link holds the place of each.
        for boxes in (boxes for ax in figure.axes for boxes in ax.collections):
            own = getattr(boxes, "notes", [""])
            boxes.set_urls([str(number) if note else None for number, note in enumerate(own, len(notes))])
            notes += map(escaped, own)
        figure.savefig(file, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    svg = re.sub(r"\s*\n\s*", " ", file.getvalue()).replace("</a>", "</g>")
    svg = re.sub(r'<a xlink:href="(\d+)"[^>]*>', lambda link: f"<g><title>{notes[int(link[1])]}</title>", svg)
    svg = re.sub(r'<g id="[^"]*"', "<g", svg)  # each chart numbers its groups from 1, and a page's ids must differ
    return f"<figure>{svg[svg.index('<svg') :]}</figure>"
