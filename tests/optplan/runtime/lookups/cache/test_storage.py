import itertools
import os
import resource
import signal
from contextlib import contextmanager, nullcontext

import numpy as np
import pytest
import torch

from optplan import InvalidInput, OptplanError, Placement, Plan, Shard, Table, Topology
from optplan.runtime import Batch, ShardedEmbeddings
from optplan.runtime.launch import LocalRanks
from optplan.runtime.lookups.cache import StorageError, folder
from tests.optplan.runtime.lookups.cache.twins import (
    TABLE,
    Twins,
    assert_identical,
    cached_plan,
    in_memory,
    skewed_batch,
)
from tests.optplan.runtime.reference import all_state, this_rank

PLAN = cached_plan([TABLE], 0.1)
BATCHES = [skewed_batch(step) for step in range(4)]


def disk_bytes(path):
    return sum(file.stat().st_blocks * 512 for file in path.rglob("*.rows"))


def row_file(path, rank=0):
    [file] = (path / f"rank-{rank}").glob("*.rows")
    return file


@contextmanager
def full_disk():
    """Every write past a file's first page fails, with a real error from the system."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_terabyte_table_takes_disk_only_for_the_rows_that_it_touches(tmp_path):
    table = Table("t", 4 * 10**9, 64)
    placement = Placement("t", "table_wise", "key_value", [Shard(0, (0, 0), (table.rows, 64))], 1e-7)
    plan = Plan.from_placements(Topology(1, device="cpu", ssd="2 TB"), [table], [placement], optimizer="sgd")
    embeddings = ShardedEmbeddings(plan, 1.0, storage_dir=tmp_path / "made" / "if missing")
    batch = Batch.from_bags({"t": [[0], [table.rows - 1]]})

    before = embeddings(batch)["t"]
    before.sum().backward()
    embeddings.flush()

    assert before.abs().max() > 0
    assert_identical(embeddings(batch)["t"], before - 1)
    assert disk_bytes(tmp_path) < 2**20


def test_reading_a_table_does_not_fill_the_disk(tmp_path):
    embeddings = ShardedEmbeddings(cached_plan([Table("t", 100_000, 16)], 0.01), storage_dir=tmp_path)

    assert embeddings.full_weight("t").std() > 0
    assert disk_bytes(tmp_path) < 2**16


@pytest.mark.parametrize("optimizer", ["sgd", "rowwise_adagrad", "adam"])
@pytest.mark.parametrize(("dtype", "load_factor"), [("fp32", 0.1), ("fp16", 0.001), ("fp32", 1.0)])
def test_the_plan_counts_all_the_memory_and_disk(tmp_path, optimizer, dtype, load_factor):
    table = Table("t", 20_000, 30, dtype=dtype, pooling_factors=5)
    plan = cached_plan([table], load_factor, optimizer=optimizer)
    embeddings = ShardedEmbeddings(plan, 0.01, storage_dir=tmp_path, weights={"t": torch.ones(table.rows, table.dim)})
    embeddings.flush()

    [lookup] = embeddings.lookups
    [cache] = lookup.caches
    rows = sum(tensor.nbytes for tensor in lookup._fused.tensors(0))
    tags = sum(
        value.nbytes for part in (cache, cache._map) for value in vars(part).values() if isinstance(value, np.ndarray)
    )
    buffers = in_memory(plan).ddr_bytes[0] - plan.state_bytes[0]
    assert (
        0.95 * (plan.ddr_bytes[0] - buffers)
        <= rows + tags + cache._store._has_page.nbytes
        <= plan.ddr_bytes[0] - buffers
    )
    assert plan.state_bytes[0] < disk_bytes(tmp_path) <= plan.ssd_bytes[0]


def test_flush_puts_every_trained_row_in_the_file(tmp_path):
    embeddings = ShardedEmbeddings(cached_plan([TABLE], 1.0), 0.01, storage_dir=tmp_path)
    batch = Batch.from_bags({"t": [[7]]})
    embeddings(batch)["t"].sum().backward()
    trained = embeddings(batch)["t"].detach().numpy().tobytes()
    assert trained not in row_file(tmp_path).read_bytes()

    embeddings.flush()

    assert trained in row_file(tmp_path).read_bytes()


def test_a_file_too_large_to_stay_in_memory_is_written_by_pages(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "_SMALL_FILE_SHARE_OF_MEMORY", 0)
    sizes, pwrite = [], os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda file, data, offset: sizes.append(len(data)) or pwrite(file, data, offset))

    Twins(PLAN, tmp_path, weights={"t": torch.randn(400, 8)}).train(BATCHES).finish()

    assert max(sizes) == folder.PAGE_BYTES


def test_a_plan_with_key_value_needs_a_folder(tmp_path):
    with pytest.raises(InvalidInput, match="storage_dir"):
        ShardedEmbeddings(PLAN, 0.01)
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match=r"cannot keep rows in .*file"):
        ShardedEmbeddings(PLAN, 0.01, storage_dir=tmp_path / "file")


def open_and_close(plan, path):
    try:
        ShardedEmbeddings(plan, 0.01, storage_dir=path).close()
    except StorageError as error:
        return str(error)
    return None


def test_two_runs_cannot_share_a_folder(on_ranks, tmp_path):
    first = Twins(PLAN, tmp_path).train(BATCHES)
    (tmp_path / "link").symlink_to(tmp_path)
    two_ranks = cached_plan([TABLE], 0.1, world_size=2, sharding_type="row_wise")

    refusals = [open_and_close(PLAN, tmp_path), open_and_close(PLAN, tmp_path / "link")]
    refusals += on_ranks(2, open_and_close, two_ranks, tmp_path)

    assert all("in use by another run" in refusal for refusal in refusals)
    first.train(BATCHES).finish()
    assert disk_bytes(tmp_path) == 0
    assert open_and_close(PLAN, tmp_path) is None


def test_a_run_that_was_dropped_frees_its_folder_and_passes_on_no_rows(tmp_path):
    dropped = Twins(PLAN, tmp_path).train(BATCHES, "threaded")
    dropped.cached.flush()
    dropped.cycle = dropped
    del dropped

    with pytest.warns(UserWarning, match="working files of an earlier run"):
        Twins(PLAN, tmp_path).train(BATCHES).finish()


@pytest.mark.parametrize(
    ("content", "origin"), [(b"my own data", "something other than optplan"), (b"optplan rows, format 2\n", "a newer")]
)
def test_a_foreign_file_is_refused_and_kept(tmp_path, content, origin):
    (tmp_path / "rank-0").mkdir()
    foreign = tmp_path / "rank-0" / "0.rows"
    foreign.write_bytes(content)

    with pytest.raises(StorageError, match=f"0.rows was written by {origin}"):
        ShardedEmbeddings(PLAN, 0.01, storage_dir=tmp_path)

    assert foreign.read_bytes() == content


def overwrite(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(b"\xff" * 4096)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: os.truncate(path, 0), "truncated"),
        (lambda path: os.truncate(path, path.stat().st_size // 2), "truncated"),
        (lambda path: overwrite(path, 0), "overwritten"),
        (lambda path: overwrite(path, 4096), "overwritten"),
    ],
)
def test_a_file_damaged_during_the_run_is_an_error_and_not_a_crash(tmp_path, damage, message):
    embeddings = Twins(PLAN, tmp_path).train(BATCHES).cached
    output = embeddings(BATCHES[1])["t"]
    damage(row_file(tmp_path))

    output.sum().backward()
    embeddings.prefetch(BATCHES[0])
    for call in (lambda: embeddings(BATCHES[0]), lambda: embeddings.full_weight("t"), embeddings.flush):
        with pytest.raises(StorageError, match=message):
            call()


def test_a_full_disk_is_an_error_and_training_goes_on_once_there_is_room(tmp_path):
    twins = Twins(PLAN, tmp_path / "rows").train(BATCHES[:2])

    with full_disk():
        twins.cached.prefetch(BATCHES[2])
        with pytest.raises(StorageError, match=r"cannot keep rows in .*\.rows: File too large"):
            twins.cached(BATCHES[2])
        twins.cached.flush()
        with pytest.raises(StorageError, match="File too large"):
            ShardedEmbeddings(PLAN, 0.01, storage_dir=tmp_path / "other")

    twins.train(BATCHES[2:]).finish()
    assert not list(tmp_path.rglob("*.rows"))


def step_with_one_full_disk(plan, path):
    twins = Twins(plan, path)
    with full_disk() if this_rank() else nullcontext(), pytest.raises(OptplanError) as error:
        twins.cached(skewed_batch(0))
    twins.train([skewed_batch(0), skewed_batch(1)]).finish()
    return str(error.value)


def test_a_full_disk_on_one_rank_stops_every_rank(on_ranks, tmp_path):
    plan = cached_plan([TABLE], 0.1, world_size=2, sharding_type="row_wise")

    assert all("File too large" in error for error in on_ranks(2, step_with_one_full_disk, plan, tmp_path))


def drop_a_prefetch_after_damage_on_one_rank(plan, path):
    embeddings, batch, last = ShardedEmbeddings(plan, 0.01, storage_dir=path), skewed_batch(0), skewed_batch(1)
    output = embeddings(batch)["t"]
    embeddings.prefetch(batch)
    embeddings.cache_counters()  # waits for the prefetch, whose pins keep this step's rows from being written back
    output.sum().backward()
    if this_rank():
        os.truncate(row_file(path, 1), 0)
    embeddings.prefetch(last)
    with pytest.raises(StorageError, match="truncated"):
        embeddings(last)
    embeddings.close()


def test_damage_that_a_prefetch_finds_on_one_rank_stops_every_rank(on_ranks, tmp_path):
    plan = cached_plan([TABLE], 0.02, world_size=2, sharding_type="row_wise")

    on_ranks(2, drop_a_prefetch_after_damage_on_one_rank, plan, tmp_path)


def move_and_restore(plans, path):
    twins = Twins(plans[0], path / "rows")
    for plan in plans[1:]:
        twins.train([skewed_batch(step) for step in range(3)], "threaded")
        twins.cached.reshard(plan)
        twins.plain.reshard(in_memory(plan))
    twins.cached.save(path / "cached")
    twins.plain.save(path / "plain")
    twins.train([skewed_batch(step) for step in range(3, 6)], "threaded")
    twins.cached.load(path / "plain")
    twins.plain.load(path / "cached")
    files = len(list((path / "rows" / f"rank-{this_rank()}").glob("*.rows")))
    return files, twins.train([skewed_batch(6)]).finish().misses > 0


def test_live_moves_and_checkpoints_carry_cached_rows(on_ranks, tmp_path):
    plans = [
        cached_plan([TABLE], load_factor, world_size=2, sharding_type=sharding_type)
        for sharding_type, load_factor in [("row_wise", 0.1), ("table_wise", 0.5), ("column_wise", 0.02)]
    ]
    plans.insert(2, in_memory(plans[0]))

    assert on_ranks(2, move_and_restore, plans, tmp_path) == [(1, True)] * 2


def train_until_killed(path, name, survived_calls):
    """Saves after two steps, and is killed at a call of `os.NAME` in the next two steps or their save."""
    twins = Twins(PLAN, path / "rows").train(BATCHES[:2])
    twins.cached.save(path / "checkpoint")
    calls, call = itertools.count(), getattr(os, name)

    def call_or_die(*args, **options):
        if next(calls) == survived_calls:
            os.kill(os.getpid(), signal.SIGKILL)
        return call(*args, **options)

    setattr(os, name, call_or_die)
    twins.train(BATCHES[2:]).cached.save(path / "checkpoint")


@pytest.mark.parametrize(("name", "survived_calls"), [("pwrite", 1), ("fsync", 0)])
def test_the_last_checkpoint_survives_a_kill(tmp_path, name, survived_calls):
    with LocalRanks(1) as ranks, pytest.raises(OptplanError, match="died"):
        ranks.run(train_until_killed, tmp_path, name, survived_calls)

    with pytest.warns(UserWarning, match="working files of an earlier run"):
        restarted = ShardedEmbeddings(PLAN, 0.01, storage_dir=tmp_path / "rows")
    restarted.load(tmp_path / "checkpoint")

    assert_identical(all_state(restarted), all_state(Twins(PLAN, tmp_path / "twin").train(BATCHES[:2]).plain))
