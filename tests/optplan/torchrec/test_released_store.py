"""The drop-in replays what version 0.1 stored, although it now describes, costs and bounds its search otherwise."""

import shutil
from pathlib import Path

import pytest

from optplan import PlanStore

pytest.importorskip("torchrec")

from tests.optplan.torchrec.small_models import QUICK
from tests.optplan.torchrec.stored_jobs import JOBS, planned

pytestmark = pytest.mark.filterwarnings("ignore::optplan.torchrec.DefaultTrafficWarning")


@pytest.fixture
def store(tmp_path):
    return PlanStore(shutil.copy(Path(__file__).parent / "fixtures" / "store_v1.db", tmp_path))


@pytest.mark.parametrize("name", [name for name in JOBS if name != "too wide"])
def test_each_job_gets_its_own_plan_back_without_solving(store, name, monkeypatch):
    monkeypatch.setattr("optplan.planning.plan_job.plan_job", lambda *_, **__: pytest.fail("it solved"))
    stored = store.get(list(JOBS).index(name) + 1)

    plan = planned(name, store)

    assert plan == stored and plan.replayed
    assert plan.lower_bound_ms == (0 if name == "no pooling factors" else stored.lower_bound_ms)
    assert plan.explain("b").current.critical_path_ms == pytest.approx(stored.critical_path_ms)


def test_a_plan_that_gave_wrong_outputs_is_not_replayed(store):
    with pytest.warns(UserWarning, match="is not replayed"):
        plan = planned("too wide", store, **QUICK)

    assert {placement.sharding_type for placement in plan.placements} == {"table_wise"}


@pytest.mark.parametrize("change", [{"cost_model": "hardware"}, {"batch_size": 1024}])
def test_other_inputs_get_a_new_plan(store, change):
    assert not planned("plain", store, **QUICK, **change).replayed


def test_a_replan_of_a_stored_plan_is_what_a_restart_gets(store):
    replanned = planned("plain", store, previous=store.get(1), **QUICK)

    assert planned("plain", store, **QUICK) == replanned != store.get(1)


@pytest.mark.parametrize("name", JOBS)
def test_a_plan_from_before_jobs_had_a_runtime_comes_back_with_its_figures(name, tmp_path, monkeypatch):
    """Commit 3beac7d wrote this store, with the greedy solver and a work limit of 0.05."""
    monkeypatch.setattr("optplan.planning.plan_job.plan_job", lambda *_, **__: pytest.fail("it solved"))
    store = PlanStore(shutil.copy(Path(__file__).parent / "fixtures" / "store_v1_hardware.db", tmp_path))
    stored = store.get(list(JOBS).index(name) + 1)

    plan = planned(name, store, solver="greedy", work_limit=0.05)

    assert plan == stored and plan.replayed and plan.price == stored.price
