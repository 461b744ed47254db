import tempfile

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from optplan import Table
from optplan.runtime import Batch
from optplan.runtime.lookups.cache import lookup, slots
from optplan.runtime.lookups.id_map import IdMap
from tests.optplan.runtime.lookups.cache.twins import ORDERS, TABLE, Twins, assert_identical, cached_plan, skewed_batch
from tests.optplan.runtime.plans import assorted_tables, batch_of, random_weights

OPTIMIZERS = ["sgd", "rowwise_adagrad"]
FEW_ROWS = 0.01

may_outgrow_the_plan = pytest.mark.filterwarnings("ignore:.*scratch pad grows")


def train_twins(plan, folder, order):
    return Twins(plan, folder).train([skewed_batch(step) for step in range(8)], order).finish()


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("load_factor", [1 / 400, FEW_ROWS, 0.1, 0.4, 1.0])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_training_is_bit_for_bit_that_of_the_table_in_memory(tmp_path, optimizer, load_factor, order):
    counters = train_twins(cached_plan([TABLE], load_factor, optimizer=optimizer), tmp_path, order)

    assert counters.hits > 0
    if load_factor < 1:
        assert counters.conflict_misses > 0
    else:
        assert (counters.conflict_misses, counters.bytes_written) == (0, 0)


@pytest.mark.parametrize("sharding_type", ["table_wise", "column_wise", "row_wise"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_two_ranks_train_bit_for_bit(on_ranks, tmp_path, optimizer, sharding_type):
    load_factors = (FEW_ROWS, 1.0, 0.2, FEW_ROWS) if optimizer == "sgd" else (1.0, FEW_ROWS, FEW_ROWS, 0.2)
    for load_factor, order in zip(load_factors, ORDERS, strict=True):
        plan = cached_plan([TABLE], load_factor, world_size=2, sharding_type=sharding_type, optimizer=optimizer)
        by_rank = on_ranks(2, train_twins, plan, tmp_path, order)
        assert (by_rank[0].conflict_misses > 0) == (load_factor < 1)
        assert (by_rank[1].misses > 0) == (sharding_type != "table_wise")


def train_assorted(plan, folder):
    twins = Twins(plan, folder, weights=random_weights(plan.job.tables[::2]))
    return twins.train([batch_of(plan.job.tables, step, variable=step % 2) for step in range(6)], "threaded").finish()


@may_outgrow_the_plan
@pytest.mark.parametrize("optimizer", ["sgd", "adagrad", "rowwise_adagrad", "adam"])
@pytest.mark.parametrize("sharding_type", ["column_wise", "row_wise", "grid_shard"])
def test_every_kind_of_table_and_batch(on_ranks, tmp_path, sharding_type, optimizer):
    tables = assorted_tables(sharding_type)
    plan = cached_plan(tables, 0.2, world_size=2, sharding_type=sharding_type, seed=1, optimizer=optimizer)

    assert all(counters.conflict_misses for counters in on_ranks(2, train_assorted, plan, tmp_path))


ROWS = 90
BAGS = st.lists(st.lists(st.integers(0, ROWS - 1), max_size=12), max_size=6)
CALLS = st.sampled_from(
    ["step", "step", "forward", "oldest backward", "latest backward", "prefetch", "evaluate", "read", "flush"]
)


@may_outgrow_the_plan
@settings(max_examples=60, deadline=None, derandomize=True, phases=[Phase.generate])  # shrinking takes minutes
@given(
    calls=st.lists(st.tuples(CALLS, BAGS), min_size=5, max_size=25),
    cache_rows=st.sampled_from([1, 3, 16, 32, 48]),
    optimizer=st.sampled_from([*OPTIMIZERS, "adam"]),
)
def test_any_ids_in_any_order_of_calls(calls, cache_rows, optimizer):
    """Backward may come late, out of order or never, and a prefetched batch may go unused."""
    plan = cached_plan([Table("t", ROWS, 4)], cache_rows / ROWS, optimizer=optimizer, batch_size=4)
    with tempfile.TemporaryDirectory() as folder:
        twins, pending, prefetched = Twins(plan, folder), [], None
        for seed, (call, bags) in enumerate([("forward", [list(range(ROWS // 2))]), *calls]):
            batch = Batch.from_bags({"t": bags})
            twins.cached.learning_rate = twins.plain.learning_rate = 0.1 / (1 + seed)
            if call in ("step", "forward"):
                pending.append(twins.forward(prefetched or batch, seed))
                prefetched = None
            if call in ("step", "prefetch"):
                twins.cached.prefetch(prefetched := batch)
            if pending and call in ("step", "oldest backward", "latest backward"):
                pending.pop(0 if call == "oldest backward" else -1)()
            if call == "evaluate":
                with torch.no_grad():
                    twins.forward(batch)
            if call == "read":
                assert_identical(twins.cached.full_weight("t"), twins.plain.full_weight("t"))
            if call == "flush":
                twins.cached.flush()
        twins.forward(Batch.from_bags({"t": [list(range(ROWS))]}))()
        assert twins.finish().conflict_misses > 0


def test_a_batch_larger_than_the_cache_and_the_plan_grows_the_scratch_pad(tmp_path):
    twins = Twins(cached_plan([TABLE], FEW_ROWS, batch_size=1), tmp_path)
    late_backward = twins.forward(Batch.from_bags({"t": [[1, 2, 3]]}))

    with pytest.warns(UserWarning, match="table 't'.*scratch pad grows"):
        twins.train([Batch.from_bags({"t": [list(range(400))]}), skewed_batch(0)], "threaded")
    late_backward()

    assert twins.finish().conflict_misses >= 396


def test_the_same_rows_miss_with_and_without_prefetch(tmp_path):
    batches = [skewed_batch(step) for step in range(12)]
    counts = set()
    for order in ORDERS:
        twins = Twins(cached_plan([TABLE], 0.2), tmp_path).train(batches, order)
        twins.forward(batches[0])  # the batch that was prefetched last
        counters = twins.finish()
        counts.add((counters.hits, counters.misses, counters.conflict_misses))
    assert len(counts) == 1


def test_prefetch_fetches_the_rows_before_their_forward(tmp_path):
    cached = Twins(cached_plan([TABLE], 0.5), tmp_path).cached
    batch = Batch.from_bags({"t": [[5, 6], [6, 7]]})

    cached.prefetch(batch)
    fetched = cached.cache_counters()
    cached(batch)

    assert fetched["t"].misses == 3
    assert cached.cache_counters() == fetched


@pytest.mark.parametrize("is_late", [False, True])
def test_backward_looks_up_no_more_than_the_distinct_rows(tmp_path, monkeypatch, is_late):
    twins = Twins(cached_plan([TABLE], 0.5), tmp_path)
    backward = twins.forward(Batch.from_bags({"t": [[1, 2, 3] * 100]}))
    if is_late:
        twins.forward(Batch.from_bags({"t": [[9]]}))
    looked_up, find = [], IdMap.find
    monkeypatch.setattr(IdMap, "find", lambda slots, rows: looked_up.append(len(rows)) or find(slots, rows))

    backward()

    assert looked_up == ([3] if is_late else [])
    twins.finish()


@pytest.mark.parametrize("optimizer", ["rowwise_adagrad", "adam"])
def test_the_staged_copies_of_a_gpu_cache_are_exact_on_cpu(tmp_path, monkeypatch, optimizer):
    monkeypatch.setattr(lookup, "slots_of", slots.DeviceSlots)
    monkeypatch.setattr(slots, "_STAGING_BYTES", 500)
    plan = cached_plan([Table("t", 400, 6, pooling_factors=4, dtype="fp16")], 0.1, optimizer=optimizer)

    assert train_twins(plan, tmp_path, "threaded").bytes_written > 0


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("order", ORDERS)
def test_a_cache_on_the_gpu(tmp_path, order):
    twins = Twins(cached_plan([TABLE], 0.1), tmp_path, device="cuda")

    assert twins.train([skewed_batch(step) for step in range(8)], order).finish().conflict_misses > 0
