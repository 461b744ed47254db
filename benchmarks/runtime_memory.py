"""Measures the peak memory of a step beyond weights and optimizer state, as a multiple of a rank's outputs.

    python benchmarks/runtime_memory.py [--ranks 2 4] [--cases table_wise "row_wise, sequence"] [--mebibytes 64]

The figure is how much the fullest process grows over three steps. The outputs are held until the step has ended, and
count. Their gradient is made beforehand, and does not. Four ranks or more are two hosts.
"""

import argparse
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from optplan import Placement, Plan, ShardingType, Table, Topology
from optplan.measure.peak import peak_growth
from optplan.models.sharding.splits import make_shards
from optplan.runtime import Batch, ShardedEmbeddings
from optplan.runtime.launch import LocalRanks
from optplan.runtime.synthetic import random_batch

TABLES, ROWS, DIM, HISTORY = 16, 5000, 128, 32


class Case(NamedTuple):
    sharding_type: str
    pooling: str = "sum"
    exchange: str = "outputs"
    is_concatenated: bool = False
    options: dict[str, Any] | None = None


CASES = {
    "table_wise": Case("table_wise"),
    "table_wise, mean, concatenated": Case("table_wise", "mean", is_concatenated=True),
    "table_wise, sequence": Case("table_wise", "none"),
    "table_wise, fp16 wire": Case("table_wise", options={"wire": "fp16"}),
    "table_wise, two replicas": Case("table_wise", options={"replicas": 2}),
    "table_wise, distinct rows": Case("table_wise", exchange="distinct_rows"),
    "column_wise": Case("column_wise"),
    "column_wise, sequence": Case("column_wise", "none"),
    "row_wise": Case("row_wise"),
    "row_wise, sequence": Case("row_wise", "none"),
    "row_wise, sequence, distinct rows": Case("row_wise", "none", "distinct_rows"),
    "table_row_wise": Case("table_row_wise"),
    "grid_shard": Case("grid_shard"),
    "data_parallel": Case("data_parallel"),
}


def make_plan(case: Case, world_size: int, mebibytes: float) -> Plan:
    """Every rank holds an equal part of the tables."""
    topology = Topology(world_size, local_world_size=max(2, world_size // 2), device="cpu")
    options, kind = case.options or {}, ShardingType(case.sharding_type)
    replica = topology.replica(options.get("replicas", 1))
    ranks, hosts = range(replica.world_size), range(0, replica.world_size, replica.local_world_size)
    is_sequence, tables, placements = case.pooling == "none", [], []
    for index in range(TABLES):
        table = Table(f"t{index}", ROWS, DIM, pooling=case.pooling, pooling_factors=HISTORY if is_sequence else 2)
        first_ranks = {
            "table_wise": [ranks[index % len(ranks)]],
            "column_wise": [ranks[index % len(ranks)], ranks[(index + 1) % len(ranks)]],
            "table_row_wise": [hosts[index % len(hosts)]],
            "grid_shard": hosts,
        }.get(kind, [0])
        kernel = "dense" if kind is ShardingType.DATA_PARALLEL else "fused"
        shards = make_shards(table, kind, replica, first_ranks)
        tables.append(table)
        placements.append(Placement(table.name, kind, kernel, shards, exchange=case.exchange))
    batch_size = round(mebibytes * 2**20 / (4 * TABLES * DIM * (HISTORY if is_sequence else 1)))
    return Plan.from_placements(topology, tables, placements, batch_size=batch_size, **options)


def measure(plan: Plan, is_concatenated: bool) -> float:
    tables = plan.job.tables
    build = partial(ShardedEmbeddings, plan, 0.01, concatenate={"all": list(plan)} if is_concatenated else None)
    batches = [random_batch(tables, plan.job.batch_size, seed=3 * dist.get_rank() + step) for step in range(3)]
    size = round(sum(plan.job.batch_size * t.dim * (t.pooling_factors[0] if t.is_sequence else 1) for t in tables))
    gradient = torch.randn(size)

    def step(embeddings: ShardedEmbeddings, batch: Batch) -> None:
        outputs = list(embeddings(batch).values())
        torch.autograd.backward(outputs, [gradient[: output.numel()].view(output.shape) for output in outputs])

    with closing(build()) as others:  # the buffers that this leaves must not serve the measured steps
        step(others, random_batch(tables, 8))  # loads the compiled loops
    with closing(build()) as embeddings:
        return peak_growth(lambda: [step(embeddings, batch) for batch in batches]) / (4 * size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", nargs="+", type=int, default=[2, 4])
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--mebibytes", type=float, default=64, help="of each rank's outputs")
    args = parser.parse_args()
    cells: dict[str, list[str]] = {name: [] for name in args.cases}
    for world_size in args.ranks:
        with LocalRanks(world_size) as ranks:
            for name, row in cells.items():
                plan = make_plan(CASES[name], world_size, args.mebibytes)
                row.append(f"{max(ranks.run(measure, plan, CASES[name].is_concatenated)):.2f}")
    print("| Plan |", " | ".join(f"{size} ranks" for size in args.ranks), "|\n| --- |" + " ---: |" * len(args.ranks))
    for name, row in cells.items():
        print(f"| {name} |", " | ".join(row), "|")


if __name__ == "__main__":
    main()
