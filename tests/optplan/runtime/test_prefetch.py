import threading
import time

import numpy as np
import torch
import torch.distributed as dist
from torch.testing import assert_close

from optplan import Table
from optplan.runtime import Batch, ShardedEmbeddings
from tests.optplan.runtime.plans import assorted_tables, batch_of, plan_of
from tests.optplan.runtime.reference import SideBySide, this_rank


def interleave_other_calls(plan, folder):
    run = SideBySide(plan)
    embeddings = run.embeddings
    for call in (
        run.compare_state,
        lambda: embeddings(batch_of(run.tables, seed=99)),
        lambda: embeddings.prefetch(batch_of(run.tables, seed=98)),
        lambda: embeddings.save(folder),
        lambda: (embeddings.save(folder), embeddings.load(folder)),
        dist.barrier,
    ):
        run.train(1, prefetch=True)
        call()
    run.train(1).compare_state()


def test_other_calls_work_while_a_batch_is_prefetched(on_ranks, tmp_path):
    on_ranks(2, interleave_other_calls, plan_of(2, assorted_tables(), optimizer="adam"), tmp_path)


def change_the_batch_on_one_rank(plan):
    weight = torch.arange(40.0).view(10, 4)
    embeddings = ShardedEmbeddings(plan, 0.01, weights={"t": weight})
    for in_place in (False, True):
        batch = Batch.from_bags({"t": [[1]]})
        embeddings.prefetch(batch)
        if this_rank() == 1 and in_place:
            batch.ids.fill_(9)
        elif this_rank() == 1:
            batch = Batch.from_bags({"t": [[9]]})
        assert_close(embeddings(batch)["t"], weight[[9 if this_rank() else 1]])


def test_forward_looks_up_the_batch_that_it_is_given(on_ranks):
    on_ranks(2, change_the_batch_on_one_rank, plan_of(2, [Table("t", 10, 4)], "column_wise"))


def test_numpy_may_refill_a_batch_after_its_prefetch():
    weight, ids = torch.arange(40.0).view(10, 4), np.array([1])
    embeddings = ShardedEmbeddings(plan_of(1, [Table("t", 10, 4)]), weights={"t": weight})
    batch = Batch(["t"], torch.from_numpy(ids), torch.tensor([1]))
    embeddings.prefetch(batch)
    embeddings.flush()  # waits for the prefetch
    ids[0] = 9
    assert_close(embeddings(batch)["t"], weight[[9]])


def prefetch_two_batches(plan):
    weights = {"t": torch.arange(40.0).view(10, 4), "u": -torch.arange(40.0).view(10, 4)}
    embeddings, batches = (
        ShardedEmbeddings(plan, weights=weights),
        {name: Batch.from_bags({name: [[3]]}) for name in plan},
    )
    for name, batch in batches.items():
        embeddings.prefetch(batch, [name])
    embeddings.flush()
    embeddings._runner.input_dist.distribute = None  # the forwards have nothing left to distribute
    for name, batch in reversed(batches.items()):
        assert_close(embeddings.look_up(batch, [name]), {name: weights[name][[3]]})


def test_different_tables_may_each_have_a_batch_prefetched(on_ranks):
    on_ranks(2, prefetch_two_batches, plan_of(2, [Table("t", 10, 4), Table("u", 10, 4)], "row_wise"))


def test_inverse_indices_may_change_after_a_prefetch():
    weight = torch.arange(40.0).view(10, 4)
    embeddings = ShardedEmbeddings(plan_of(1, [Table("t", 10, 4)]), weights={"t": weight})
    batch = Batch.from_bags({"t": [[1], [9]]}, inverse_indices={"t": [0, 0]})
    embeddings.prefetch(batch)
    embeddings.flush()  # waits for the prefetch
    batch.inverse_indices["t"].fill_(1)
    assert_close(embeddings(batch)["t"], weight[[9, 9]])


def prefetch_before_the_peer_does(plan, flag):
    embeddings, batch, arrived = ShardedEmbeddings(plan, 0.01), Batch.from_bags({"t": [[1, 8]]}), threading.Event()
    [lookup] = embeddings.lookups
    lookup.prefetch = lambda bags: arrived.set()
    while this_rank() == 1 and not flag.exists():  # forever, if rank 0's call waited for this rank
        time.sleep(0.01)
    embeddings.prefetch(batch)
    flag.touch()
    assert arrived.wait(30)
    embeddings._runner.input_dist.distribute = None  # the forward has nothing left to distribute
    assert embeddings(batch)["t"].shape == (1, 4)


def test_prefetch_returns_at_once_and_distributes_in_the_background(on_ranks, tmp_path):
    plan = plan_of(2, [Table("t", 10, 4)], "table_row_wise")
    on_ranks(2, prefetch_before_the_peer_does, plan, tmp_path / "returned")
