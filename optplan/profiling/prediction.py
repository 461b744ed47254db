"""Predicts the traffic of a plan's caches, in the same terms as the runtime's counters."""

from typing import NamedTuple

import numpy as np

from optplan.models.costs.cache import distinct_rows, has_miss_curve, missed_rows
from optplan.models.costs.prefetch import moved_bytes
from optplan.models.costs.shard_batch import batches, shard_columns
from optplan.plan import Plan


class CacheTraffic(NamedTuple):
    """Gives the traffic of a warm cache in one step, summed over a table's shards."""

    distinct_rows: float
    misses: float
    bytes_moved: float

    @property
    def miss_rate(self) -> float:
        return self.misses / self.distinct_rows if self.distinct_rows else 0.0


def predicted_traffic(plan: Plan) -> dict[str, CacheTraffic]:
    """Predicts the cache traffic of each table that has both a cached kernel and a miss-rate curve."""
    tables = plan.job.tables
    totals, is_known = np.zeros((len(tables), len(CacheTraffic._fields))), np.zeros(len(tables), bool)
    for _, batch in batches(plan.job, shard_columns(plan.job, plan.placements)[1]):
        if has_miss_curve(batch).any():
            is_known[batch.shards.table] = has_miss_curve(batch)
            amounts = np.column_stack([distinct_rows(batch), missed_rows(batch), moved_bytes(batch)])
            np.add.at(totals, batch.shards.table, amounts)
    return {tables[index].name: CacheTraffic(*totals[index].tolist()) for index in np.flatnonzero(is_known)}
