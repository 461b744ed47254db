"""The drop-in planner's profiles, stored and previous plans, and conversions."""

import warnings

import pytest

import optplan
from optplan import Plan, PlanMismatch, PlanStore
from optplan.models.inputs.profile import Profile, TableProfile

torchrec = pytest.importorskip("torchrec")

import torch  # noqa: E402
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder  # noqa: E402
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology  # noqa: E402

from optplan.torchrec import (  # noqa: E402
    DefaultTrafficWarning,
    JobModel,
    stock_plan,
    to_sharding_plan,
)
from tests.optplan.torchrec.small_models import META, SHAPES, bags, shardings, traffic  # noqa: E402


def test_a_pooling_factor_of_one_is_not_taken_for_the_default(planner):
    with warnings.catch_warnings():
        warnings.simplefilter("error", DefaultTrafficWarning)
        assert (
            planner(constraints={name: ParameterConstraints(pooling_factors=[1.0]) for name in SHAPES})
            .plan(bags())
            .plan
        )


def test_a_profile_gives_each_feature_its_pooling_factor(planner):
    model = torchrec.EmbeddingBagCollection(
        [torchrec.EmbeddingBagConfig(1000, 64, "a", feature_names=["x", "y"])], device=META
    )
    profiled = planner(
        constraints={"a": ParameterConstraints()},
        profile=Profile([TableProfile("a", 1000, pooling_factors={"x": 30, "y": 5})]),
    )
    told = planner(constraints={"a": ParameterConstraints(pooling_factors=[30.0, 5.0])})

    with warnings.catch_warnings():
        warnings.simplefilter("error", DefaultTrafficWarning)
        assert profiled.plan(model) == told.plan(model)
    assert profiled.last_plan.critical_path_ms == pytest.approx(told.last_plan.critical_path_ms)


def test_a_stored_plan_is_replayed_without_solving_in_any_table_order(planner, tmp_path, monkeypatch):
    first = planner(store=tmp_path / "plans.db")
    plan = first.plan(bags())
    monkeypatch.setattr("optplan.planning.plan_job.plan_job", lambda *_, **__: pytest.fail("it solved"))

    again = planner(store=PlanStore(tmp_path / "plans.db"))

    assert again.plan(bags(dict(reversed(SHAPES.items())))) == plan
    assert again.last_plan == first.last_plan == PlanStore(tmp_path / "plans.db").get(1)


def test_other_costs_are_other_inputs_to_the_store(planner, tmp_path):
    for multiplier in (3, 4):
        planner(Topology(4, "cuda", bwd_compute_multiplier=multiplier), store=tmp_path / "plans.db").plan(bags())

    assert len({record.fingerprint for record in PlanStore(tmp_path / "plans.db").records()}) == 2


@pytest.mark.parametrize("form", ["ShardingPlan", "Plan", "file"])
def test_a_replan_within_no_budget_moves_nothing(planner, form, tmp_path):
    stock = EmbeddingShardingPlanner(Topology(4, "cuda", local_world_size=2), 512, constraints=traffic())
    theirs = stock.plan(bags(), [EmbeddingBagCollectionSharder()])
    old = planner().from_sharding_plan(theirs, bags())
    old.save(tmp_path / "old.json")
    previous = {"ShardingPlan": theirs, "Plan": old, "file": tmp_path / "old.json"}[form]
    made = planner(constraints=traffic([*SHAPES, "new"]), previous=previous, max_moved=0)

    made.plan(bags(SHAPES | {"new": (10_000, 128)}))

    change = optplan.diff(old, made.last_plan)
    assert (change.added, change.moved_bytes) == (("new",), 0)


def test_plans_convert_both_ways(planner, tmp_path):
    model = torch.nn.ModuleDict({"first": bags(), "second": bags({"a": (100, 32)})})
    made = planner()
    sharding_plan = made.plan(model)
    made.last_plan.save(tmp_path / "plan.json")

    assert list(made.last_plan) == ["b", "c", "d", "first.a", "second.a"]
    assert to_sharding_plan(Plan.load(tmp_path / "plan.json"), model) == sharding_plan
    assert made.from_sharding_plan(sharding_plan, model) == made.last_plan


def test_plans_for_other_tables_do_not_convert(planner):
    made = planner()
    sharding_plan = made.plan(bags())
    other = bags({"a": (3_000_000, 256), "b": SHAPES["b"], "c": SHAPES["c"], "e": (4, 4)})

    with pytest.raises(
        PlanMismatch,
        match=r"'a' is 3,000,000 x 256, not 2,000,000 x 256.*'e' is not in the plan.*'d' is not in the model",
    ):
        to_sharding_plan(made.last_plan, other)
    with pytest.raises(PlanMismatch, match="'a' is 3,000,000 x 256"):
        made.from_sharding_plan(sharding_plan, other)


def test_a_model_without_tables_gets_an_empty_plan(planner):
    assert planner().plan(torch.nn.Linear(2, 2)).plan == {}


def test_a_jobs_model_takes_names_that_torch_refuses():
    tables = [optplan.Table(name, 100, 8, module="a.b") for name in ("items", "user.id", "user_id")]
    job = optplan.planning.optimize.as_job(optplan.Topology(2), tables)

    plan = stock_plan(job)

    assert list(plan) == ["items", "user.id", "user_id"]
    assert set(shardings(to_sharding_plan(plan, JobModel(job)))) == {"items_", "user_id", "user_id_"}
