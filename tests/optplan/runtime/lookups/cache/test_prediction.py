"""The planner's miss rates beside the counters."""

import numpy as np
import pytest
import torch

from optplan import Constraints, Table, Topology, optimize
from optplan.profiling import Profiler, predicted_traffic
from optplan.runtime import Batch, ShardedEmbeddings
from optplan.runtime.lookups.cache import Counters
from tests.optplan.profiling.streams import STREAMS, power_law
from tests.optplan.runtime.lookups.cache.twins import cached_plan
from tests.optplan.runtime.reference import this_rank

ROWS, IDS, STEPS, COUNTED_STEPS = 8000, 1000, 80, 20


def profile_of(tables, ids):
    profiler = Profiler(tables)
    profiler.add({name: steps[:30].ravel() for name, steps in ids.items()})
    return profiler.profile()


def warm_counters(plan, ids, folder):
    """`ids` has a row for each step, which the ranks share out."""
    embeddings = ShardedEmbeddings(plan, 0.01, storage_dir=folder)
    for step in range(STEPS):
        if step == STEPS - COUNTED_STEPS:
            before = embeddings.cache_counters()
        own = np.concatenate([steps[step, this_rank() :: plan.job.topology.world_size] for steps in ids.values()])
        outputs = embeddings(Batch(list(ids), torch.from_numpy(own), torch.ones(len(own), dtype=torch.int64)))
        sum(output.sum() for output in outputs.values()).backward()
    after = embeddings.cache_counters()
    embeddings.close()
    return {name: after[name] - before[name] for name in after}


@pytest.mark.parametrize("load_factor", [0.002, 0.05, 0.15, 0.4])
def test_predicted_miss_rates_are_within_three_points(tmp_path, load_factor):
    ids = {
        name: draw(ROWS, STEPS * IDS, np.random.default_rng(0)).reshape(STEPS, IDS) for name, draw in STREAMS.items()
    }
    tables = [Table(name, ROWS, 4) for name in ids]
    plan = cached_plan(tables, load_factor, batch_size=IDS, profile=profile_of(tables, ids))

    counted, predicted = warm_counters(plan, ids, tmp_path), predicted_traffic(plan)

    for name in ids:
        assert predicted[name].miss_rate == pytest.approx(counted[name].miss_rate, abs=0.03), name
        rows_used = (counted[name].hits + counted[name].misses) / COUNTED_STEPS
        assert predicted[name].distinct_rows == pytest.approx(rows_used, rel=0.03), name


def test_each_row_shard_misses_as_predicted_where_ids_crowd_into_one(on_ranks, tmp_path):
    ids, tables = {"t": power_law(ROWS, (STEPS, IDS), np.random.default_rng(0))}, [Table("t", ROWS, 4)]
    job = {"batch_size": IDS // 2, "profile": profile_of(tables, ids)}
    plan = cached_plan(tables, 0.3, world_size=2, sharding_type="row_wise", **job)

    crowded, quiet = (counters["t"] for counters in on_ranks(2, warm_counters, plan, ids, tmp_path))

    assert predicted_traffic(plan)["t"].miss_rate == pytest.approx((crowded + quiet).miss_rate, abs=0.03)
    [prefetch] = [phase.rank_ms for phase in plan.phases if phase.name == "prefetch"]
    assert prefetch[0] / prefetch[1] == pytest.approx(crowded.bytes_moved / quiet.bytes_moved, rel=0.2)


def test_solver_sized_caches_move_fewer_bytes_than_a_uniform_load_factor(tmp_path):
    rng = np.random.default_rng(0)
    exponents = {"flat": 0.3, "skewed": 1.0, "narrow": 1.6}
    ids = {name: power_law(ROWS, (STEPS, 250), rng, exponent) for name, exponent in exponents.items()}
    tables = [Table(name, ROWS, 64) for name in ids]
    job = {"batch_size": 250, "profile": profile_of(tables, ids), "solver": "greedy"}
    fixed = {"*": Constraints(sharding_types="table_wise", compute_kernels="key_value", cache_load_factor=0.4)}
    uniform = optimize(Topology(1, device="cpu", ssd="1 GiB"), tables, constraints=fixed, **job)
    solved = optimize(Topology(1, device="cpu", ssd="1 GiB", ddr=uniform.ddr_bytes[0]), tables, **job)

    moved = [sum(warm_counters(plan, ids, tmp_path).values(), Counters()).bytes_moved for plan in (solved, uniform)]

    assert 0 < moved[0] < 0.8 * moved[1]
