"""Small plans and batches, made by hand or at random."""

import random
from dataclasses import replace

import numpy as np
import torch

from optplan import Placement, Plan, Shard, ShardingType, Table, Topology
from optplan.models.sharding.splits import even_rows, make_shards, row_shards
from optplan.runtime import Batch

SEQUENCE_TYPES = [ShardingType(name) for name in ("table_wise", "column_wise", "row_wise", "data_parallel")]


def topology_of(world_size):
    """Four ranks are two hosts."""
    return Topology(world_size, local_world_size=min(world_size, 2), device="cpu", ssd="1 GiB")


def place(table, sharding_type, topology, rng, kernel=None):
    """A random legal placement: uneven widths, several pieces on a rank, and uneven, empty or missing row shards."""
    kind, world, host = ShardingType(sharding_type), topology.world_size, topology.local_world_size
    kernel = kernel or ("dense" if kind is ShardingType.DATA_PARALLEL else "fused")
    if kind is ShardingType.DATA_PARALLEL:
        return Placement(table.name, kind, kernel, [Shard(r, (0, 0), (table.rows, table.dim)) for r in range(world)])
    if kind is ShardingType.ROW_WISE:
        ranks = sorted(rng.sample(range(world), rng.choice([world, world, rng.randint(1, world)])))
        cuts = sorted(rng.randint(0, table.rows) for _ in ranks[1:])
        rows = rng.choice([even_rows(table.rows, len(ranks)), np.diff([0, *cuts, table.rows])])
        return Placement(table.name, kind, kernel, row_shards(table, ranks, rows))
    cuts = range(4, table.dim, 4) if kind.splits_columns and table.dim % 4 == 0 else []
    starts = [0, *sorted(rng.sample(cuts, min(len(cuts), rng.randint(1, 3))))]
    hosts = range(0, world, host)
    if kind is ShardingType.TABLE_COLUMN_WISE:
        hosts = [rng.choice(hosts)]
    shards = []
    for column, end in zip(starts, [*starts[1:], table.dim], strict=True):
        first, row = rng.choice(hosts), 0
        heights = even_rows(table.rows, host).tolist() if kind.fills_host else [table.rows]
        for rank, rows in enumerate(heights, first if kind.fills_host else first + rng.randrange(host)):
            shards.append(Shard(rank, (row, column), (rows, end - column)))
            row += rows
    return Placement(table.name, kind, kernel, shards)


def plan_of(world_size, tables, sharding_type=None, *, seed=0, optimizer="sgd", inference=False, distinct=0, **options):
    """All tables under one sharding type, or each under a random one. `distinct` is the chance of distinct rows."""
    rng, topology = random.Random(seed), topology_of(world_size)
    placements = []
    for table in tables:
        kind = sharding_type or rng.choice(SEQUENCE_TYPES if table.is_sequence else list(ShardingType))
        replica = topology.replica(options.get("replicas", 1))
        placements.append(place(table, kind, replica, rng, "quant" if inference else None))
        if distinct and kind != "data_parallel" and rng.random() < distinct:
            placements[-1] = replace(placements[-1], exchange="distinct_rows")
    options |= {"optimizer": optimizer, "inference": inference, "batch_size": 8}
    return Plan.from_placements(topology, tables, placements, **options)


def even_plan(topology, choices, distinct=(), **options):
    """`choices` has a table, its sharding type, and the first rank of each of its column shards.

    `distinct` names the tables that exchange distinct rows.
    """
    placements, replica = [], topology.replica(options.get("replicas", 1))
    for table, kind, first_ranks in choices:
        kernel = "dense" if kind == "data_parallel" else "fused"
        exchange = "distinct_rows" if table.name in distinct else "outputs"
        shards = make_shards(table, ShardingType(kind), replica, first_ranks)
        placements.append(Placement(table.name, kind, kernel, shards, exchange=exchange))
    return Plan.from_placements(topology, [table for table, _, _ in choices], placements, batch_size=8, **options)


def changed(plan, topology=None, **changes):
    """The plan with these changes to all placements that are not data-parallel."""
    job = plan.job
    placements = [each if each.compute_kernel == "dense" else replace(each, **changes) for each in plan.placements]
    options = {key: getattr(job, key) for key in ("optimizer", "wire", "replicas", "sync_every", "batch_size")}
    return Plan.from_placements(topology or job.topology, job.tables, placements, **options)


def four_types(world_size, local_world_size=2, **options):
    """A column-wise, a row-wise, a grid and a data-parallel table, each over all ranks of a replica."""
    topology = Topology(world_size, local_world_size=local_world_size, device="cpu")
    world_size //= options.get("replicas", 1)
    first_ranks = {
        "column_wise": range(world_size),
        "row_wise": [0],
        "grid_shard": range(0, world_size, local_world_size),
        "data_parallel": [0],
    }
    choices = [(Table(kind, 4 * world_size, 4 * world_size), kind, ranks) for kind, ranks in first_ranks.items()]
    return even_plan(topology, choices, **options)


def assorted_tables(sharding_type=None):
    tables = [
        Table("sum", 23, 16),
        Table("mean", 17, 12, pooling="mean"),
        Table("shared", 11, 8, feature_names=["left", "right"]),
        Table("twin", 29, 8, feature_names=["left"]),
        Table("weighted", 19, 8, weighted=True),
        Table("weighted_mean", 13, 20, weighted=True, pooling="mean", feature_names=["up", "down"]),
        Table("dim1", 7, 1),
        Table("dim10", 9, 10, module="other"),
        Table("one_row", 1, 8),
        Table("half", 15, 16, dtype="fp16"),
    ]
    if sharding_type is None or sharding_type in SEQUENCE_TYPES:
        tables += [
            Table("history", 21, 8, pooling="none", feature_names=["clicks", "views"]),
            Table("more_history", 3, 8, pooling="none"),
            Table("odd_history", 10, 6, pooling="none", dtype="fp16"),
        ]
    return tables


def random_tables(seed, dtypes=("fp32", "fp32", "fp16")):
    rng, tables = random.Random(seed), []
    for index in range(rng.randint(1, 9)):
        pooling = rng.choice(["sum", "sum", "mean", "none"])
        tables.append(
            Table(
                f"t{index}",
                rng.choice([1, 3, 10, 57]),
                rng.choice([1, 4, 8, 10, 16, 24]),
                feature_names=rng.sample([f"a{index}", f"b{index}", "common"], rng.randint(1, 2)),
                pooling=pooling,
                weighted=pooling != "none" and rng.random() < 0.3,
                dtype=rng.choice(dtypes),
                module=rng.choice(["first", "second"]),
            )
        )
    return tables


def random_weights(tables, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return {table.name: torch.randn(table.rows, table.dim, generator=generator) for table in tables}


def random_bags(tables, seed, variable=False):
    """Keywords for `Batch.from_bags`: shuffled features, one that no table reads, empty bags and empty batches."""
    rng = random.Random(seed)
    rows = {name: table.rows for table in sorted(tables, key=lambda t: -t.rows) for name in table.feature_names}
    names = [*rows, "unread"]
    rng.shuffle(names)
    size, longest = rng.choice([0, 1, 5, 5, 5, 6]), rng.choice([0, 4, 4, 4, 4, 4])
    bags, weights, inverse = {}, {}, {}
    for name in names:
        lengths = [rng.randint(0, longest) for _ in range(rng.randint(0, 7) if variable else size)]
        bags[name] = [[rng.randrange(rows.get(name, 10**12)) for _ in range(length)] for length in lengths]
        weights[name] = [[rng.uniform(0.5, 2) for _ in range(length)] for length in lengths]
        if variable and lengths and rng.random() < 0.3:
            inverse[name] = [rng.randrange(len(lengths)) for _ in range(9)]
    return {"bags": bags, "weights": weights, "inverse_indices": inverse}


def batch_of(tables, seed, variable=False):
    return Batch.from_bags(**random_bags(tables, seed, variable))
