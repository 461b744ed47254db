"""Times a training step through a 10% row cache beside the same step in memory, and the cache's part of backward.

python -m benchmarks.cache_step
"""

import argparse
import statistics
import tempfile
import time
from collections import defaultdict
from itertools import pairwise

import numpy as np
import torch

from benchmarks.cache_workloads import batch_of, one_table_plan, power_law_ids
from optplan import Table
from optplan.runtime import Batch, ShardedEmbeddings
from optplan.runtime.comm import compiled

ROWS, DIM, BATCH_SIZE, POOLING, EXPONENT, LOAD_FACTOR = 2_000_000, 64, 8192, 10, 1.05, 0.1
WARM_STEPS = 30
TABLE = Table("table", ROWS, DIM, pooling_factors=POOLING)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--optimizer", default="rowwise_adagrad")
    args = parser.parse_args()
    rng = np.random.default_rng(0)
    ids = power_law_ids(ROWS, EXPONENT, (WARM_STEPS + args.steps + 1, BATCH_SIZE, POOLING), rng)
    batches = [batch_of({TABLE.name: bags}) for bags in ids]
    in_memory = ShardedEmbeddings(one_table_plan(TABLE, BATCH_SIZE, None, args.optimizer), 0.01)
    plan = one_table_plan(TABLE, BATCH_SIZE, LOAD_FACTOR, args.optimizer)
    weights = {TABLE.name: in_memory.full_weight(TABLE.name)}
    with tempfile.TemporaryDirectory() as folder:
        runs = {
            "in memory": in_memory,
            "cached": ShardedEmbeddings(plan, 0.01, storage_dir=f"{folder}/a", weights=weights),
            "cached, rows start on first touch": ShardedEmbeddings(plan, 0.01, storage_dir=f"{folder}/b"),
            "cached, with prefetch": ShardedEmbeddings(plan, 0.01, storage_dir=f"{folder}/c", weights=weights),
        }
        compare_steps(runs, batches)
        time_backward_lookup(runs["cached"], np.unique(ids[0]), rng)


def compare_steps(runs: dict[str, ShardedEmbeddings], batches: list[Batch]) -> None:
    """Each batch goes through every run in turn."""
    gradient = torch.randn(BATCH_SIZE, DIM)
    seconds = defaultdict(list)
    for step, (batch, next_batch) in enumerate(pairwise(batches)):
        if step == WARM_STEPS:
            seconds.clear()
            warm = runs["cached"].cache_counters()[TABLE.name]
        for name, embeddings in runs.items():
            start = time.perf_counter()
            output = embeddings(batch)[TABLE.name]
            if name.endswith("prefetch"):
                embeddings.prefetch(next_batch)
            output.backward(gradient)
            embeddings.cache_counters()  # waits for the prefetch, which must not run on in another's time
            seconds[name].append(time.perf_counter() - start)
    expected = runs["in memory"].full_weight(TABLE.name)
    for name, times in seconds.items():
        ratio = statistics.median(ours / theirs for ours, theirs in zip(times, seconds["in memory"], strict=True))
        same = torch.equal(runs[name].full_weight(TABLE.name), expected)
        print(f"{name:35} {statistics.median(times) * 1e3:6.2f} ms  {ratio:.2f}x  same weights: {same}")
    print(f"miss rate {(runs['cached'].cache_counters()[TABLE.name] - warm).miss_rate:.1%} of distinct rows")


def time_backward_lookup(embeddings: ShardedEmbeddings, rows: np.ndarray, rng: np.random.Generator) -> None:
    """All that the cache does in a backward whose rows are no longer pinned: it finds, pins and unpins them."""
    [cache] = embeddings.lookups[0].caches  # type: ignore[attr-defined]
    streams = {repeats: rng.permutation(np.tile(rows, repeats)) for repeats in (3, 30)}
    seconds = defaultdict(list)
    for _ in range(50):
        for repeats, ids in streams.items():
            distinct = compiled.distinct(ids)[0]
            start = time.perf_counter()
            cache.unpin(cache.pin(distinct), changed=True)
            seconds[repeats].append(time.perf_counter() - start)
    few, many = (statistics.median(times) * 1e3 for times in seconds.values())
    print(f"backward lookup of {len(rows):,} rows: {few:.2f} ms; with 10x the ids {many:.2f} ms, {many / few:.2f}x")


if __name__ == "__main__":
    main()
