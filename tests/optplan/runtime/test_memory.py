import pytest

from optplan import Optimizer, ShardingType, Table
from optplan.measure.bench.memory import allocated_bytes
from optplan.runtime import ShardedEmbeddings
from tests.optplan.runtime.plans import batch_of, plan_of


def allocate(plan):
    embeddings = ShardedEmbeddings(plan, 0.01)
    outputs = embeddings(batch_of(plan.job.tables, seed=1))
    if not plan.job.inference:
        sum(output.sum() for output in outputs.values()).backward()
    return allocated_bytes(embeddings)


def tables_of(dtypes):
    shapes = [(4001, 32), (3000, 10), (3, 16)]
    return [Table(f"{dtype}_{dim}", rows, dim, dtype=dtype) for dtype in dtypes for rows, dim in shapes]


def assert_within_two_percent(allocated, plan):
    for found, planned in zip(allocated, plan.state_bytes, strict=True):
        assert 0.98 * planned <= found <= planned


@pytest.mark.parametrize("optimizer", Optimizer)
@pytest.mark.parametrize("sharding_type", [*ShardingType, None])
def test_weights_and_state_are_what_the_plan_counts(on_ranks, sharding_type, optimizer):
    tables = tables_of(["fp32", "fp16"]) + [Table("sequence", 999, 12, pooling="none")] * (sharding_type is None)
    plan = plan_of(2, tables, sharding_type, optimizer=optimizer)
    assert_within_two_percent(on_ranks(2, allocate, plan), plan)


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "int8", "int4"])
def test_quantised_weights_are_what_the_plan_counts(on_ranks, dtype):
    plan = plan_of(2, tables_of([dtype]), "column_wise", inference=True)
    assert_within_two_percent(on_ranks(2, allocate, plan), plan)
