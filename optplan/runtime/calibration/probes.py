"""Random jobs and plans, varied enough to tell each cost from the others."""

from typing import Any

import numpy as np

from optplan.models.candidates import Split, splits_of
from optplan.models.constraints import UNCONSTRAINED
from optplan.models.enums import ComputeKernel, Device, Optimizer, ShardingType
from optplan.models.job import Job, table_ids
from optplan.models.placement import Placement
from optplan.models.pricing import price
from optplan.models.splits import make_shards, span_of
from optplan.models.table import Table
from optplan.models.topology import Topology
from optplan.plan import Plan

_DIMS = (4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 512)
_DIM_ODDS = np.array([1, 2, 4, 1, 5, 2, 8, 3, 8, 2, 7, 2]) / 45
_OTHER_JOBS: tuple[dict[str, Any], ...] = (
    {"optimizer": Optimizer.SGD},
    {"optimizer": Optimizer.ADAGRAD},
    {"optimizer": Optimizer.ADAM},
    {"inference": True},
    {"optimizer": Optimizer.SGD},
)
_UNUSUAL_TABLES: tuple[dict[str, Any], ...] = (
    {"dtype": "fp16"},
    {"pooling": "mean"},
    {"pooling": "none"},
    {"weighted": True},
    {"num_poolings": [1, 1]},
    {"num_poolings": [1, 1, 1]},
)
# How much larger a probe must be on a GPU to be more than the launches of its kernels.
_WORK_SCALE = {Device.CPU: 1, Device.CUDA: 16}
_MOST_VALUES_PER_RANK = 2**26
_MOST_REPLICATED_VALUES = 2**21
_MOST_TABLES = 512
_IN_FAST_MEMORY = (ComputeKernel.FUSED, ComputeKernel.DENSE, ComputeKernel.QUANT)

FEWEST_PROBES = 2 * len(_OTHER_JOBS)


def probe_plans(topology: Topology, number: int) -> list[Plan]:
    """Two plans of one job, the same for the same number. Every other job trains with the default optimizer."""
    random = np.random.default_rng(number)
    job = _random_job(topology, _OTHER_JOBS[number // 2 % len(_OTHER_JOBS)] if number % 2 else {}, random)
    # What is never measured would look free, so each kind of job starts with all the sharding types.
    return [random_plan(job, random, evenness) for evenness in (0.3, 100 if number < FEWEST_PROBES else 1)]


def random_plan(job: Job, random: np.random.Generator, evenness: float = 0.3) -> Plan:
    """As likely to balance the ranks as to leave that to chance. With less `evenness`, it favours fewer types."""
    topology, types = job.topology, _distinct_types(job.topology)
    odds = dict(zip(types, random.dirichlet([evenness] * len(types)) + 1e-6, strict=True))
    is_balanced, load = random.random() < 0.5, np.zeros(topology.world_size)
    room_for_replicas = _MOST_REPLICATED_VALUES * _WORK_SCALE[topology.device]
    placements = {}
    for table in sorted(job.tables, key=_rough_work, reverse=True):
        can_replicate = table.rows * table.dim <= room_for_replicas
        split = _random_split(job, table, odds if can_replicate else odds | {ShardingType.DATA_PARALLEL: 0}, random)
        if split.sharding_type is ShardingType.DATA_PARALLEL:
            room_for_replicas -= table.rows * table.dim
        span, pieces = span_of(split.sharding_type, topology), table.dim // split.width
        starts = []
        for _ in range(pieces):
            starts.append(int(np.argmin(load[::span] if is_balanced else random.random(len(load) // span))) * span)
            load[starts[-1] : starts[-1] + span] += _rough_work(table) / pieces / span
        shards = make_shards(table, split.sharding_type, topology, starts)
        placements[table.name] = Placement(table.name, split.sharding_type, split.kernel, shards)
    ordered = tuple(placements[table.name] for table in job.tables)
    return Plan(job, ordered, price(job, ordered))


def _distinct_types(topology: Topology) -> list[ShardingType]:
    """Table-column-wise runs as column-wise does, and on one host the types that fill a host run as row-wise does."""
    has_hosts = topology.ranks_per_pod < topology.world_size
    kinds = [kind for kind in ShardingType if kind is not ShardingType.TABLE_COLUMN_WISE]
    return [kind for kind in kinds if has_hosts or not kind.fills_host]


def _random_split(job: Job, table: Table, odds: dict[ShardingType, float], random: np.random.Generator) -> Split:
    splits = [split for split in splits_of(job, table, UNCONSTRAINED) if split.kernel in _IN_FAST_MEMORY]
    weights = np.array([odds.get(split.sharding_type, 0) * split.width for split in splits])
    return splits[random.choice(len(splits), p=weights / weights.sum())]


def _random_job(topology: Topology, options: dict[str, Any], random: np.random.Generator) -> Job:
    scale: float = _WORK_SCALE[topology.device]
    count = min(round(_log_uniform(random, 1, 24) * topology.world_size), _MOST_TABLES)
    if options.get("optimizer") in (Optimizer.ADAGRAD, Optimizer.ADAM):  # their state takes room and time
        scale /= 3
    most_values = _MOST_VALUES_PER_RANK * scale * topology.world_size / count
    # Tables that are all alike show one cost clearly, and tables that differ show how costs add up.
    usual, variety = _table_shape(random), random.choice([0.2, 0.6, 1])
    unusual = [kind for kind in _UNUSUAL_TABLES if random.random() < 0.12]
    if options.get("inference"):
        unusual += [{"dtype": str(random.choice(["fp16", "int8", "int8", "int4"]))}] * 4
    tables = []
    for index in range(count):
        rows, dim, pooling = np.where(random.random(3) < variety, _table_shape(random), usual).tolist()
        kind = unusual[random.integers(len(unusual))] if unusual and random.random() < 0.7 else {}
        tables.append(Table(f"t{index}", int(min(rows, most_values / dim)), dim, pooling_factors=pooling, **kind))
    batch_size = _log_uniform(random, 5e5, 4e7) * scale / sum(map(_rough_work, tables))
    return Job(topology, tables, batch_size=int(np.clip(batch_size, 16, 8192 * scale)), **options)


def _table_shape(random: np.random.Generator) -> tuple[float, float, float]:
    """Rows, dim and pooling factor. Many real features have one id."""
    pooling = 1 if random.random() < 0.3 else round(_log_uniform(random, 1, 100))
    return _log_uniform(random, 30, 3e6), random.choice(_DIMS, p=_DIM_ODDS), pooling


def _rough_work(table: Table) -> float:
    """Of one sample, in something like nanoseconds on a CPU."""
    ids = table_ids(table, 1)
    return ids * (50 + table.dim) + 4 * table.dim * (ids if table.is_sequence else sum(table.num_poolings))


def _log_uniform(random: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(random.uniform(np.log(low), np.log(high))))
