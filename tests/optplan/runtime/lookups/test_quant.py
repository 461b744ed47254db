import pytest
import torch
from torch.testing import assert_close

from optplan import Table
from optplan.runtime import Batch, ShardedEmbeddings
from tests.optplan.runtime.plans import plan_of, random_bags, random_tables, random_weights
from tests.optplan.runtime.reference import Reference, this_rank

DTYPES = ["fp32", "fp16", "int8", "int4"]


def serve(plan, seed):
    """Stored values are within half a step of the given ones, and lookups are exact on the stored values."""
    tables, given = plan.job.tables, random_weights(plan.job.tables)
    embeddings = ShardedEmbeddings(plan, 0.01, weights=given)
    stored = {table.name: embeddings.full_weight(table.name).float() for table in tables}
    for table in tables:
        weight = given[table.name]
        step = (weight.amax(1) - weight.amin(1)) / (2**table.dtype.bits - 1)
        assert ((stored[table.name] - weight).abs().amax(1) <= step / 2 + 0.005 * (table.dtype != "fp32") + 1e-8).all()
    bags = random_bags(tables, 10 * seed + this_rank(), variable=seed % 2)
    outputs = embeddings(Batch.from_bags(**bags))
    assert not any(output.requires_grad for output in outputs.values())
    assert_close(outputs, Reference(plan, stored).forward(**bags), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("world_size", [1, 2, 4])
def test_random_mixed_plans_serve(on_ranks, world_size, seed):
    tables = random_tables(10 * world_size + seed, DTYPES)
    on_ranks(world_size, serve, plan_of(world_size, tables, seed=seed, inference=True), seed)


@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_padding_does_not_widen_the_range_of_a_row(dtype):
    weight = 100 + torch.arange(10.0)[None] / 8
    embeddings = ShardedEmbeddings(plan_of(1, [Table("t", 1, 10, dtype=dtype)], inference=True), weights={"t": weight})
    assert_close(embeddings(Batch.from_bags({"t": [[0]]}))["t"], weight, atol=0.05, rtol=0)
