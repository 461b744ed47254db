"""The plans that a calibration times: random ones to cover every cost, and the kind that a solver chooses among."""

from collections.abc import Callable
from typing import Any

import numpy as np

from optplan.measure.calibration.probe_jobs import WORK_SCALE, log_uniform, random_job, rough_work
from optplan.models.common.arrays import Floats
from optplan.models.common.enums import Optimizer, ShardingType
from optplan.models.inputs.constraints import UNCONSTRAINED
from optplan.models.inputs.job import Job
from optplan.models.inputs.table import Table
from optplan.models.inputs.topology import Topology
from optplan.models.sharding.candidates import splits_of
from optplan.models.sharding.placement import Placement
from optplan.models.sharding.splits import Split, make_shards, span_of
from optplan.plan import Plan, priced_plan

_OTHER_JOBS: tuple[dict[str, Any], ...] = (
    {"optimizer": Optimizer.SGD},
    {"optimizer": Optimizer.ADAGRAD},
    {"optimizer": Optimizer.ADAM},
    {"inference": True},
    {"optimizer": Optimizer.SGD},
)
_MOST_REPLICATED_VALUES = 2**21

FEWEST_PROBES = 2 * len(_OTHER_JOBS)


def probe_plans(topology: Topology, number: int) -> list[Plan]:
    """Three plans of one job, the same for the same number. Every other job trains with the default optimizer."""
    random = np.random.default_rng(number)
    job = random_job(topology, _OTHER_JOBS[number // 2 % len(_OTHER_JOBS)] if number % 2 else {}, random)
    # What is never measured would look free, so each kind of job starts with all the sharding types.
    scattered = random_plan(job, random, 100 if number < FEWEST_PROBES else 0.3)
    # Whether to replicate the small tables is the closest call that a solver makes, so both sides are timed.
    small = log_uniform(random, 0.1, 10) * job.batch_size
    return [scattered, *(_balanced_plan(job, rows, log_uniform(random, 0.04, 1)) for rows in (0, small))]


def random_plan(job: Job, random: np.random.Generator, evenness: float = 0.3) -> Plan:
    """Draws a plan, which balances the ranks half of the time. With less `evenness`, it favours fewer types."""
    types = _distinct_types(job.topology)
    odds = dict(zip(types, random.dirichlet([evenness] * len(types)) + 1e-6, strict=True))
    is_balanced = random.random() < 0.5

    def choose(_: Table, splits: list[Split]) -> Split:
        weights = np.array([odds.get(split.sharding_type, 0) * split.width for split in splits])
        return splits[random.choice(len(splits), p=weights / weights.sum())]

    return _placed(job, choose, np.argmin if is_balanced else lambda loads: random.integers(len(loads)))


def _balanced_plan(job: Job, most_replicated_rows: float, most_of_a_rank: float) -> Plan:
    """Tables are whole, unless they are small enough to replicate or have more than this part of a rank's work."""
    most_work = most_of_a_rank * sum(map(rough_work, job.tables)) / job.topology.world_size

    def choose(table: Table, splits: list[Split]) -> Split:
        replicas = [split for split in splits if split.sharding_type is ShardingType.DATA_PARALLEL]
        if replicas and table.rows <= most_replicated_rows:
            return replicas[0]
        widest_first = [split for split in splits if split.sharding_type is ShardingType.COLUMN_WISE]
        return widest_first[1 if len(widest_first) > 1 and rough_work(table) > most_work else 0]

    return _placed(job, choose, np.argmin)


def _placed(job: Job, choose: Callable[[Table, list[Split]], Split], choose_block: Callable[[Floats], Any]) -> Plan:
    """Places the busiest tables first. `choose_block` picks a piece's ranks, given the work that each block has."""
    topology, load = job.topology, np.zeros(job.topology.world_size)
    room_for_replicas = _MOST_REPLICATED_VALUES * WORK_SCALE[topology.device]
    placements = {}
    for table in sorted(job.tables, key=rough_work, reverse=True):
        splits = [split for split in splits_of(job, table, UNCONSTRAINED) if not split.kernel.is_offloaded]
        if table.rows * table.dim > room_for_replicas:
            splits = [split for split in splits if split.sharding_type is not ShardingType.DATA_PARALLEL]
        split = choose(table, splits)
        if split.sharding_type is ShardingType.DATA_PARALLEL:
            room_for_replicas -= table.rows * table.dim
        span, pieces = span_of(split.sharding_type, topology), table.dim // split.width
        starts = []
        for _ in range(pieces):
            starts.append(int(choose_block(load[::span])) * span)
            load[starts[-1] : starts[-1] + span] += rough_work(table) / pieces / span
        shards = make_shards(table, split.sharding_type, topology, starts)
        placements[table.name] = Placement(table.name, split.sharding_type, split.kernel, shards)
    ordered = tuple(placements[table.name] for table in job.tables)
    return priced_plan(job, ordered)


def _distinct_types(topology: Topology) -> list[ShardingType]:
    """Table-column-wise runs as column-wise does, and on one host the types that fill a host run as row-wise does."""
    has_hosts = topology.ranks_per_pod < topology.world_size
    kinds = [kind for kind in ShardingType if kind is not ShardingType.TABLE_COLUMN_WISE]
    return [kind for kind in kinds if has_hosts or not kind.fills_host]
