"""Draws the README's picture: MLPerf's DLRM as TorchRec plans it, above optplan's plan. It needs TorchRec."""

import argparse
import math
from pathlib import Path

from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from optplan import Plan, examples, optimize, plots
from optplan.display.charts.style import INK, MUTED
from optplan.torchrec import stock_plan

PICTURE = Path(__file__).parents[1] / "docs" / "images" / "critical_path.png"


def draw(stock: Plan, ours: Plan, path: Path) -> None:
    figure, (upper, lower) = pyplot.subplots(2, sharex=True, figsize=(9, 4.9), layout="constrained")
    keys = timeline(stock, upper, "TorchRec's default planner") | timeline(ours, lower, "optplan")
    upper.label_outer()
    lower.set_xlabel(f"time of the embeddings in one training step (ms), by the {ours.cost_model} cost model")
    verdict = f"{stock.critical_path_ms / ours.critical_path_ms:.2f}\N{MULTIPLICATION SIGN} as fast, modelled"
    bound = math.floor(100 * ours.lower_bound_ms) / 100  # rounded down, so that it stays true
    lower.set_title(f"{verdict}; proven lower bound {bound:.2f} ms", loc="right", color=INK, fontsize=11)

    names = sorted(keys, key=lambda name: (name == "waiting", name.endswith("comms")))
    handles = [keys[name] for name in names]
    figure.legend(handles, names, loc="outside lower center", ncols=4, frameon=False, fontsize=9, labelcolor=INK)
    figure.suptitle("MLPerf DLRM: 26 tables on eight 40 GB A100s", color=MUTED, fontsize=10)
    figure.savefig(path, dpi=180)


def timeline(plan: Plan, ax: Axes, planner: str) -> dict[str, Patch]:
    """Draws a plan without its legend, and returns the legend's colours by name."""
    legend = plots.critical_path(plan, ax).get_legend()
    legend.remove()
    for line in list(ax.lines):
        line.remove()
    title = f"{planner}: {plan.critical_path_ms:.2f} ms"
    ax.set_title(title, loc="left", color=INK, fontsize=12, fontweight="bold")
    names = [text.get_text().partition(",")[0] for text in legend.get_texts()]
    return dict(zip(names, legend.get_patches(), strict=False))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=PICTURE)
    output = parser.parse_args().output
    job = examples.load("mlperf-dlrm")
    stock, ours = stock_plan(job), optimize(job)
    draw(stock, ours, output)
    print(f"TorchRec: {stock!r}\noptplan:  {ours!r}\nSaved to {output}")


if __name__ == "__main__":
    main()
