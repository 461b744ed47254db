"""Trains a table four times larger than the private memory that the process is allowed (`RLIMIT_DATA`).

Every row is written first, so the whole table is really on disk.

python -m benchmarks.cache_large
"""

import argparse
import resource
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks.cache_workloads import batch_of, one_table_plan, power_law_ids
from optplan import Table
from optplan.models.common.units import format_bytes, parse_bytes
from optplan.runtime import ShardedEmbeddings

DIM, BATCH_SIZE, POOLING, LOAD_FACTOR, EXPONENT, LEARNING_RATE = 256, 2048, 10, 0.02, 1.05, 1.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--limit", default="1.25 GiB", help="the private memory allowed; torch alone takes 0.7 GiB")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--dir", help="on the disk to use; by default the temporary folder")
    args = parser.parse_args()
    limit = parse_bytes("--limit", args.limit)
    table = Table("table", limit // DIM, DIM, pooling_factors=POOLING)  # four bytes a weight
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    try:
        np.empty(limit, np.uint8)
    except MemoryError:
        print(f"limit {format_bytes(limit)}, table {format_bytes(table.rows * DIM * 4)}")
    else:
        raise SystemExit("this system does not enforce RLIMIT_DATA")
    with tempfile.TemporaryDirectory(dir=args.dir) as folder:
        start = time.perf_counter()
        zeros = {table.name: torch.zeros(1, 1).expand(table.rows, DIM)}
        plan = one_table_plan(table, BATCH_SIZE, LOAD_FACTOR, "sgd")
        embeddings = ShardedEmbeddings(plan, LEARNING_RATE, weights=zeros, storage_dir=folder)
        on_disk = sum(path.stat().st_blocks * 512 for path in Path(folder).rglob("*.rows"))
        print(f"wrote {format_bytes(on_disk)} in {time.perf_counter() - start:.1f} s")
        train(embeddings, table, args.steps)


def train(embeddings: ShardedEmbeddings, table: Table, steps: int) -> None:
    """With a gradient of ones, each weight must end at minus the number of times that its row was used."""
    rng, seconds = np.random.default_rng(0), []
    used = rng.permutation(table.rows)[power_law_ids(table.rows, EXPONENT, (steps, BATCH_SIZE, POOLING), rng)]
    for bags in used:
        batch = batch_of({table.name: bags})
        start = time.perf_counter()
        embeddings(batch)[table.name].sum().backward()
        seconds.append(time.perf_counter() - start)
    counters = embeddings.cache_counters()[table.name]
    print(f"{statistics.median(seconds) * 1e3:.0f} ms a step, miss rate {counters.miss_rate:.0%}")
    rows, counts = np.unique(used, return_counts=True)
    with torch.no_grad():
        for some in np.array_split(np.arange(len(rows)), len(rows) // BATCH_SIZE + 1):
            found = embeddings(batch_of({table.name: rows[some, None]}))[table.name]
            if (found.numpy() != -LEARNING_RATE * counts[some, None]).any():
                raise SystemExit("some rows are wrong")
    print(f"all {len(rows):,} trained rows are right")


if __name__ == "__main__":
    main()
