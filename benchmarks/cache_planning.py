"""Plans tables that do not fit in memory from a profile, runs the plans, and reads the caches' counters.

It compares the solver's cache sizes with the largest uniform load factor that fits the same memory, and the
predicted miss rates with the counted ones.

python -m benchmarks.cache_planning
"""

import tempfile
from itertools import pairwise

import numpy as np

from benchmarks.cache_workloads import batch_of, power_law_ids
from optplan import InvalidInput, Placement, Plan, Profile, Shard, Table, Topology, optimize
from optplan.profiling import Profiler, predicted_traffic
from optplan.runtime import ShardedEmbeddings
from optplan.runtime.lookups.cache import Counters

BATCH_SIZE, PROFILED_STEPS, WARM_STEPS, COUNTED_STEPS = 512, 100, 1000, 100
TOPOLOGY = Topology(1, device="cpu", ddr="32 MiB", ssd="10 GiB", ssd_bandwidth="2 GB/s")
EXPONENTS = {
    Table("user", 500_000, 32): 0.6,
    Table("item", 250_000, 32, pooling_factors=10): 1.05,
    Table("query", 250_000, 32, pooling_factors=4): 1.4,
    Table("shop", 50_000, 32, pooling_factors=10): 0.8,
    Table("ad", 125_000, 32, pooling_factors=2): 1.2,
    Table("tag", 12_500, 32, pooling_factors=5): 0.9,
}
TABLES = list(EXPONENTS)


def main() -> None:
    rng, steps = np.random.default_rng(0), PROFILED_STEPS + WARM_STEPS + COUNTED_STEPS + 1
    ids = {}
    for table, exponent in EXPONENTS.items():
        drawn = power_law_ids(table.rows, exponent, (steps, BATCH_SIZE, int(table.pooling_factors[0])), rng)
        ids[table.name] = rng.permutation(table.rows)[drawn]
    samples = [{name: bags[step] for name, bags in ids.items()} for step in range(steps)]
    profiler = Profiler(TABLES)
    for sample in samples[:PROFILED_STEPS]:
        profiler.add(sample)
    profile = profiler.profile()
    solved = optimize(TOPOLOGY, TABLES, batch_size=BATCH_SIZE, profile=profile, time_limit=5)
    moved = [
        report(title, plan, samples[PROFILED_STEPS:])
        for title, plan in (("solver", solved), ("uniform", uniform_plan(profile)))
    ]
    print(f"\nThe uniform load factor moves {moved[1] / moved[0]:.2f} times the bytes.")


def uniform_plan(profile: Profile) -> Plan:
    for factor in np.arange(1000, 0, -1) / 1000:
        whole = [
            Placement(t.name, "table_wise", "key_value", [Shard(0, (0, 0), (t.rows, t.dim))], factor) for t in TABLES
        ]
        try:
            return Plan.from_placements(TOPOLOGY, TABLES, whole, batch_size=BATCH_SIZE, profile=profile)
        except InvalidInput:
            continue
    raise SystemExit("no uniform load factor fits")


def report(title: str, plan: Plan, samples: list[dict[str, np.ndarray]]) -> float:
    """Returns the bytes moved in a step."""
    counted, predicted = train(plan, samples), predicted_traffic(plan)
    moved = sum(counters.bytes_moved for counters in counted.values()) / COUNTED_STEPS
    print(f"\n{title}: {plan.ddr_bytes[0] / 2**20:.0f} MiB of memory, {moved / 1e6:.2f} MB moved in a step")
    for name in (table.name for table in TABLES):
        line = f"  {name:6} {plan[name].compute_kernel:10}"
        if name in counted:
            line += f" cache {plan[name].cache_load_factor:6.1%}, miss rate {counted[name].miss_rate:5.1%}"
            line += f", predicted {predicted[name].miss_rate:5.1%}"
        print(line)
    return moved


def train(plan: Plan, samples: list[dict[str, np.ndarray]]) -> dict[str, Counters]:
    with tempfile.TemporaryDirectory() as folder:
        embeddings = ShardedEmbeddings(plan, 0.01, storage_dir=folder)
        for step, (batch, next_batch) in enumerate(pairwise(map(batch_of, samples))):
            if step == WARM_STEPS:
                warm = embeddings.cache_counters()
            outputs = embeddings(batch)
            embeddings.prefetch(next_batch)
            sum(output.sum() for output in outputs.values()).backward()
        return {name: counters - warm[name] for name, counters in embeddings.cache_counters().items()}


if __name__ == "__main__":
    main()
