"""`shard` is as careful as the drop-in with traffic that it was not told."""

import warnings
from dataclasses import replace

import pytest

pytest.importorskip("torchrec")

import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor

from optplan import Constraints, Plan, PlanStore, Table, Topology, examples, optimize
from optplan.models.costs.checker import check
from optplan.models.costs.registry import cost_model_of
from optplan.torchrec import DefaultTrafficWarning, profile_batches, shard, stock_plan
from optplan.torchrec.sharded.unknown_traffic import careful_plan

pytestmark = pytest.mark.filterwarnings("ignore::optplan.torchrec.DefaultTrafficWarning")
QUICK = {"batch_size": 8, "solver": "greedy", "work_limit": 0.05}
HERE = Topology(1, device="cpu")
TABLES = [Table(f"t{n}", 10**n, 128) for n in range(2, 7)]


def bags(names="abc"):
    return EmbeddingBagCollection([EmbeddingBagConfig(10, 4, name) for name in names])


def profile_of(names):
    batch = KeyedJaggedTensor(list(names), torch.arange(2 * len(names)), lengths=torch.full((len(names),), 2))
    return profile_batches(bags(names), [batch])


@pytest.mark.parametrize(
    ("measured", "batch_size", "message"),
    [
        ("", 4, r"^3 of 3 tables.*no gap.*\n +profile = .*profile_batches.*\n +model = shard\(.*profile=profile\)"),
        ("ab", 4, "^1 of 3 tables, such as 'c'"),
        ("abc", None, "^No batch_size was given.*no gap is claimed.$"),
    ],
)
def test_it_says_what_it_guessed_and_claims_no_gap(measured, batch_size, message):
    options = QUICK | {"batch_size": batch_size, "profile": profile_of(measured) if measured else None}

    with pytest.warns(DefaultTrafficWarning, match=message) as caught:
        plan = shard(bags(), HERE, **options).sharded_tables.plan

    assert caught.pop(DefaultTrafficWarning).filename == __file__
    assert plan.lower_bound_ms == 0 and plan.status != "optimal"


def test_measured_traffic_gets_a_bound_and_no_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error", DefaultTrafficWarning)
        plan = shard(bags(), HERE, profile=profile_of("abc"), **QUICK).sharded_tables.plan

    assert plan.lower_bound_ms > 0


def test_mlperf_dlrm_is_no_slower_than_under_torchrecs_plan():
    truth = replace(examples.load("mlperf-dlrm"), topology=Topology.preset("a100-40", 16))
    guessed = replace(truth, tables=[replace(table, pooling_factors=1) for table in truth.tables])
    given = {"batch_size": truth.batch_size, "optimizer": truth.optimizer}

    careful = careful_plan(truth.topology, guessed.tables, **QUICK | given)

    ours, trusting, theirs = (
        Plan.from_placements(truth.topology, truth.tables, plan.placements, **given).critical_path_ms
        for plan in (careful, optimize(guessed, **QUICK | given), stock_plan(guessed))
    )
    assert ours <= 1.05 * theirs < trusting


def test_a_previous_plan_is_kept_while_it_suits_the_job():
    topology, quick = Topology(4, local_world_size=2), QUICK | {"batch_size": 4096}
    previous = optimize(topology, [replace(table, pooling_factors=200) for table in TABLES], **quick)

    kept, trusting = (plan(topology, TABLES, previous=previous, **quick) for plan in (careful_plan, optimize))

    assert kept.placements == previous.placements != trusting.placements
    assert len(careful_plan(topology, [*TABLES, Table("new", 10, 8)], previous=previous, **quick)) == 6


def test_constraints_that_torchrec_does_not_have_are_honoured():
    plan = careful_plan(Topology(4), TABLES, constraints={"*": Constraints(ranks=[3])}, **QUICK)

    assert {shard.rank for each in plan.placements for shard in each.shards} == {3}


def test_the_store_holds_the_plan_that_runs(tmp_path):
    first, again = (careful_plan(Topology(4), TABLES, store=tmp_path / "db", **QUICK) for _ in range(2))

    assert again.replayed and not first.replayed and again.lower_bound_ms == 0
    assert first.placements == again.placements == PlanStore(tmp_path / "db").get(first.fingerprint).placements


@pytest.mark.parametrize(
    "options", [{"replicas": 2}, {"replicas": "auto"}, {"inference": True}, {"wire": "bf16"}], ids=str
)
def test_any_kind_of_job_gets_a_plan_that_suits_it(options):
    topology = Topology(4, local_world_size=2)

    plan = careful_plan(topology, TABLES, **QUICK, **options)

    assert plan.fingerprint == optimize(topology, TABLES, **QUICK, **options).fingerprint
    assert check(cost_model_of(plan.job), plan.placements).critical_path_ms == plan.critical_path_ms
