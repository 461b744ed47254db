"""Programs and pickles that were written against a release keep working."""

import json
import pickle
import subprocess
import sys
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


def test_released_modules_are_attributes_of_the_package_and_load_no_torch():
    program = (
        "import sys, optplan; optplan.comparison.Comparison, optplan.models.job.Job, optplan.plots.memory; "
        "import optplan.explain, optplan.report; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("name", ["profiled", "calibrated", "own_perf_model", "busiest_rank"])
def test_a_released_pickle_loads_whole(name, tmp_path):
    plan, fingerprint, ms = pickle.loads(Path(__file__).with_name("plans_v1.pickle").read_bytes())[name]
    assert (type(plan), plan.fingerprint, plan.critical_path_ms) == (Plan, fingerprint, pytest.approx(ms))
    assert "Critical path" in str(plan)
    plan.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json") == plan == pickle.loads(pickle.dumps(plan))
    if name != "own_perf_model":
        assert plan.explain("plain").current.critical_path_ms == pytest.approx(ms)
        again = optimize(plan.job, cost_model=plan.cost_model, exact_training=False, work_limit=1)
        assert again.critical_path_ms <= ms * 1.01
