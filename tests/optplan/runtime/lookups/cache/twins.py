"""The same plan twice: once in memory and once through the cache. They must agree bit for bit."""

import random
from dataclasses import replace

import numpy as np
import torch
from torch.testing import assert_close

from optplan import Placement, Plan, Table
from optplan.models.common.enums import ShardingType
from optplan.models.sharding.splits import make_shards
from optplan.runtime import Batch, ShardedEmbeddings
from optplan.runtime.lookups.cache import Counters
from tests.optplan.runtime.plans import place, topology_of
from tests.optplan.runtime.reference import all_state, loss_of, this_rank

ORDERS = ("no prefetch", "prefetch, then backward", "backward, then prefetch", "threaded")
TABLE = Table("t", 400, 8, pooling_factors=4)


def cached_plan(tables, load_factor, *, world_size=1, sharding_type="table_wise", seed=None, **job):
    """Even shards, or random ones given a seed."""
    topology, kind = topology_of(world_size), ShardingType(sharding_type)
    placements = []
    for index, table in enumerate(tables):
        if seed is None:
            first_ranks = range(world_size) if kind.splits_columns else [0]
            shards = make_shards(table, kind, topology, first_ranks)
        else:
            shards = place(table, kind, topology, random.Random(seed + index)).shards
        placements.append(Placement(table.name, kind, "key_value", shards, load_factor))
    return Plan.from_placements(topology, tables, placements, **{"batch_size": 32} | job)


def in_memory(plan):
    job, placements = plan.job, [replace(placement, compute_kernel="fused") for placement in plan.placements]
    return Plan.from_placements(
        job.topology, job.tables, placements, optimizer=job.optimizer, batch_size=job.batch_size
    )


def skewed_batch(seed, table=TABLE, bags=32):
    rng = np.random.default_rng([seed, this_rank()])
    lengths = rng.integers(0, 8, bags)
    ids = (rng.random(lengths.sum()) ** 3 * table.rows).astype(np.int64) * 7 % table.rows
    return Batch([table.name], torch.from_numpy(ids), torch.from_numpy(lengths))


def assert_identical(found, expected):
    assert_close(found, expected, rtol=0, atol=0)


def on_cpu(outputs):
    return {key: output.cpu() for key, output in outputs.items()}


class Twins:
    def __init__(self, plan, folder, **options):
        self.cached = ShardedEmbeddings(plan, 0.1, storage_dir=folder, **options)
        self.plain = ShardedEmbeddings(in_memory(plan), 0.1, **options)

    def forward(self, batch, seed=0):
        """Returns a function that runs both backward passes."""
        found, expected = self.cached(batch), self.plain(batch)
        assert_identical(found, expected)
        return lambda: [loss_of(on_cpu(outputs), seed + this_rank()).backward() for outputs in (found, expected)]

    def train(self, batches, order="no prefetch"):
        for step, batch in enumerate(batches):
            backward, next_batch = self.forward(batch, step), batches[(step + 1) % len(batches)]
            if order in ("prefetch, then backward", "threaded"):
                self.cached.prefetch(next_batch)
            if order == "prefetch, then backward":
                self.cached.cache_counters()  # waits for the prefetch
            backward()
            if order == "backward, then prefetch":
                self.cached.prefetch(next_batch)
        return self

    def finish(self):
        """Compares weights and optimizer state, and returns this rank's counters."""
        counters = sum(self.cached.cache_counters().values(), Counters())
        assert_identical(all_state(self.cached), all_state(self.plain))
        self.cached.close()
        self.plain.close()
        return counters
