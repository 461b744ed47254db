"""Each replica trains as one unsharded copy on its own ranks' batches, and the copies are averaged."""

import copy
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from optplan import InvalidInput, Optimizer, OptplanError, ShardingType, Table, Topology, diff
from optplan.runtime import Batch, ShardedEmbeddings, TableSettings
from optplan.runtime.lookups import managed, touched
from optplan.runtime.lookups.cache import KeyValueLookup, StorageError
from optplan.runtime.state import reshard
from optplan.runtime.step import averaging
from tests.optplan.runtime import test_join
from tests.optplan.runtime.lookups import test_quant
from tests.optplan.runtime.plans import (
    assorted_tables,
    changed,
    even_plan,
    four_types,
    plan_of,
    random_tables,
    topology_of,
)
from tests.optplan.runtime.pretend_device import GPU, pretend_device, pretending
from tests.optplan.runtime.reference import EPS, SideBySide, all_state, this_rank, train_and_compare
from tests.optplan.runtime.traffic import exchanges_by

OPTIMIZERS = list(Optimizer)
# The rows of these are mostly untouched, and those of the assorted tables mostly touched.
LARGE = [Table("large", 300, 8, feature_names=["x", "y"]), Table("long", 200, 6, pooling="mean", dtype="fp16")]
FEW = [*LARGE, Table("small", 5, 8), Table("history", 90, 4, pooling="none")]


@pytest.mark.parametrize("sharding_type", ShardingType)
def test_every_sharding_type(on_ranks, sharding_type):
    number, tables = list(ShardingType).index(sharding_type), [*assorted_tables(sharding_type), *LARGE]
    plan = plan_of(4, tables, sharding_type, optimizer=OPTIMIZERS[number % 4], replicas=2, sync_every=2, distinct=0.3)
    on_ranks(4, train_and_compare, plan, number % 2 == 1, 0, number > 3)


def train_as_one_copy(plan):
    run = SideBySide(plan)
    run.average(replicas=1)
    run.train(3).compare_state()


@pytest.mark.parametrize(("world_size", "replicas"), [(4, 4), (8, 2)])
def test_sgd_that_is_averaged_after_every_step_is_one_copy(on_ranks, world_size, replicas):
    on_ranks(world_size, train_as_one_copy, plan_of(world_size, FEW, seed=replicas, replicas=replicas))


def train_with_little_room(plan):
    settings = {"small": TableSettings(frozen=True), "large": TableSettings(weight_decay=0.5)}
    with (
        patch.dict(averaging.BLOCK_BYTES, cpu=3200),
        patch.object(touched, "LEAST_ROOM", 10),
    ):
        run = SideBySide(plan, per_table=settings).train(2, prefetch=True)
        run.embeddings.sync()
        run.average()
        run.train(4, prefetch=True).compare_state()


def test_sync_starts_a_new_count_and_long_lists_become_marks_and_large_sums_are_cut(on_ranks):
    plan = plan_of(4, FEW, "row_wise", optimizer="adagrad", replicas=2, sync_every=3)
    on_ranks(4, train_with_little_room, plan)
    on_ranks(4, pretending, train_with_little_room, plan)


def average_from_files(plan, folder):
    """The first averaging fails on one rank's disk, and the next makes up for it."""
    run = SideBySide(plan, storage_dir=folder).train(1, prefetch=True)
    gather = {"side_effect": StorageError("no space")} if this_rank() == 3 else {"new": KeyValueLookup.gather}
    with patch.object(KeyValueLookup, "gather", **gather), pytest.raises(OptplanError, match="no space"):
        run.embeddings.sync()
    run.embeddings.sync()
    run.average()
    run.train(3, prefetch=True).compare_state()
    run.embeddings.close()


def test_cached_tables(on_ranks, tmp_path):
    plan = plan_of(4, FEW, "column_wise", optimizer="rowwise_adagrad", replicas=2, sync_every=2)
    on_ranks(4, average_from_files, changed(plan, compute_kernel="key_value", cache_load_factor=0.2), tmp_path)
    on_gpus = changed(plan, Topology(4, local_world_size=2), compute_kernel="fused_uvm_caching", cache_load_factor=0.2)
    on_ranks(4, pretending, train_and_compare, on_gpus, False, 0, True)


@pytest.mark.parametrize("lines", [[-1, 2, -1], [0, -1, 1], [-1, -1, -1]])
def test_an_averaging_reads_and_writes_through_a_managed_cache(lines):
    plan = changed(plan_of(1, [Table("t", 9, 3)], "table_wise"), Topology(1), compute_kernel="fused_uvm_caching")
    with pretend_device() as device:
        [lookup] = ShardedEmbeddings(plan, 0.01, weights={"t": torch.full([9, 3], -1.0)}).lookups
        cache = lookup.tbe.lxu_cache_weights = torch.arange(3.0, device=GPU)[:, None].repeat(1, 4)
        rows, found = torch.tensor([[4, 0, 7], lines], device=GPU)
        device.stalls.clear()
        with patch.object(managed.CachedManagedLookup, "_look_in_cache", return_value=found):
            [before] = lookup.gather(0, rows)
            lookup.scatter(0, rows, [before + 10])
        assert not device.stalls and before[:, 0].tolist() == lines
        assert cache[:, 0].tolist() == [line + 10 * (line in lines) for line in range(3)]
        assert lookup.tensors(0)[0][rows, 0].tolist() == [line + 10 for line in lines]


def test_serving(on_ranks):
    on_ranks(4, test_quant.serve, plan_of(4, random_tables(41, test_quant.DTYPES), inference=True, replicas=2), 1)


def start_from_other_weights(plan):
    weights = {table.name: torch.full([table.rows, table.dim], this_rank() // 2 + 1.0) for table in plan.job.tables}
    embeddings = ShardedEmbeddings(plan, 0.01, weights={} if this_rank() == 3 else weights)
    return [embeddings.full_weight(name).unique().tolist() for name in plan]


def test_all_replicas_start_from_the_weights_of_the_first(on_ranks):
    assert on_ranks(4, start_from_other_weights, four_types(4, replicas=2)) == [[[1]] * 4] * 4


def mean_of_small_updates(plan):
    embeddings = ShardedEmbeddings(plan, 2**-10, weights={"t": torch.ones(200, 16)})
    (-embeddings(Batch.from_bags({"t": [range(200) if this_rank() == 0 else []]}))["t"]).sum().backward()
    return embeddings.full_weight("t").float()


def test_an_update_of_one_replica_reaches_fp16_weights_alike_in_all(on_ranks):
    first, *others = on_ranks(
        4, mean_of_small_updates, plan_of(4, [Table("t", 200, 16, dtype="fp16")], "table_wise", replicas=4)
    )
    assert all(torch.equal(first, other) for other in others)
    assert (first.double().mean() - 1) / 2**-10 == pytest.approx(1 / 4, abs=0.03)


def refuse_a_batch_in_one_replica(plan, prefetch):
    run = SideBySide(plan).train(1)
    bad = replace(run.next_batch, features=["no such feature"]) if this_rank() == 3 else run.next_batch
    if prefetch:
        run.embeddings.prefetch(bad)
    with pytest.raises(InvalidInput, match="must be in the batch once"):
        run.embeddings(bad)
    if prefetch:  # and only one rank goes on with another batch than it announced
        run.embeddings.prefetch(copy.copy(run.next_batch) if this_rank() == 0 else run.next_batch)
    run.train(2).compare_state()


@pytest.mark.parametrize(("replicas", "prefetch"), [(4, False), (2, True)])
def test_a_bad_batch_is_refused_in_every_replica(on_ranks, replicas, prefetch):
    on_ranks(4, refuse_a_batch_in_one_replica, plan_of(4, FEW, replicas=replicas, sync_every=2), prefetch)


def test_a_whole_replica_may_run_out_of_batches(on_ranks):
    plan = four_types(4, replicas=2, sync_every=2, wire="fp16", distinct=["row_wise"])
    on_ranks(4, test_join.train_unevenly, plan, (0, 1, 4, 3), True)
    on_ranks(4, pretending, test_join.train_unevenly, plan, (0, 1, 2, 3), True)


def resume_under(old, new, folder):
    run = SideBySide(old).train(2)
    before = all_state(run.embeddings)
    run.embeddings.save(folder)
    run.embeddings.close()
    run.embeddings = ShardedEmbeddings(new, 0.01, eps=EPS)
    run.embeddings.load(folder)
    assert_close(all_state(run.embeddings), before, atol=2e-3, rtol=0)  # FP16 means are rounded at random
    run.average(new.replicas)
    run.train(4).compare_state()


def move_to(old, new):
    run = SideBySide(old).train(2, prefetch=True)
    with exchanges_by(reshard) as exchanges:
        run.embeddings.reshard(new)
    run.average(new.replicas)
    run.train(4, prefetch=True).compare_state()
    run.embeddings.close()
    return sum(map(sum, exchanges))


@pytest.mark.parametrize("counts", [(2, 1), (2, 4)])
def test_checkpoints_and_moves_go_between_any_numbers_of_replicas(on_ranks, tmp_path, counts):
    options = {"optimizer": "adam", "sync_every": 3, "distinct": 0.5}
    old, new = (plan_of(4, FEW, seed=seed, replicas=count, **options) for seed, count in enumerate(counts))
    on_ranks(4, resume_under, old, new, tmp_path)
    assert sum(on_ranks(4, move_to, old, new)) == diff(old, new).moved_bytes > 0


def bytes_between_replicas(plan, ids):
    """Returns what each of two steps sends to the other replica, by any collective."""
    embeddings, start, sent = ShardedEmbeddings(plan, 0.01), dist.all_to_all_single, []

    def spy(incoming, outgoing, received, sizes, group, **options):
        if any(group is replicas.across.group for replicas in embeddings._groups[2]):
            sent[-1] += outgoing.itemsize * sizes[1 - this_rank() // 2]
        else:
            assert group.size() == 2
        return start(incoming, outgoing, received, sizes, group, **options)

    with patch.object(dist, "all_to_all_single", spy), patch.object(dist, "all_reduce", None):
        for step in range(2):
            sent.append(0)
            embeddings(Batch.from_bags({"t": [ids[this_rank()][step]]}))["t"].sum().backward()
    return sent


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        ([[[1, 2], [2]], [[3], [1]], [[3], [4]], [[5], [4]]], 3 * 4 + 5 * 36),
        ([[range(100), []], [[], []], [[7], []], [[], []]], 100 * 36),
    ],
)
def test_only_a_flag_and_then_the_touched_rows_or_the_whole_shard_leave_a_replica(on_ranks, ids, expected):
    plan = even_plan(topology_of(4), [(Table("t", 100, 8), "table_wise", [1])], replicas=2, sync_every=2)
    flags, count = 12 + 1, 8
    sent = on_ranks(4, bytes_between_replicas, plan, ids)
    assert np.array_equal(sent, [[flags, flags], [flags, flags + count + expected]] * 2)
