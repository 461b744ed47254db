"""Random jobs, varied enough to tell each cost from the others."""

from typing import Any, NamedTuple

import numpy as np

from optplan.models.common.enums import Device, Optimizer
from optplan.models.inputs.job import Job, table_ids
from optplan.models.inputs.table import Table
from optplan.models.inputs.topology import Topology

# How much larger a probe must be on a GPU to be more than the launches of its kernels.
WORK_SCALE = {Device.CPU: 1, Device.CUDA: 16}

_DIMS = (4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 512)
_DIM_ODDS = np.array([1, 2, 4, 1, 5, 2, 8, 3, 8, 2, 7, 2]) / 45
_UNUSUAL_TABLES: tuple[dict[str, Any], ...] = (
    {"dtype": "fp16"},
    {"pooling": "mean"},
    {"pooling": "none"},
    {"weighted": True},
)
_TABLES_PER_RANK = (1.5, 256)
_SHAPES_PER_JOB = (1, 16)
_WORK_PER_STEP = (1.5e6, 3e7)
_MOST_VALUES_PER_RANK = 2**26
_MOST_TABLES = 512


class _Shape(NamedTuple):
    rows: float
    dim: int
    pooling_factors: list[int]


def random_job(topology: Topology, options: dict[str, Any], random: np.random.Generator) -> Job:
    scale: float = WORK_SCALE[topology.device]
    count = min(round(log_uniform(random, *_TABLES_PER_RANK) * topology.world_size), _MOST_TABLES)
    if options.get("optimizer") in (Optimizer.ADAGRAD, Optimizer.ADAM):  # their state takes room and time
        scale /= 3
    most_values = _MOST_VALUES_PER_RANK * scale * topology.world_size / count
    # Real tables repeat a few shapes. One costs less after its like, so a mix of all shapes would overprice each table.
    shapes = [_table_shape(random) for _ in range(round(log_uniform(random, *_SHAPES_PER_JOB)))]
    unusual = [kind for kind in _UNUSUAL_TABLES if random.random() < 0.12]
    if options.get("inference"):
        unusual += [{"dtype": str(random.choice(["fp16", "int8", "int8", "int4"]))}] * 4
    tables = []
    for index, shape in enumerate(np.sort(random.integers(len(shapes), size=count))):
        (rows, dim, pooling), own = shapes[shape], _table_shape(random)
        rows = min(own.rows if random.random() < 0.6 else rows, most_values / dim)
        pooling = own.pooling_factors if random.random() < 0.2 else pooling
        kind = unusual[random.integers(len(unusual))] if unusual and random.random() < 0.7 else {}
        tables.append(Table(f"t{index}", int(rows), dim, pooling_factors=pooling, **kind))
    batch_size = log_uniform(random, *_WORK_PER_STEP) * scale / sum(map(rough_work, tables))
    return Job(topology, tables, batch_size=int(np.clip(batch_size, 8, 8192 * scale)), **options)


def rough_work(table: Table) -> float:
    """Estimates the table's work for one sample, in something like nanoseconds on a CPU."""
    ids = table_ids(table, 1)
    return ids * (50 + table.dim) + 4 * table.dim * (ids if table.is_sequence else sum(table.num_poolings))


def log_uniform(random: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(random.uniform(np.log(low), np.log(high))))


def _table_shape(random: np.random.Generator) -> _Shape:
    """Most real tables have one feature, and many features have one id."""
    features = random.choice([1, 2, 3], p=[0.75, 0.2, 0.05])
    pooling = [1 if random.random() < 0.4 else round(log_uniform(random, 1, 100)) for _ in range(features)]
    return _Shape(log_uniform(random, 4, 3e6), int(random.choice(_DIMS, p=_DIM_ODDS)), pooling)
