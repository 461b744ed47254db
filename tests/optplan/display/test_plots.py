import io
import subprocess
import sys
from dataclasses import replace

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.text import Text

from optplan import InvalidInput, PerfModel, Table, Topology, plots
from optplan.display.charts.bars import rank_bars
from optplan.models.common.enums import Memory
from tests.optplan.sample_plans import TABLES, mixed_plan, plan_of, solved

matplotlib.use("agg")

PLOTS = [plots.critical_path, plots.memory, plots.placement, plots.progress, plots.trade_off]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


@pytest.fixture(scope="module")
def large_plan():
    tables = [Table(f"table_{index}", 1000 + index, 64) for index in range(2000)]
    choices = {table.name: ("table_wise", [index % 128]) for index, table in enumerate(tables)}
    return solved(plan_of(tables, Topology(128), **choices | {"table_0": ("row_wise",)}))


def boxes(ax, label=""):
    """The left, low, right and high edges of each box whose label starts so."""
    paths = [path for each in ax.collections if each.get_label().startswith(label) for path in each.get_paths()]
    return np.array([path.get_extents().extents for path in paths])


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def labels(ax):
    return [label.get_text() for label in ax.get_yticklabels()]


@pytest.mark.parametrize("plot", PLOTS)
def test_each_draws_on_the_axes_given_and_changes_no_settings(plot):
    settings = dict(matplotlib.rcParams)
    _, (other, ax) = pyplot.subplots(2)
    assert plot(solved(mixed_plan()), ax=ax) is ax
    assert ax.has_data()
    assert not other.has_data()
    assert len(pyplot.get_fignums()) == 1
    assert dict(matplotlib.rcParams) == settings
    with pytest.raises(InvalidInput, match="must be a Plan, not str"):
        plot("plan.json")


@pytest.mark.parametrize("plot", PLOTS)
def test_labels_stay_apart_and_on_the_figure_at_2000_tables_on_128_ranks(plot, large_plan):
    ax = plot(large_plan)
    ax.figure.draw_without_rendering()
    for ticks in (ax.get_xticklabels(), ax.get_yticklabels()):
        extents = [tick.get_window_extent() for tick in ticks]
        assert all(extent.count_overlaps(extents) == 1 for extent in extents)
    drawn, figure = ax.get_tightbbox(), ax.figure.bbox
    assert (drawn.min >= figure.min).all() and (drawn.max <= figure.max).all()


def test_the_timeline_shows_each_phase_after_the_one_before():
    plan = mixed_plan(cost_model="torchrec")
    ax = plots.critical_path(plan)
    left, top, right, bottom = boxes(ax, "backward compute").T
    assert ((top + bottom) / 2).tolist() == pytest.approx([0, 1, 2, 3])
    assert (right - left).tolist() == pytest.approx(plan.phases[-1].rank_ms)
    assert right.max() == pytest.approx(plan.critical_path_ms) == ax.get_xlim()[1]
    assert set(boxes(ax, "column_wise comms")[:, 1].round()) == {1, 3}


def test_timelines_that_share_an_axis_both_stay_in_view():
    slow, fast = plan_of(), mixed_plan()
    _, (upper, lower) = pyplot.subplots(2, sharex=True)
    plans = sorted((slow, fast), key=lambda plan: -plan.critical_path_ms)
    plots.critical_path(plans[0], upper)
    plots.critical_path(plans[1], lower)
    assert lower.get_xlim() == (0, plans[0].critical_path_ms)


class ManyPhases(PerfModel):
    def phases(self, shard):
        return {f"_step {index}": index * shard.fwd_compute for index in range(1, 30)}


class NoTime(PerfModel):
    def phases(self, shard):
        return {}


def test_a_perf_model_with_many_phases_names_the_longest():
    names = [entry.partition(",")[0] for entry in legend(plots.critical_path(mixed_plan(perf_model=ManyPhases())))]
    assert names == ["waiting", "other phases", *(f"_step {index}" for index in range(23, 30))]


@pytest.mark.parametrize("plot", PLOTS)
@pytest.mark.filterwarnings("error")
def test_a_plan_of_one_rank_that_takes_no_time(plot):
    ax = plot(solved(plan_of(TABLES[:1], Topology(1, device="cpu"), {"perf_model": NoTime()})))
    assert ax.has_data()


def test_memory_bars_add_up_to_the_plans_figures():
    plan = mixed_plan()
    ax = plots.memory(plan)
    left, low, right, high = boxes(ax).T
    unit = {"KiB": 2**10, "MiB": 2**20}[ax.get_ylabel()]
    assert np.bincount(np.rint((left + right) / 2).astype(int), high - low) * unit == pytest.approx(plan.hbm_bytes)
    assert legend(ax) == ["column_wise", "row_wise", "data_parallel", "own outputs"]
    assert plots.memory(plan, kind="ddr").get_title("left").startswith("DDR by rank: 0 B")


def test_memory_that_another_model_counted_is_not_broken_down():
    plan = mixed_plan()
    theirs = replace(plan, price=replace(plan.price, used=plan.price.used | {Memory.HBM: (50 * 10**9,) * 4}))
    assert legend(plots.memory(theirs)) == ["used", "usable"]


def test_the_map_marks_the_ranks_of_each_table():
    ax = plots.placement(mixed_plan())
    assert labels(ax) == ["user · 250.00 KiB", "item · 50.00 KiB", "country · 320 B"]
    left, top, right, bottom = boxes(ax, "column_wise").T
    assert ((left + right) / 2).tolist() == pytest.approx([1, 3])
    assert (top + bottom).tolist() == [0, 0]


def test_the_map_sums_up_many_tables_or_shows_those_asked_for(large_plan):
    assert [label.partition(" · ")[0] for label in labels(plots.placement(large_plan))[-3:]] == [
        "table_1976",
        "1,975 more table_wise",
        "1 more row_wise",
    ]
    assert len(labels(plots.placement(large_plan, tables=["table_7", "table_5?"]))) == 11
    with pytest.raises(InvalidInput, match="'tabel_7' matches no table"):
        plots.placement(large_plan, tables="tabel_7")


def test_names_are_not_typeset():
    names = [r"$\frac{$", "a$b$c", r"a\$b$", "x" * 500, "two\nlines"]
    plan = plan_of([Table(name, 100 - index, 8) for index, name in enumerate(names)])
    svg = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        ax = plots.placement(plan)
        ax.figure.savefig(svg, format="svg")
    for shown in (*names[:3], "x…x", r"two\nlines"):
        assert shown in svg.getvalue()
    assert max(len(text.get_text()) for text in ax.findobj(Text)) < 60


def test_progress_ends_in_the_plans_figures():
    plan = solved(mixed_plan())
    ax = plots.progress({"mine": plan, "theirs": replace(plan, lower_bound_ms=0.0)})
    assert [line.get_xydata()[-1].tolist() for line in ax.lines] == [
        [0.5, plan.critical_path_ms],
        [0.5, plan.lower_bound_ms],
        [0.5, plan.critical_path_ms],
    ]
    with pytest.raises(InvalidInput, match="not solved"):
        plots.progress(mixed_plan())


def test_the_trade_off_is_against_what_differs():
    small, large = (plan_of(topology=Topology(size)) for size in (2, 8))
    assert plots.trade_off([large, small]).lines[0].get_xydata().tolist() == [
        [2, small.critical_path_ms],
        [8, large.critical_path_ms],
    ]
    assert plots.trade_off([plan_of(), mixed_plan()]).get_xlabel().startswith("HBM used")
    assert legend(plots.trade_off({"a": [small], "b": [large]}, against="memory")) == ["a", "b"]
    for nothing in ([], {}):
        with pytest.raises(InvalidInput, match="no plans"):
            plots.trade_off(nothing)
    with pytest.raises(InvalidInput, match="against"):
        plots.trade_off([small], against="price")


def test_no_peak_is_lost_among_very_many_ranks():
    values = np.ones(16384)
    values[9001] = 5
    bars = rank_bars(values, gap=0.1)
    assert [values[bar.rank] for bar in bars] == [1, 5, 1]
    assert sum(bar.thickness for bar in bars) == len(values)


def test_only_drawing_imports_matplotlib():
    imports = "import sys, optplan.cli.main, optplan.plots, optplan.display.report"
    program = f"{imports}; assert 'matplotlib' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
