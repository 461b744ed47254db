"""What the benchmarks of the row cache share."""

from collections.abc import Mapping

import numpy as np
import torch

from optplan import Placement, Plan, Shard, Table, Topology
from optplan.runtime import Batch


def power_law_ids(rows: int, exponent: float, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Row k - 1 is drawn with weight k ** -exponent."""
    below = np.cumsum(np.arange(1, rows + 1) ** -float(exponent))
    return np.searchsorted(below, rng.random(shape) * below[-1])


def batch_of(ids: Mapping[str, np.ndarray]) -> Batch:
    """From a `[samples, pooling]` array for each feature."""
    values = np.concatenate([bags.ravel() for bags in ids.values()])
    lengths = np.concatenate([np.full(len(bags), bags.shape[1]) for bags in ids.values()])
    return Batch(list(ids), torch.from_numpy(values), torch.from_numpy(lengths))


def one_table_plan(table: Table, batch_size: int, load_factor: float | None, optimizer: str) -> Plan:
    """In memory if `load_factor` is `None`."""
    kernel = "fused" if load_factor is None else "key_value"
    placement = Placement(table.name, "table_wise", kernel, [Shard(0, (0, 0), (table.rows, table.dim))], load_factor)
    topology = Topology(1, device="cpu", ssd="1 TB")
    return Plan.from_placements(topology, [table], [placement], batch_size=batch_size, optimizer=optimizer)
