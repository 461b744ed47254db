"""Draws a chart as HTML around an SVG. The SVG stretches to the page, and the text keeps its size at any width."""

import math

from optplan.display.charts.chart import Axis, Boxes, Chart, Line
from optplan.display.text import escaped

_PIXELS_PER_INCH = 100
_PIXELS_PER_CHARACTER = 6.6
_FEW_TICKS = 8  # with more, a narrow screen shows every other one


def as_figure(chart: Chart) -> str:
    x, y = chart.x, chart.y
    rules = [f'<path class="rule" d="M0 {_down(y, at)}H100"/>' for at, _ in y.marks() if y.ticks is None]
    shapes = [_boxes(chart, layer) if isinstance(layer, Boxes) else _line(chart, layer) for layer in chart.layers]
    y_ticks = "".join(f'<span style="top:{_down(y, at)}%">{escaped(label)}</span>' for at, label in y.marks())
    x_ticks = "".join(f'<span style="left:{_across(x, at)}%">{escaped(label)}</span>' for at, label in x.marks())
    margin = _PIXELS_PER_CHARACTER * max([4, *(len(label) for _, label in y.marks())])
    keys = "".join(_key(layer) for layer in chart.layers if layer.label)
    return f"""<figure>
<figcaption>{escaped(chart.title)}</figcaption>
<div class="y-name">{escaped(y.label)}</div>
<div class="chart" style="--margin:{margin:.0f}px;--height:{_PIXELS_PER_INCH * chart.height:.0f}px">
<div class="y-ticks">{y_ticks}</div>
<svg viewBox="0 0 100 100" preserveAspectRatio="none" role="img" aria-label="{escaped(chart.title)}">
{"".join(rules + shapes)}
</svg>
<div class="x-ticks{" many" * (len(x.marks()) > _FEW_TICKS)}">{x_ticks}</div>
<div class="x-name">{escaped(x.label)}</div>
</div>
<ul class="legend">{keys}</ul>
</figure>"""


def _boxes(chart: Chart, layer: Boxes) -> str:
    rectangles = []
    for box in layer.boxes:
        left, right = sorted(_across(chart.x, at) for at in (box.x, box.x + box.width))
        top, bottom = sorted(_down(chart.y, at) for at in (box.y, box.y + box.height))
        if left < right and top < bottom:
            paler = f' opacity="{box.opacity:g}"' if box.opacity < 1 else ""
            note = f"<title>{escaped(box.note)}</title>" * bool(box.note)
            size = f'width="{right - left:.5g}" height="{bottom - top:.5g}"'
            rectangles.append(f'<rect x="{left}" y="{top}" {size}{paler}>{note}</rect>')
    return f'<g fill="{layer.colour}">{"".join(rectangles)}</g>\n'


def _line(chart: Chart, line: Line) -> str:
    points = [f"{_across(chart.x, x)} {_down(chart.y, y)}" for x, y in line.points]
    dots = "".join(f'<path class="dot" d="M{points[index]}h0"/>' for index in line.dots)
    path = f'<path class="{"dashed" if line.dashed else "solid"}" d="M{"L".join(points)}"/>'
    return f'<g stroke="{line.colour}">{path}{dots}</g>\n'


def _key(layer: Boxes | Line) -> str:
    kind = "box" if isinstance(layer, Boxes) else "dashed" if layer.dashed else "solid"
    return f'<li><i class="{kind}" style="color:{layer.colour}"></i>{escaped(layer.label)}</li>'


def _across(axis: Axis, value: float) -> float:
    """Per cent of the way along an axis."""
    start, end, at = (math.log(each) if axis.log else each for each in (axis.start, axis.end, value))
    return round(float(100 * (at - start) / (end - start)), 3)


def _down(axis: Axis, value: float) -> float:
    return round(100 - _across(axis, value), 3)
