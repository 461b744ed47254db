"""Outputs, weights and optimizer state against unsharded PyTorch."""

import pytest

from optplan import Optimizer, ShardingType
from tests.optplan.runtime.plans import assorted_tables, plan_of, random_tables
from tests.optplan.runtime.reference import train_and_compare

OPTIMIZERS = list(Optimizer)


@pytest.mark.parametrize("variable", [False, True], ids=["one batch size", "variable batch sizes"])
@pytest.mark.parametrize("sharding_type", ShardingType)
@pytest.mark.parametrize("world_size", [1, 2, 4])
def test_every_sharding_type(on_ranks, world_size, sharding_type, variable):
    """Each type meets each optimizer, with and without variable batch sizes, on one rank or on several."""
    for optimizer in {1: OPTIMIZERS[:1], 2: OPTIMIZERS[1::2], 4: OPTIMIZERS[::2]}[world_size]:
        plan = plan_of(world_size, assorted_tables(sharding_type), sharding_type, optimizer=optimizer)
        on_ranks(world_size, train_and_compare, plan, variable)


@pytest.mark.parametrize(
    ("world_size", "seed"),
    [(4 if seed % 3 == 0 else 2, seed) for seed in range(16)] + [(1, seed) for seed in range(16)],
)
def test_random_mixed_plans(on_ranks, world_size, seed):
    plan = plan_of(world_size, random_tables(100 * world_size + seed), seed=seed, optimizer=OPTIMIZERS[seed % 4])
    on_ranks(world_size, train_and_compare, plan, seed // 4 % 2 == 1, seed, seed >= 8)


@pytest.mark.parametrize("optimizer", Optimizer)
def test_without_a_process_group(optimizer):
    train_and_compare(plan_of(1, assorted_tables(), optimizer=optimizer), prefetch=True)
