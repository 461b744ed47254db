"""Ranks with different numbers of batches train as if those that ran out had empty ones."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms import Join
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from optplan import InvalidInput, Table
from optplan.runtime import Batch, ShardedEmbeddings
from optplan.runtime.synthetic import random_batch
from tests.optplan.runtime.lookups.cache.twins import TABLE, cached_plan
from tests.optplan.runtime.plans import assorted_tables, four_types, plan_of
from tests.optplan.runtime.pretend_device import pretending
from tests.optplan.runtime.reference import all_state, loss_of, this_rank


def batches_of(plan, counts, padded=False):
    own = counts[this_rank()]
    sizes = [4] * own + [0] * (max(counts) - own) * padded
    return [
        random_batch(plan.job.tables, size or 1, seed=10 * step + this_rank()) if size else empty(plan)
        for step, size in enumerate(sizes)
    ]


def empty(plan):
    return Batch.from_bags({name: [] for table in plan.job.tables for name in table.feature_names}, weights={})


def epoch(embeddings, batches, prefetch=False):
    for step, batch in enumerate(batches):
        embeddings.learning_rate = 0.1 / (1 + step)
        outputs = embeddings(batch)
        if prefetch and step + 1 < len(batches):
            embeddings.prefetch(batches[step + 1])
        loss_of({key: output.cpu() for key, output in outputs.items()}, step).backward()


def train_unevenly(plan, counts, prefetch, folder=None):
    uneven, even = (ShardedEmbeddings(plan, 0.01, storage_dir=folder and folder / name) for name in ("uneven", "even"))
    for turn in (counts, counts[::-1]):
        with Join([uneven]):
            epoch(uneven, batches_of(plan, turn), prefetch)
        epoch(even, batches_of(plan, turn, padded=True))
        assert uneven.learning_rate == even.learning_rate
    for embeddings in (uneven, even):
        epoch(embeddings, batches_of(plan, [2] * len(counts)), prefetch)
    if folder:
        uneven.save(folder / "checkpoint")
        uneven.load(folder / "checkpoint")
    assert_close(all_state(uneven), all_state(even), atol=0, rtol=0)


@pytest.mark.parametrize("prefetch", [False, True])
@pytest.mark.parametrize("counts", [(3, 2), (2, 2), (0, 3, 1, 4)])
def test_an_uneven_epoch_ends_with_the_right_numbers(on_ranks, counts, prefetch):
    on_ranks(len(counts), train_unevenly, plan_of(len(counts), assorted_tables(), optimizer="adam"), counts, prefetch)


def test_on_the_pretend_device(on_ranks):
    on_ranks(4, pretending, train_unevenly, four_types(4), (0, 3, 1, 2), True)


def test_with_the_row_cache(on_ranks, tmp_path):
    on_ranks(
        2, train_unevenly, cached_plan([TABLE], 0.2, world_size=2, sharding_type="row_wise"), (1, 3), True, tmp_path
    )


class Dense(nn.Sequential):
    """It has a buffer, which DistributedDataParallel broadcasts in every forward."""

    def __init__(self):
        super().__init__(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 1, bias=False))
        self.register_buffer("unused", torch.zeros(1))


class Model(nn.Module):
    def __init__(self, embeddings, dense):
        super().__init__()
        self.embeddings, self.dense = embeddings, dense

    def forward(self, batch):
        return self.dense(sum(self.embeddings(batch).values()))


def train_with_a_dense_part(plan, wraps_all, embeddings_first):
    dense, results = Dense(), []
    for padded in (False, True):
        embeddings, own = ShardedEmbeddings(plan, 0.1), copy.deepcopy(dense)
        replicated = DistributedDataParallel(Model(embeddings, own) if wraps_all else own)
        model, optimizer = (
            replicated if wraps_all else Model(embeddings, replicated),
            torch.optim.SGD(own.parameters(), 0.1),
        )
        batches = batches_of(plan, (1, 4), padded)
        with Join([embeddings, replicated][:: 1 if embeddings_first else -1], enable=not padded):
            for step, batch in enumerate(batches):
                loss = model(batch).sum()
                if step + 1 < len(batches):
                    embeddings.prefetch(batches[step + 1])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        results.append((all_state(embeddings), own.state_dict()))
    assert_close(*results)


@pytest.mark.parametrize("embeddings_first", [False, True])
@pytest.mark.parametrize("wraps_all", [False, True])
def test_beside_or_within_distributed_data_parallel_in_either_order(on_ranks, wraps_all, embeddings_first):
    on_ranks(2, train_with_a_dense_part, four_types(2), wraps_all, embeddings_first)


PLAN = plan_of(2, [Table("t", 4, 4)], "table_row_wise")
ONES = {"t": torch.ones(4, 4)}
BATCH = Batch.from_bags({"t": [[0], [3]]})


def make_any_calls_on_one_rank(group):
    group = group and [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][this_rank() % 2]
    embeddings = ShardedEmbeddings(PLAN, 2, weights=ONES, process_group=group)
    with Join([embeddings]):
        if dist.get_rank(group) == 1:
            with torch.no_grad():
                assert embeddings(BATCH)["t"].sum() == 8
            with pytest.raises(InvalidInput, match="id 4 is outside"):
                embeddings(Batch.from_bags({"t": [[4]]}))
            embeddings(BATCH)  # and no backward
            for _ in range(2):
                embeddings.prefetch(Batch.from_bags({"t": [[1]]}))
            (embeddings(BATCH)["t"] + 2 * embeddings(BATCH)["t"]).sum().backward()
            embeddings.prefetch(BATCH)
    return embeddings.full_weight("t")[:, 0].tolist()


@pytest.mark.parametrize("world_size", [2, 4])
def test_a_joined_rank_follows_any_forwards_and_backwards(on_ranks, world_size):
    assert on_ranks(world_size, make_any_calls_on_one_rank, world_size == 4 or None) == [[-2, 1, 1, -2]] * world_size


def stop_at_the_shortest():
    embeddings = ShardedEmbeddings(PLAN, 0.01, weights=ONES)
    with pytest.raises(RuntimeError, match="exhausted"), Join([embeddings], throw_on_early_termination=True):
        epoch(embeddings, [BATCH] * (2 + this_rank()), prefetch=True)
    with pytest.raises(InvalidInput, match="divide_by_initial_world_size"):
        Join([embeddings], divide_by_initial_world_size=False)
    even = ShardedEmbeddings(PLAN, 0.01, weights=ONES)
    epoch(even, [BATCH] * 2)
    assert_close(embeddings(BATCH), even(BATCH))


def test_join_can_stop_all_ranks_at_the_shortest_epoch(on_ranks):
    on_ranks(2, stop_at_the_shortest)
