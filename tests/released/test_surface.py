"""Programs and pickles that were written against a release keep working."""

import json
import pickle
import re
from dataclasses import replace
from pathlib import Path

import pytest

from optplan import Plan, optimize
from tests.released.surface import PATH, describe

RELEASED = json.loads(PATH.read_text())


def takes_every_released_call(old, new):
    def positional(parameters):
        return [name.rstrip("=") for name in parameters if name[0] != "*"]

    def covered(name):
        spellings = {name, name + "=", name.lstrip("*"), name.lstrip("*") + "="}
        return bool(spellings & set(new)) or (name[0] == "*" and any(each.startswith("**") for each in new))

    added = {name for name in new if name not in old and "..." not in name}
    keeps_order = positional(new)[: len(positional(old))] == positional(old)
    return keeps_order and all(map(covered, old)) and all(name.endswith("=") for name in added)


@pytest.mark.parametrize(
    ("new", "is_compatible"),
    [(["a", "b=", "c="], True), (["a", "b=", "c"], False), (["a", "b"], False), (["b=", "a="], False), (["a"], False)],
)
def test_the_comparison_of_parameters(new, is_compatible):
    assert takes_every_released_call(["a", "b="], new) == is_compatible


@pytest.mark.parametrize("path", RELEASED)
def test_a_released_name_keeps_its_path_members_and_arguments(path):
    today = describe(path)
    assert today.keys() >= RELEASED[path].keys()
    for member, old in RELEASED[path].items():
        assert old is None or takes_every_released_call(old, today[member]), member


def released(release, name):
    return pickle.loads(Path(__file__).with_name(f"plans_{release}.pickle").read_bytes())[name]


def test_a_pickle_names_nothing_but_the_plan():
    plan = released("3beac7d", "sending_less")[0]
    assert re.findall(rb"c(optplan\S*)\n(\S+)", pickle.dumps(plan, 0)) == [(b"optplan.plan", b"Plan")]
    again = pickle.loads(pickle.dumps(replace(plan, replayed=True)))
    assert again.replayed and (again, again.replicas, again.report, again.price) == (plan, 2, plan.report, plan.price)


@pytest.mark.parametrize("name", ["profiled", "calibrated", "own_perf_model", "busiest_rank"])
@pytest.mark.parametrize("release", ["524930e", "3beac7d"])
def test_a_released_pickle_loads_whole(release, name, tmp_path):
    plan, fingerprint, ms = released(release, name)
    assert (type(plan), plan.fingerprint, plan.critical_path_ms) == (Plan, fingerprint, pytest.approx(ms))
    assert "Critical path" in str(plan)
    plan.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json") == plan == pickle.loads(pickle.dumps(plan))
    if name != "own_perf_model":
        assert plan.explain("plain").current.critical_path_ms == pytest.approx(ms)
        again = optimize(plan.job, cost_model=plan.cost_model, exact_training=False, work_limit=1)
        assert again.critical_path_ms <= ms * 1.01
