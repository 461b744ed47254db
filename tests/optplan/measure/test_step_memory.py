"""A step's measured peak, against the plan's estimate. `benchmarks/memory_estimate.py` tries more and larger jobs."""

import sys

import pytest

from optplan import Constraints, Table, Topology, optimize
from optplan.measure.step_memory import buffer_ratios, random_plan, step_peak

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")


@pytest.mark.parametrize("seed", [1, 3, 5, 6, 11, 14])
def test_the_peak_is_at_most_the_estimate_and_not_far_below(on_fresh_ranks, seed):
    plan = random_plan(seed, world_size=2, mebibytes=64)
    ratios, of_fullest = buffer_ratios(plan, on_fresh_ranks(2, step_peak, plan))
    assert max(ratios) <= 1 and of_fullest >= 2 / 3


@pytest.mark.parametrize(
    ("rows", "dtype", "options"),
    [([100_000] * 2, "fp32", {"optimizer": "adam"}), ([100_000] * 2, "fp16", {"replicas": 2}), ([300_000], "fp32", {})],
    ids=["summed across hosts", "averaged and rounded", "built in blocks"],
)
def test_the_gradients_of_large_replicated_tables_are_near_the_estimate(on_fresh_ranks, rows, dtype, options):
    tables = [Table(f"t{index}", each, 128, module=f"m{index}", dtype=dtype) for index, each in enumerate(rows)]
    replicated = {"*": Constraints(sharding_types="data_parallel")}
    hosts = Topology(2, local_world_size=1, device="cpu")
    plan = optimize(hosts, tables, constraints=replicated, solver="greedy", **options)
    ratios, of_fullest = buffer_ratios(plan, on_fresh_ranks(2, step_peak, plan, False))
    assert max(ratios) <= 1 and of_fullest >= 2 / 3
