from dataclasses import replace
from itertools import combinations_with_replacement

import numpy as np
import pytest

from optplan import Constraints, InvalidInput, Placement, Plan, PlanMismatch, Profile, Table, Topology
from optplan.cli.main import main
from optplan.models.costs.checker import check
from optplan.models.costs.registry import cost_model_of
from optplan.models.inputs.profile import TableProfile
from optplan.models.sharding.candidates import splits_of
from optplan.models.sharding.splits import make_shards, span_of
from tests.models.calibrations import random_calibration
from tests.optplan.sample_plans import TABLES, ComputeOnly, mixed_plan, place, plan_of

GIB = 2**30
ROWS_PER_GIB = GIB // (128 * 4)


def swapped(plan, placement):
    return [placement if each.table == placement.table else each for each in plan.placements]


def time_if_accepted(plan, placement):
    try:
        return check(cost_model_of(plan.job), swapped(plan, placement)).critical_path_ms
    except InvalidInput:
        return None


def random_plan(seed, **options):
    """Four tables on 2 x 2 ranks, of which some are nearly full."""
    random = np.random.default_rng(seed)
    topology = Topology(4, local_world_size=2, reserved_fraction=0, **options.pop("topology", {}))
    tables = [
        Table(f"t{i}", int(random.integers(10**5, 10**6)), 64, pooling_factors=random.uniform(1, 30), module=module)
        for i, module in enumerate("aaab")
    ]
    kinds = ["table_wise", "column_wise", "table_row_wise", "grid_shard", "row_wise"]
    placements = []
    for table, kind in zip(tables, random.choice(kinds, 4).tolist(), strict=True):
        starts = {"table_wise": (4, 1), "column_wise": (4, 2), "table_row_wise": (2, 1), "grid_shard": (2, 2)}
        places, pieces = starts.get(kind, (1, 1))
        placements.append(place(table, kind, random.integers(places, size=pieces) * (4 // places), topology))
    used = Plan.from_placements(topology, tables, placements, **options).hbm_bytes
    tight = replace(topology, hbm=[amount + int(random.integers(1, 10**8)) for amount in used])
    return Plan.from_placements(tight, tables, placements, **options)


def assert_exact(plan, name):
    """Each figure is the checker's, and no other ranks do better."""
    job, table, explanation = plan.job, plan.job.table(name), plan.explain(name)
    assert explanation.current.critical_path_ms == pytest.approx(plan.critical_path_ms, rel=1e-12)
    for each in explanation.alternatives:
        if each.fits:
            assert each.critical_path_ms == pytest.approx(time_if_accepted(plan, each.placement), rel=1e-12)
        else:
            with pytest.raises(InvalidInput, match="bytes short"):
                check(cost_model_of(job), swapped(plan, each.placement))
    for split in splits_of(job, table, job.constraints_of(name)):
        if split.row_weights or split.kernel.is_managed:
            continue
        kind = split.sharding_type
        starts = range(0, job.topology.world_size, span_of(kind, job.topology))
        times = [
            time_if_accepted(plan, Placement(name, kind, split.kernel, make_shards(table, kind, job.topology, ranks)))
            for ranks in combinations_with_replacement(starts, table.dim // split.width)
        ]
        listed = [
            each.critical_path_ms
            for each in (explanation.current, *explanation.alternatives)
            if each.fits
            and (each.placement.sharding_type, each.placement.compute_kernel) == (kind, split.kernel)
            and each.placement.shards[0].size[1] == split.width
        ]
        if times := [ms for ms in times if ms is not None]:
            assert min(listed) <= min(times) * (1 + 1e-9)


@pytest.mark.parametrize("seed", range(6))
def test_alternatives_are_exact_and_on_their_best_ranks(seed):
    assert_exact(random_plan(seed), f"t{seed % 4}")


@pytest.mark.parametrize("perf_model", ["busiest_rank", ComputeOnly()])
def test_any_perf_model(perf_model):
    assert_exact(random_plan(7, perf_model=perf_model), "t0")


@pytest.mark.parametrize("seed", range(4))
def test_a_calibrations_fixed_costs_are_counted_once(seed):
    assert_exact(random_plan(seed, topology={"calibration": random_calibration(seed)}), f"t{seed}")


@pytest.mark.parametrize("name", ["t0", "t1"], ids=["profiled", "not profiled"])
def test_skewed_ids(name):
    rows = random_plan(3).job.table("t0").rows
    skewed = TableProfile("t0", rows, row_edges=[0, rows // 10, rows], id_shares=[0, 0.8, 1])
    assert_exact(random_plan(3, profile=Profile([skewed])), name)


def test_a_lone_table_on_one_rank():
    assert_exact(plan_of(TABLES[:1], Topology(1)), "user")


def test_a_choice_that_does_not_fit_says_by_how_much():
    topology = Topology(2, hbm=[8 * GIB, 9 * GIB], reserved_fraction=0)
    tables = [Table("big", 10 * ROWS_PER_GIB, 128), Table("other", 2 * ROWS_PER_GIB, 128)]
    plan = plan_of(tables, topology, {"optimizer": "sgd"}, big=("row_wise",), other=("table_wise", [1]))
    explanation = plan.explain("big")
    whole = next(
        each
        for each in explanation.alternatives
        if (each.placement.sharding_type, each.placement.compute_kernel) == ("table_wise", "fused")
    )
    [(memory, rank, size)] = whole.shortfalls
    assert (memory, rank, size) == ("hbm", 0, pytest.approx(2 * GIB, rel=1e-2))
    with pytest.raises(InvalidInput, match=f"rank 0 .* {size:,} bytes short"):
        Plan.from_placements(topology, tables, swapped(plan, whole.placement), optimizer="sgd")
    assert "2.00 GiB of hbm on rank 0" in explanation.describe(full=True)
    fits = [each.fits for each in explanation.alternatives]
    assert fits == sorted(fits, reverse=True)


def test_a_better_rank_for_the_same_split_is_listed():
    only_whole = {"*": Constraints(sharding_types="table_wise", compute_kernels="fused")}
    plan = plan_of(options={"constraints": only_whole})
    [moved] = plan.explain("user").alternatives
    assert moved.placement.shards[0].rank != 0
    assert moved.critical_path_ms < plan.critical_path_ms
    settled = plan_of(options={"constraints": only_whole}, user=("table_wise", [1]))
    assert "It has no other choice" in str(settled.explain("user"))


def test_constraints_hold():
    constraints = {"user": Constraints(ranks=[2, 3]), "item": Constraints(group="g"), "country": Constraints(group="g")}
    plan = plan_of(options={"constraints": constraints}, user=("table_wise", [2]))
    for name, allowed in (("user", {2, 3}), ("item", {0})):
        explanation = plan.explain(name)
        assert {shard.rank for each in explanation.alternatives for shard in each.placement.shards} == allowed
        assert_exact(plan, name)
    assert "its constraints (group)" in str(explanation)


def test_it_prints_its_terms_and_keeps_names_as_text():
    name = "<b>$x$</b>\x1b[2J"
    explanation = plan_of([Table(name, 1000, 64), *TABLES]).explain(name)
    assert "every other table staying put" in str(explanation)
    assert "\x1b" not in str(explanation)
    assert "&lt;b&gt;$x$" in explanation._repr_html_()
    assert str(explanation).count("\n") < explanation.describe(full=True).count("\n")


def test_an_unknown_table_gets_a_suggestion():
    with pytest.raises(InvalidInput, match=r"'usr'.*user"):
        mixed_plan().explain("usr")


def test_a_loaded_plan_needs_its_own_perf_model(tmp_path):
    plan = mixed_plan(perf_model=ComputeOnly())
    plan.save(tmp_path / "plan.json")
    loaded = Plan.load(tmp_path / "plan.json")
    with pytest.raises(InvalidInput, match="pass it as perf_model="):
        loaded.explain("user")
    with pytest.raises(PlanMismatch, match="another cost model"):
        loaded.explain("user", perf_model="critical_path")
    assert loaded.explain("user", perf_model=ComputeOnly()) == plan.explain("user")


def test_the_command(tmp_path, capsys):
    mixed_plan().save(path := tmp_path / "plan.json")
    assert main(["explain", str(path), "user", "--full"]) == 0
    assert capsys.readouterr().out == mixed_plan().explain("user").describe(full=True) + "\n"
    assert main(["explain", str(path), "nobody"]) == 2
