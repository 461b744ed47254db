"""Data-parallel tables that are much larger than a batch."""

import pytest
import torch

from optplan import Optimizer, Table, Topology
from optplan.runtime import ShardedEmbeddings
from optplan.runtime.synthetic import random_batch
from tests.optplan.runtime.plans import assorted_tables, even_plan
from tests.optplan.runtime.reference import SideBySide, this_rank
from tests.optplan.runtime.traffic import distributed_calls


def replicated(world_size, tables, per_host=None, **options):
    topology = Topology(world_size, local_world_size=per_host or world_size, device="cpu")
    return even_plan(topology, [(table, "data_parallel", [0]) for table in tables], **options)


def train_and_count(plan, variable):
    run = SideBySide(plan, variable=variable).train(2)
    with distributed_calls() as calls:
        run.train(1)
    run.compare_state()
    assert calls.count("all_to_all_single") == 4  # the headers, the check, the sizes and the batches


@pytest.mark.parametrize("optimizer", Optimizer)
@pytest.mark.parametrize("world_size", [2, 4])
def test_they_train_from_the_ranks_batches(on_ranks, world_size, optimizer):
    tables = [*assorted_tables(), Table("large", 30_000, 8)]
    plan = replicated(world_size, tables, optimizer=optimizer)
    on_ranks(world_size, train_and_count, plan, world_size == 4)


def clipped_step(plan, batch_sizes):
    embeddings = ShardedEmbeddings(plan)
    optimizer = torch.optim.SGD(embeddings.parameters(), lr=1)
    batch = random_batch(plan.job.tables, batch_sizes[this_rank()], seed=this_rank())
    embeddings(batch)["t"].square().sum().backward()
    norm = torch.nn.utils.clip_grad_norm_(embeddings.parameters(), 1e-3)
    optimizer.step()
    return norm, embeddings.full_weight("t")


@pytest.mark.parametrize("batch_sizes", [(8, 0), (8, 3000)], ids=["one is empty", "one is far above the plan's"])
def test_the_norm_and_the_step_are_those_of_an_all_reduce(on_ranks, batch_sizes):
    plans = [replicated(2, [Table("t", 1000, 8, pooling_factors=3)], per_host) for per_host in (2, 1)]
    on_one_host, on_two = (on_ranks(2, clipped_step, plan, batch_sizes) for plan in plans)
    torch.testing.assert_close(on_one_host, on_two)
