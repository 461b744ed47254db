"""A store from before jobs had a runtime. Commit 3beac7d wrote it for these two jobs, with `QUICK`."""

import shutil
from pathlib import Path

import pytest

from optplan import PlanStore, Table, Topology, optimize
from optplan.models.inputs.job import Job

QUICK = {"solver": "greedy", "work_limit": 0.05}
TOO_FULL = Job(
    Topology(2, device="cpu", ddr="256 MiB"), [Table(f"t{i}", 20_000, 128) for i in range(16)], batch_size=16_384
)
CUT = Job(Topology(4), [Table("wide", 50_000, 1024, pooling_factors=2)], batch_size=8192)


@pytest.fixture
def store(tmp_path):
    return PlanStore(shutil.copy(Path(__file__).parents[1] / "fixtures" / "store_v1_hardware.db", tmp_path))


@pytest.mark.parametrize("options", [{}, {"exact_training": False}, {"runtime": "torchrec"}])
def test_a_restart_keeps_its_column_split_and_its_figures(store, options):
    plan = optimize(CUT, store=store, **QUICK, **options)
    assert plan.replayed and plan.price == store.get(2).price
    assert (plan.fingerprint, len(plan["wide"].shards)) == ("538097ad1dae4a39d4f671ae1019fba3", 4)
    assert plan.critical_path_ms == pytest.approx(0.655, abs=5e-4)
    assert "An earlier optplan gave the plan 0.655 ms" in str(plan.explain("wide"))


def test_a_restart_is_told_if_its_plan_does_not_fit_by_todays_estimate(store):
    with pytest.warns(UserWarning, match="would not be made today: rank 0 needs"):
        plan = optimize(TOO_FULL, store=store, **QUICK)
    assert plan.replayed and plan.ddr_bytes == (218_874_880, 218_874_880)


def test_other_inputs_are_planned_under_todays_defaults(store):
    plan = optimize(CUT, store=store, dense_bytes="1 GiB", **QUICK)
    assert not plan.replayed and len(plan["wide"].shards.column_starts) == 1
