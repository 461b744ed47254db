import re
from collections import Counter
from dataclasses import replace
from html.parser import HTMLParser

import matplotlib.style
import pytest
from matplotlib import pyplot

from optplan import PerfModel, Table, Topology
from optplan.cli.main import main
from optplan.display.report import as_page
from optplan.solvers.control.settings import Progress
from tests.optplan.sample_plans import mixed_plan, plan_of, solved


class Page(HTMLParser):
    def __init__(self, plan, *comparison):
        super().__init__()
        self.tags, self.attributes, self.texts = Counter(), Counter(), []
        self.feed(as_page(plan, *comparison))

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.texts.append(data)


class Named(PerfModel):
    def __init__(self, name):
        self._name = name

    @property
    def name(self):
        return self._name

    def phases(self, shard):
        return {self._name: shard.fwd_compute, shard.module: shard.bwd_compute}


def test_the_page_has_the_figures_and_four_plots():
    plan = solved(mixed_plan())
    page = Page(plan)
    assert page.tags["svg"] == 4
    assert {"50.00%", "user", "item", "country", plan.fingerprint} <= set(page.texts)
    assert {phase.name for phase in plan.phases} <= set(page.texts)


def test_the_page_loads_nothing():
    plan = solved(mixed_plan())
    page, text = Page(plan), as_page(plan)
    assert not {"script", "link", "img", "iframe"} & page.tags.keys()
    assert not {"src", "href"} & page.attributes.keys()
    targets = re.findall(r'(?:url\(|href=")([^)"]*)', text)
    assert targets and all(target[0] == "#" and f'id="{target[1:]}"' in text for target in targets)
    assert "@import" not in text


def test_pointing_at_a_bar_shows_its_value():
    assert "user: 125.00 KiB on rank 3" in Page(mixed_plan()).texts


@pytest.mark.filterwarnings("error")
def test_the_page_is_the_same_in_any_matplotlib_style_and_opens_no_window():
    plan = plan_of([Table("用户", 100, 8)])
    with matplotlib.style.context("dark_background"):
        dark = as_page(plan)
    assert dark == as_page(plan)
    assert ">用户 · " in dark
    assert not pyplot.get_fignums()


def test_a_plan_that_was_given_claims_no_bound():
    page = Page(mixed_plan())
    assert page.texts[page.texts.index("lower bound, proved") + 1] == "none"
    assert "Search" not in page.texts


def test_a_plan_slower_than_one_seen_on_the_way_says_why():
    plan = solved(mixed_plan())
    faster = Progress(0.2, 0.99 * plan.critical_path_ms, 0.0)
    assert "within its tolerance" not in as_page(plan)
    assert "within its tolerance" in as_page(replace(plan, report=replace(plan.report, history=(faster,))))


@pytest.mark.parametrize("name", ["</title></svg><script>", '"><img src=x onerror=a()>', r"' onload='&lt;$\frac{$"])
def test_names_stay_text(name):
    def page(text):
        plan = solved(plan_of([Table(text, 100, 8, module=text + "m")], options={"perf_model": Named(text)}))
        return Page(plan, plan, text, plan)

    hostile, plain = page(name), page("plain")
    assert (hostile.tags, hostile.attributes) == (plain.tags, plain.attributes)
    assert name in hostile.texts


def test_the_plots_do_not_grow_with_the_cluster():
    def bars(world_size):
        tables = [Table(f"t{index}", 10**6, 64, pooling_factors=index + 1) for index in range(8)]
        choices = {table.name: ("column_wise", range(index, world_size, 128)[:4]) for index, table in enumerate(tables)}
        return Page(plan_of(tables, Topology(world_size), **choices)).tags["title"]

    assert bars(4096) <= bars(512) < 500


def test_the_command_writes_beside_the_plan(tmp_path, capsys):
    plan = solved(mixed_plan())
    plan.save(path := tmp_path / "plan.json")
    for _ in range(2):
        assert main(["report", str(path)]) == 0
    assert (tmp_path / "plan.html").read_text(encoding="utf-8") == as_page(plan)
    assert "plan.html" in capsys.readouterr().out


def test_the_command_shows_another_plan_as_this_plans_model_prices_it(tmp_path):
    mixed_plan().save(tmp_path / "plan.json")
    plan_of(options={"cost_model": "torchrec"}).save(tmp_path / "old.json")
    assert main(["report", str(tmp_path / "plan.json"), "--against", str(tmp_path / "old.json")]) == 0
    text = (tmp_path / "plan.html").read_text(encoding="utf-8")
    assert f">old.json: {plan_of().critical_path_ms:.3f} ms (modelled)<" in text
    assert "old.json was priced again" in text and "By the hardware model, this plan" in text


def test_a_plan_that_only_another_model_can_price_is_not_drawn_beside_this_one():
    page = Page(mixed_plan(), plan_of([Table("other", 10, 4)], options={"cost_model": "torchrec"}))
    assert page.tags["svg"] == Page(mixed_plan()).tags["svg"]
    assert any("is no saving" in text for text in page.texts)


def test_the_command_overwrites_nothing_but_a_page(tmp_path, capsys):
    for name in ("plan.html", "other.json"):
        mixed_plan().save(tmp_path / name)
    before = (tmp_path / "plan.html").read_bytes()
    assert main(["report", str(tmp_path / "plan.html")]) == 2
    assert main(["report", str(tmp_path / "plan.html"), "-o", str(tmp_path / "other.json")]) == 2
    assert capsys.readouterr().err.count("would be overwritten") == 2
    assert (tmp_path / "plan.html").read_bytes() == (tmp_path / "other.json").read_bytes() == before
