"""Random jobs small enough to solve by trying everything. The search here shares no code with the solvers."""

import itertools
import math
import random
from dataclasses import replace

import numpy as np

from optplan import Constraints, InvalidInput, PerfModel, Placement, ShardingType, Table, Topology
from optplan.models.common.enums import Memory
from optplan.models.costs.pricing import rank_loads
from optplan.models.costs.registry import cost_model_of
from optplan.models.encoding.split_loads import uneven_split
from optplan.models.inputs.job import Job
from optplan.models.inputs.profile import Profile, TableProfile
from optplan.models.sharding.candidates import splits_of
from optplan.models.sharding.legality import check_legal
from optplan.models.sharding.splits import make_shards, row_shards, span_of

MIB = 2**20


class Overlapped(PerfModel):
    """A user's model that tells sharding types apart in a way that the built-in ones do not."""

    def phases(self, shard):
        penalty = 3 if shard.sharding_type is ShardingType.COLUMN_WISE else 1
        return {"compute": shard.fwd_compute + shard.bwd_compute, "comms": penalty * shard.fwd_comms + shard.bwd_comms}


UNEVEN_SEEDS = range(1000, 1008)


def sorted_by_frequency(table):
    """A profile by Zipf's law, with the busiest rows first."""
    edges = np.unique(np.geomspace(1, table.rows + 1, 60).round().astype(int) - 1)
    below = 1 - (1.0 + edges) ** -0.05
    return TableProfile(table.name, table.rows, row_edges=edges.tolist(), id_shares=(below / below[-1]).tolist())


def uneven_job(seed):
    """Two tables whose columns do not divide evenly, and one whose ids are skewed."""
    rng = random.Random(seed)
    world, local = rng.choice([(2, 2), (3, 3), (4, 2)])
    sizes = [(30_000, 100), (rng.choice([9_000, 30_000]), rng.choice([68, 100])), (40_000, 32)]
    tables = [Table(f"t{i}", *size, pooling_factors=rng.choice([2, 30, 80])) for i, size in enumerate(sizes)]
    kinds = [[rng.choice(["column_wise", "table_column_wise", "grid_shard"])], ["column_wise"], ["row_wise"]]
    hbm = int(sum(rows * dim * 4 + 4e5 for rows, dim in sizes) / world * rng.choice([1.5, 2, 8]))
    topology = Topology(world, local_world_size=local, hbm=hbm, ddr=0, reserved_fraction=0)
    slow = {key: value / 100 for key, value in vars(topology).items() if key.endswith("bandwidth")}
    return Job(
        replace(topology, **slow, warn=False),
        tables,
        batch_size=64,
        optimizer="sgd",
        constraints={table.name: Constraints(sharding_types=each) for table, each in zip(tables, kinds, strict=True)},
        profile=Profile([sorted_by_frequency(tables[-1])]),
    )


def tiny_job(seed):
    if seed in UNEVEN_SEEDS:
        return uneven_job(seed)
    rng = random.Random(seed)
    world, local = rng.choice([(2, 2), (2, 1), (3, 3), (4, 2), (4, 2)])
    tables, constraints = [], {}
    for index in range(3 if world > 2 else 4):
        twin = tables and rng.random() < 0.25
        shape = (
            (tables[-1].rows, tables[-1].dim) if twin else (rng.choice([3, 9_000, 40_000]), rng.choice([10, 32, 64]))
        )
        pooling_factors = tables[-1].pooling_factors if twin else [rng.choice([0.5, 2, 30, 80])]
        options = {"pooling": "none"} if rng.random() < 0.1 else {"weighted": rng.random() < 0.15}
        tables.append(Table(f"t{index}", *shape, pooling_factors=pooling_factors, module=rng.choice("aab"), **options))
        constraints[f"t{index}"] = rng.choice(
            [
                Constraints(),
                Constraints(compute_kernels=["fused", "dense"]),
                Constraints(compute_kernels=["fused"], sharding_types=["table_wise", "row_wise"]),
                Constraints(compute_kernels=["fused"], sharding_types=["column_wise"]),
                Constraints(compute_kernels=["fused"], ranks=rng.sample(range(world), world - 1)),
                Constraints(compute_kernels=["fused", "fused_uvm"], group="g"),
            ]
        )
    need = sum(table.rows * (table.dim + 1) * 4 + 2e5 for table in tables) / world
    hbm = [int(need * rng.choice([1.0, 1.15, 1.5, 8])) for _ in range(world)]
    topology = Topology(
        world,
        local_world_size=local,
        hbm=hbm if rng.random() < 0.3 else hbm[0],
        ddr=rng.choice([0, 0, 6 * MIB]),
        reserved_fraction=0,
        inter_host_bandwidth=rng.choice(["25 GB/s", "200 GB/s"]),
    )
    perf_model = rng.choice([None, None, "busiest_rank", Overlapped()])
    constraints["*"] = Constraints(prefer_fast_memory=False)  # so that the optimum is over all candidates
    job = Job(topology, tables, batch_size=64, constraints=constraints, perf_model=perf_model, exact_training=False)
    if seed % 3 == 0:
        return replace(job, cost_model="torchrec")
    # Slower memory and links, or the hardware model's fixed costs would decide everything.
    slow = {key: value / 100 for key, value in vars(topology).items() if key.endswith("bandwidth")}
    slow["inter_host_bandwidth"] /= rng.choice([1, 8])
    return replace(
        job, topology=replace(topology, **slow, warn=False), pipelined=seed % 3 == 2, dense_ms=rng.choice([0, 0.2])
    )


def placements_of(job, table):
    """Every split of a table, even those that the planner drops as redundant, on every choice of ranks."""
    index, topology = job.table_index[table.name], job.replica
    alone = Job(topology, [table], constraints={table.name: job.constraints_of(table.name)})
    model = cost_model_of(job)
    usual = splits_of(job, table, job.constraints_of(table.name), model.tries_distinct_rows)
    for split in dict.fromkeys(usual + model.offered_splits()[index]):
        places = range(0, topology.world_size, span_of(split.sharding_type, topology))
        for starts in itertools.product(places, repeat=table.dim // split.width):
            if split.row_weights:
                shards = row_shards(table, *uneven_split(job, index, split.row_weights))
            else:
                shards = make_shards(table, split.sharding_type, topology, starts)
            placement = Placement(
                table.name, split.sharding_type, split.kernel, shards, split.cache_load_factor, split.exchange
            )
            try:
                check_legal(alone, [placement])
            except InvalidInput:
                continue
            yield placement


def every_plan(job, moved=lambda placement: 0):
    """The critical path, the moved bytes and the peak HBM of every plan that fits, as three arrays."""
    model, world = cost_model_of(job), job.replica.world_size
    options = [list(placements_of(job, table)) for table in job.tables]
    loads = [[rank_loads(model, [placement]) for placement in placements] for placements in options]
    setups = {setup: times for row in loads for each in row for setup, times in each.setups.items()}
    names = sorted({name for row in loads for each in row for name in each.with_setups()})
    capacity = np.array([model.room(memory) for memory in Memory])
    times, used = np.zeros((1, len(names), world)), np.zeros((1, len(Memory), world))
    paid, total_moved, group_rank = np.zeros((1, len(setups)), bool), np.zeros(1), np.full(1, -1)
    for table, placements, row in zip(job.tables, options, loads, strict=True):
        more_time = np.array([[each.times.get(name, [0] * world) for name in names] for each in row])
        more_used = np.array([each.used for each in row])
        more_paid = np.array([[setup in each.setups for setup in setups] for each in row])
        ranks = np.array([placement.shards[0].rank for placement in placements])
        allowed = (used[:, None] + more_used <= capacity).all(axis=(2, 3))
        grouped = job.constraints_of(table.name).group
        if grouped:
            allowed &= (group_rank[:, None] < 0) | (group_rank[:, None] == ranks)
        old, new = np.nonzero(allowed)
        times, used, paid = times[old] + more_time[new], used[old] + more_used[new], paid[old] | more_paid[new]
        total_moved = total_moved[old] + np.array([moved(placement) for placement in placements])[new]
        group_rank = ranks[new] if grouped else group_rank[old]
    lengths = times.max(axis=2) + paid @ np.array([[each.get(n, [0])[0] for n in names] for each in setups.values()])
    is_ahead = np.array([job.pipelined and name in ("input dist", "prefetch") for name in names])
    return (
        np.maximum(lengths @ ~is_ahead, lengths @ is_ahead - job.dense_ms),
        total_moved,
        used[:, list(Memory).index(Memory.HBM)].max(axis=1) + model.common_bytes(),
    )


def optimum(job):
    return every_plan(job)[0].min(initial=math.inf)
